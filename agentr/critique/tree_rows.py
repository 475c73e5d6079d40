"""All the rows of one tree. Every pair ends as a revision or under a reason in `dropped`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from agentr.chat.messages import Conversation, PreferencePair
from agentr.chat.turns import conversation, through_last_reply
from agentr.concurrency import gather
from agentr.config import Settings, scheduled
from agentr.critique.judges import Judge, evidence_against
from agentr.critique.pairs import Pair, find_pairs, good_leaves, interleave
from agentr.critique.reflections import reflection_turn
from agentr.critique.replay import repair, verify
from agentr.critique.samples import Preference, Sample
from agentr.critique.splice import Cut, choose_cut, losses, revision_row, splice, training_row
from agentr.critique.verdict_rows import verdict_rows
from agentr.envs.episode import Episode
from agentr.rollout import Actor
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed


@dataclass
class TreeRows:
    samples: list[Sample] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    replay: Counter[str] = field(default_factory=Counter)  # spliced episodes: possible, repaired, dropped


def _error(cut: Cut) -> tuple[str | None, str]:
    """The same wrong action with the same result is the same error, wherever in the tree it was made."""
    return cut.node.turn.action, cut.node.turn.observation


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
    ) -> None:
        self._tree = tree
        self._settings = settings.splice
        self._repair_search = settings.search.model_copy(update={"simulations": settings.splice.repair_simulations})
        self._iteration = iteration
        self._alpha = scheduled(settings.splice.alpha, iteration)
        self._seed = derive_seed(settings.seed, "splice", iteration, tree.env, tree.task)
        self._judge = judge
        self._start = start
        self._new_actor = new_actor
        self._rows = TreeRows()
        self._seen: set[Conversation] = set()

    async def run(self) -> TreeRows:
        tree, rows = self._tree, self._rows
        pairs = find_pairs(tree, self._alpha, self._settings.beta, self._seed)
        rows.counts["pairs"] = len(pairs)
        rows.counts["unfinished_paths"] = sum(not (node.children or node.finished) for node in tree.nodes)
        await self._add_revisions(await self._cuts(pairs))
        self._add_good_paths()
        for row in verdict_rows(tree, self._settings, self._alpha, self._iteration):
            self._keep(row, "verdict_duplicate")
        self._add_preferences(pairs)
        return rows

    def _keep(self, sample: Sample, duplicate: str) -> bool:
        if sample.conversation in self._seen:
            self._rows.dropped[duplicate] += 1
            return False
        self._seen.add(sample.conversation)
        self._rows.samples.append(sample)
        return True

    async def _cuts(self, pairs: list[Pair]) -> list[Cut]:
        """One cut for each step that was blamed: found ones first, and different errors before repeats."""
        settings, dropped = self._settings, self._rows.dropped
        costly = settings.judge == "actor"
        waiting = pairs[: settings.max_candidates] if costly else pairs
        cuts: dict[Node, Cut] = {}
        examined = 0
        while examined < len(waiting) and (missing := settings.max_pairs - self._errors_found(cuts)) > 0:
            wave = waiting[examined : examined + missing] if costly else waiting
            examined += len(wave)
            choices = [choose_cut(pair, self._judge, settings, must_go_on=self._start is not None) for pair in wave]
            for cut in await gather(choices) if costly else [await choice for choice in choices]:
                if isinstance(cut, str):
                    dropped[cut] += 1
                elif (rival := cuts.setdefault(cut.node, cut)) is not cut:
                    dropped["same_cut"] += 1
                    cuts[cut.node] = max(rival, cut, key=lambda c: (c.found, c.pair.good.turn.outcome, c.pair.fork))
        dropped["over_cap"] += len(pairs) - examined
        ranks = ((True, False), (False, True), (False, False))
        kinds = ([cut for cut in cuts.values() if (cut.found, cut.by_value) == rank] for rank in ranks)
        return [cut for kind in kinds for cut in interleave(kind, _error)]

    @staticmethod
    def _errors_found(cuts: dict[Node, Cut]) -> int:
        return len({_error(cut) for cut in cuts.values() if cut.found})

    async def _add_revisions(self, cuts: list[Cut]) -> None:
        waiting = cuts[: max(self._settings.max_candidates, self._settings.max_pairs)]
        tried = kept = 0
        while wave := waiting[tried : tried + self._settings.max_pairs - kept]:
            tried += len(wave)
            for cut, sample in zip(wave, await gather(self._revise(cut) for cut in wave), strict=True):
                if sample is not None and self._keep(sample, "duplicate"):
                    kept += 1
                    self._rows.counts["cuts_by_value"] += cut.by_value
        self._rows.dropped["over_cap"] += len(cuts) - tried

    async def _revise(self, cut: Cut) -> Sample | None:
        tree, settings, rows = self._tree, self._settings, self._rows
        reason = cut.reason if settings.reflection == "judge" else ""
        rows.counts["reflections_without_reason"] += settings.reflection == "judge" and not reason
        reflection = reflection_turn(
            tree.reflection_action, reason, settings.reflections, self._seed, cut.node.id, form=tree.reflection_form
        )
        revision, outcome = splice(cut, reflection), cut.pair.good.turn.outcome
        status: Literal["verified", "repaired", "off"] = "off"
        if self._start is not None:
            # Within the tolerance of the good path, but never below alpha.
            goal = max(outcome - settings.tolerance, min(outcome, self._alpha)) - 1e-9
            status, real = "verified", await verify(self._start, revision, goal)
            if real is None and settings.replay == "repair":
                seed = derive_seed(self._seed, "repair", cut.node.id)
                actor, search = self._new_actor(), self._repair_search
                status, real = (
                    "repaired",
                    await repair(actor, self._start, revision, goal, search, seed, rows.counts),
                )
            rows.replay["dropped" if real is None else "possible" if status == "verified" else status] += 1
            if real is None:
                rows.dropped["replay_failed"] += 1
                return None
            revision, outcome = real
        if cut.node.turn.valid and [turn.action for turn in revision.recovery[:1]] == [cut.node.turn.action]:
            rows.dropped["repeats_the_error"] += 1  # it would blame a step and then teach that very step
            return None
        return Sample(
            "revision",
            tree.env,
            tree.task,
            tree.seed,
            self._iteration,
            revision_row(tree.opening, revision),
            fork=cut.pair.fork,
            cut=cut.node.depth,
            cut_found=cut.found,
            good_reward=outcome,
            bad_reward=cut.pair.bad.turn.outcome,
            judge=settings.judge,
            replay=status,
            good_node=cut.pair.good.id,
            bad_node=cut.pair.bad.id,
        )

    def _losses(self, path: list[Node]) -> list[bool]:
        errors = [evidence_against(node, self._settings) is not None for node in path]
        return losses([node.turn for node in path], errors)

    def _add_good_paths(self) -> None:
        tree, dropped = self._tree, self._rows.dropped
        kept = 0
        for leaf in good_leaves(tree, self._alpha):
            if kept == self._settings.max_good:
                dropped["good_over_cap"] += 1
            elif not any(loss := self._losses(leaf.path())):
                dropped["good_without_loss"] += 1
            else:
                row = training_row(tree.opening, leaf.turns(), loss)
                place = (tree.env, tree.task, tree.seed, self._iteration)
                sample = Sample("good", *place, row, good_reward=leaf.turn.outcome, good_node=leaf.id)
                kept += self._keep(sample, "good_duplicate")

    def _add_preferences(self, pairs: list[Pair]) -> None:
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
            else:
                place = (tree.env, tree.task, tree.seed, self._iteration)
                rewards = (pair.good.turn.outcome, pair.bad.turn.outcome)
                replies = PreferencePair(good.before(-1), good.messages[-1], bad.messages[-1])
                rows.preferences.append(Preference(*place, replies, pair.fork, *rewards))
