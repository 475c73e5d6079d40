"""All the rows of one tree. Every pair ends as a revision or under a reason in `dropped`.

docs/method.md explains the reasons. `preference_unclear` means that the better path's step was refused, or did no
better on average.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from agentr.chat.messages import Conversation, PreferencePair
from agentr.chat.turns import Turn, conversation, through_last_reply
from agentr.concurrency import gather
from agentr.config import Settings, scheduled
from agentr.envs.episode import Episode
from agentr.revise.cut_queue import CutQueue, PairCut
from agentr.revise.evidence import Evidence
from agentr.revise.guidance import Guide
from agentr.revise.guided_rows import GuidedSplicer
from agentr.revise.judges import Judge
from agentr.revise.pairs import Pair, find_pairs, good_leaves
from agentr.revise.reflections import reflection_for
from agentr.revise.replay import is_stitched, play_again, repair, unplayed, verify
from agentr.revise.samples import Preference, Sample
from agentr.revise.splice import Cut, Revision, bad_context, choose_cut, losses, revision_rows, splice, training_rows
from agentr.revise.verdict_rows import labelled_steps, verdict_row
from agentr.rollout import Actor
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed

_ROUNDING = 1e-9
Status = Literal["verified", "repaired", "off"]


@dataclass
class TreeRows:
    samples: list[Sample] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    replay: Counter[str] = field(default_factory=Counter)  # spliced episodes: possible, repaired, dropped


class _Revised(NamedTuple):
    pair: Pair
    cut: Cut
    revision: Revision
    outcome: float
    status: Status


class _Path(NamedTuple):
    """A path of the tree, as one play really had it."""

    opening: Conversation
    turns: list[Turn]
    episode: Episode | None = None  # if it had to be played again


def _repeats_the_error(revision: Revision) -> bool:
    error = revision.context[-1]
    return error.valid and [turn.action for turn in revision.recovery[:1]] == [error.action]


class TreeSplicer:
    """`start` is the task's episode before any step, or None to splice without replay."""

    def __init__(
        self,
        tree: Tree,
        settings: Settings,
        iteration: int,
        judge: Judge,
        start: Episode | None,
        new_actor: Callable[[], Actor],
        guide: Guide | None = None,
    ) -> None:
        self._tree = tree
        self._settings = settings.splice
        if self._settings.style == "auto":
            style = "inline" if tree.inline_reflections else "turn"
            self._settings = self._settings.model_copy(update={"style": style})
        self._repair_search = settings.search.model_copy(update={"simulations": settings.splice.repair_simulations})
        self._iteration = iteration
        self._alpha = scheduled(settings.splice.alpha, iteration)
        self._seed = derive_seed(settings.seed, "splice", iteration, tree.env, tree.task)
        self._judge = judge
        self._evidence = Evidence(settings.splice)
        self._start = start
        self._new_actor = new_actor
        self._guide = guide
        self._rows = TreeRows()
        self._seen: set[Conversation] = set()
        self._blamed: set[Node] = set()  # a step that one row calls a mistake has no loss in any other

    async def run(self) -> TreeRows:
        tree, rows = self._tree, self._rows
        pairs = find_pairs(tree, self._alpha, self._settings.beta, self._seed)
        rows.counts["pairs"] = len(pairs)
        rows.counts["unfinished_paths"] = sum(not (node.children or node.finished) for node in tree.nodes)
        revised = await self._revisions(pairs)
        self._blamed.update(error for each in revised for error in each.cut.errors)
        for each in revised:
            self._add_revision(each)
        await self._add_good_paths()
        for node, verdict in labelled_steps(tree, self._settings, self._alpha, self._iteration, self._blamed):
            if path := await self._path_to(node, "verdict_replay_failed"):
                self._keep(verdict_row(tree, path.opening, path.turns, verdict, self._iteration), "verdict_duplicate")
        await self._add_preferences(pairs)
        if self._guide and self._start and not good_leaves(tree, self._alpha):
            place = (tree, self._settings, self._iteration)
            guided = GuidedSplicer(*place, self._guide, self._start, self._alpha - _ROUNDING, self._seed)
            rows.samples += await guided.run()
            rows.dropped += guided.dropped
        return rows

    def _keep(self, sample: Sample, duplicate: str) -> bool:
        if sample.conversation in self._seen:
            self._rows.dropped[duplicate] += 1
            return False
        self._seen.add(sample.conversation)
        self._rows.samples.append(sample)
        return True

    async def _path_to(self, node: Node, failed: str, goal: float = 0.0) -> _Path | None:
        if self._start is None or not is_stitched(self._tree):
            return _Path(self._tree.opening, node.turns())
        episode = await play_again(self._start, node.turns())
        if episode is None or episode.outcome < goal:
            self._rows.dropped[failed] += 1
            return None
        return _Path(*episode.as_played(), episode)

    def _goal(self, outcome: float) -> float:
        """For a replay: within the tolerance of the good path, but never below alpha."""
        return max(outcome - self._settings.tolerance, min(outcome, self._alpha)) - _ROUNDING

    async def _cut(self, pair: Pair) -> Cut | str:
        branch, must_go_on = pair.bad.path()[pair.fork :], self._start is not None
        return await choose_cut(branch, self._judge, self._evidence, self._settings, self._seed, must_go_on=must_go_on)

    async def _revisions(self, pairs: list[Pair]) -> list[_Revised]:
        """Judge and replay by turns, so that a cut that fails its replay leaves its place to another."""
        queue = CutQueue(pairs, self._cut, self._settings, self._rows.dropped)
        revised: list[_Revised] = []
        while wave := await queue.take([each.cut for each in revised]):
            revised += filter(None, await gather(self._revise(each) for each in wave))
        self._rows.dropped["over_cap"] += queue.left
        return revised

    async def _revise(self, chosen: PairCut) -> _Revised | None:
        (pair, cut), settings, rows = chosen, self._settings, self._rows
        rows.counts["reflections_without_reason"] += settings.reflection == "judge" and not cut.reason
        reflection = reflection_for(self._tree, settings, cut.reason, self._seed, cut.node.id)
        context = bad_context(cut, self._tree, settings, self._seed)
        revision, outcome = splice(context, reflection, pair.good.path()[pair.fork :]), pair.good.turn.outcome
        status: Status = "off"
        if self._start is None:
            real = unplayed(revision, self._tree, outcome)
        else:
            goal = self._goal(outcome)
            status, real = "verified", await verify(self._start, revision, goal)
            if real is None and settings.replay == "repair":
                seed = derive_seed(self._seed, "repair", cut.node.id)
                status, search = "repaired", self._repair_search
                real = await repair(self._new_actor(), self._start, revision, goal, search, seed, rows.counts)
            rows.replay["dropped" if real is None else "possible" if status == "verified" else status] += 1
        if real is None:
            rows.dropped["replay_failed" if self._start else "no_room_to_reflect"] += 1
            return None
        # The stored turns count too, since an inline reflection can become part of the action.
        versions = [real.revision, revision] if status == "verified" else [real.revision]
        if any(map(_repeats_the_error, versions)):
            rows.dropped["repeats_the_error"] += 1  # it would blame a step and then teach that very step
            return None
        return _Revised(pair, cut, *real, status)

    def _add_revision(self, revised: _Revised) -> None:
        tree, pair, cut = self._tree, revised.pair, revised.cut
        rows = revision_rows(tree.opening, revised.revision, self._blamed)
        if not rows:
            self._rows.dropped["no_room_to_reflect"] += 1
            return
        sample = Sample(
            "revision",
            tree.env,
            tree.task,
            tree.seed,
            self._iteration,
            rows[0],
            fork=pair.fork,
            cut=cut.node.depth,
            cut_found=cut.found,
            good_reward=revised.outcome,
            bad_reward=pair.bad.turn.outcome,
            judge=self._settings.judge,
            replay=revised.status,
            good_node=pair.good.id,
            bad_node=pair.bad.id,
        )
        if self._keep(sample, "duplicate"):
            self._rows.counts["cuts_by_value"] += cut.by_value
            self._add_good_rows(rows[1:], revised.outcome, pair.good)  # the recovery's replies to later prompts

    def _losses(self, path: list[Node]) -> list[bool]:
        errors = [node in self._blamed or self._evidence.against(node) is not None for node in path]
        deserved = losses([node.turn for node in path], errors)
        return [loss and node not in self._blamed for node, loss in zip(path, deserved, strict=True)]

    async def _add_good_paths(self) -> None:
        tree, dropped = self._tree, self._rows.dropped
        kept = 0
        for leaf in good_leaves(tree, self._alpha):
            if kept == self._settings.max_good:
                dropped["good_over_cap"] += 1
            elif not any(loss := self._losses(leaf.path())):
                dropped["good_without_loss"] += 1
            elif path := await self._path_to(leaf, "good_replay_failed", self._goal(leaf.turn.outcome)):
                kept += self._add_good_rows(training_rows(path.opening, path.turns, loss), path.turns[-1].outcome, leaf)

    def _add_good_rows(self, rows: list[Conversation], outcome: float, leaf: Node) -> bool:
        """Whether any was new."""
        place = (self._tree.env, self._tree.task, self._tree.seed, self._iteration)
        samples = [Sample("good", *place, row, good_reward=outcome, good_node=leaf.id) for row in rows]
        return sum(self._keep(sample, "good_duplicate") for sample in samples) > 0

    async def _add_preferences(self, pairs: list[Pair]) -> None:
        """One pair for each two siblings, where the chosen step deserves loss and did better on average."""
        tree, rows = self._tree, self._rows
        for pair in {(pair.good_start, pair.bad_start): pair for pair in pairs}.values():
            chosen, rejected = pair.good_start, pair.bad_start
            better = chosen.value > rejected.value or not rejected.turn.valid
            good, bad = (through_last_reply(conversation(tree.opening, node.turns())) for node in (chosen, rejected))
            if not (better and self._losses(chosen.path())[-1]) or good == bad:
                rows.dropped["preference_unclear"] += 1
            elif len(rows.preferences) == self._settings.max_pairs:
                rows.dropped["preference_over_cap"] += 1
            elif path := await self._path_to(chosen, "preference_replay_failed"):
                if path.episode:
                    other = path.episode.in_this_play(rejected.turn.as_reply())
                    instead = replace(rejected.turn, reply=other.text, reasoning=other.reasoning, calls=other.calls)
                    ways = (path.turns, [*path.turns[:-1], instead])
                    good, bad = (through_last_reply(conversation(path.opening, turns)) for turns in ways)
                place = (tree.env, tree.task, tree.seed, self._iteration)
                rewards = (pair.good.turn.outcome, pair.bad.turn.outcome)
                replies = PreferencePair(good.before(-1), good.messages[-1], bad.messages[-1])
                rows.preferences.append(Preference(*place, replies, pair.fork, *rewards))
