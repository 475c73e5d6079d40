"""The splicer: it joins an error to a recovery, and keeps the rows of one tree.

The recovery is a good sibling's branch, a repair, or a guide's play. Searched trees and logged episodes both come here.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import dropwhile
from typing import Any, Literal, NamedTuple

from agentr.chat.messages import Conversation, PreferencePair
from agentr.chat.turns import conversation, through_last_reply
from agentr.config import Splice, scheduled
from agentr.envs.episode import Episode
from agentr.revise.blame import Cut
from agentr.revise.drops import Drop, Dropped
from agentr.revise.guidance import Guide
from agentr.revise.numbering import numbered_conversations
from agentr.revise.pairs import ROUNDING, Pair
from agentr.revise.reflections import reflection_for
from agentr.revise.replay import Repair, after_reflection, play_again, reflecting_in_its_role, unplayed, verify
from agentr.revise.rows import Revision, losses, revision_rows, training_rows, without_thoughts
from agentr.revise.samples import Kind, Preference, Sample
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed, rng_for
from agentr.trajectory import Trajectory


@dataclass
class TreeRows:
    samples: list[Sample] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    replay: Counter[str] = field(default_factory=Counter)  # spliced episodes: possible, repaired, dropped

    @contextmanager
    def counting_drops(self, prefix: str = "") -> Iterator[None]:
        """Count a `Dropped` from the block under its reason. `prefix` names the kind of row, unless a revision."""
        try:
            yield
        except Dropped as dropped:
            self.dropped[prefix + dropped.reason] += 1


class Spliced(NamedTuple):
    revision: Revision
    cut: Cut
    bad: Node  # the bad path's last step
    fork: int
    replay: Literal["verified", "repaired", "off"]
    good: Node | None = None  # the good path's last step, unless a guide played
    untrained: Collection[Node] = ()  # steps of the good path that may be errors too
    guide: Guide | None = None


class Splicer:
    """`start` is the task's episode before any step, or None to splice without replay. `seed` is the run's."""

    def __init__(self, tree: Tree, settings: Splice, iteration: int, seed: int, start: Episode | None = None) -> None:
        self.tree = tree
        self.settings = settings
        self.iteration = iteration
        self.seed = derive_seed(seed, "splice", iteration, tree.env, tree.task)
        self.start = start
        self.alpha = scheduled(settings.alpha, iteration)
        self.rows = TreeRows()
        self.blamed: set[Node] = set()  # a step that one row calls a mistake has no loss in any other
        self._seen: set[Conversation] = set()

    def goal(self, outcome: float) -> float:
        """Return what a replay must reach: within the tolerance of the good path, but never below alpha."""
        return max(outcome - self.settings.tolerance, min(outcome, self.alpha)) - ROUNDING

    def _through_reflection(self, cut: Cut) -> Revision:
        """Keep the bad path through its errors, and reflect."""
        tree, settings, context = self.tree, self.settings, cut.node.turns()
        self.rows.counts["reflections_without_reason"] += settings.reflection == "judge" and not cut.reason
        # Only under the default grammar is it certain that the environment never sees a thought.
        if not tree.reflection_form and rng_for(self.seed, "thoughts", cut.node.id).random() < settings.drop_thoughts:
            context = without_thoughts(context, len(context) - len(cut.errors))
        return Revision(tree.opening, context, reflection_for(tree, settings, cut.reason, self.seed, cut.node.id))

    async def splice(
        self,
        pair: Pair,
        cut: Cut,
        repair: Repair | None = None,
        untrained: Collection[Node] = (),
        taken: Collection[Node] = (),
    ) -> Spliced:
        """Join the cut to the good branch from the fork, and check by replay that this could happen.

        The recovery does not open with a step that the bad path has `taken` already.
        """
        draft = self._through_reflection(cut)

        def cannot_open(node: Node) -> bool:
            without_loss = node.turn.masked or not node.turn.valid
            return node.turn.reflection or node in taken or (draft.reflection.inline and without_loss)

        sources = list(dropwhile(cannot_open, pair.good.path()[pair.fork :]))
        draft = draft._replace(recovery=[node.turn for node in sources], sources=sources)
        return await self._checked(Spliced(draft, cut, pair.bad, pair.fork, "off", pair.good, untrained), repair)

    async def splice_own(
        self, good: Node, cut: Cut, bad: Node, better: Node | None, untrained: Collection[Node]
    ) -> Spliced:
        """Put a reflection into a good path on which the actor made the error, and found its own way back."""
        sources = list(dropwhile(lambda node: node.turn.reflection, good.path()[cut.node.depth :]))
        draft = self._through_reflection(cut)._replace(recovery=[node.turn for node in sources], sources=sources)
        placed = reflecting_in_its_role(draft, better.turn if better else None, untrained)
        if placed is None:
            raise Dropped(Drop.NO_ROOM_TO_REFLECT)
        return await self._checked(Spliced(placed, cut, bad, cut.node.depth - 1, "off", good, untrained))

    async def _checked(self, draft: Spliced, repair: Repair | None = None) -> Spliced:
        assert draft.good is not None
        if self.start is None:
            spliced = draft._replace(revision=unplayed(draft.revision, self.tree))
        else:
            spliced = await self._replayed(self.start, draft, self.goal(draft.good.turn.outcome), repair)
        # The draft counts too, since an inline reflection can become part of the action.
        if spliced.revision.repeats_the_error or (spliced.replay != "repaired" and draft.revision.repeats_the_error):
            raise Dropped(Drop.REPEATS_THE_ERROR)
        if spliced.revision.reflection.inline and not any(losses(spliced.revision.recovery[:1])):
            raise Dropped(Drop.NO_ROOM_TO_REFLECT)
        return spliced

    async def _replayed(self, start: Episode, draft: Spliced, goal: float, repair: Repair | None) -> Spliced:
        revision = await verify(start, draft.revision, goal)
        if revision:
            self.rows.replay["possible"] += 1
            return draft._replace(revision=revision, replay="verified")
        seed = derive_seed(self.seed, "repair", draft.cut.node.id)
        revision = await repair.recover(start, draft.revision, goal, seed, self.rows.counts) if repair else None
        if revision:
            self.rows.replay["repaired"] += 1
            return draft._replace(revision=revision, replay="repaired")
        self.rows.replay["dropped"] += 1
        raise Dropped(Drop.REPLAY_FAILED)

    async def splice_guided(self, bad: Node, cut: Cut, guide: Guide) -> Spliced | None:
        """Join the cut to the guide's play from there. None if the guide finds no way on."""
        if self.start is None or cut.node.turn.done:
            return None
        draft, goal = self._through_reflection(cut), self.goal(self.alpha)
        episode = await after_reflection(self.start, draft)
        recovery = await guide.play_on(episode, goal, derive_seed(self.seed, "guide", cut.node.id))
        if not recovery:
            return None
        draft = draft._replace(recovery=recovery)
        if draft.repeats_the_error:
            raise Dropped(Drop.REPEATS_THE_ERROR)
        revision = await verify(self.start, draft, goal)
        if revision is None:
            raise Dropped(Drop.REPLAY_FAILED)
        return Spliced(revision, cut, bad, cut.errors[0].depth - 1, "verified", guide=guide)

    async def real_path(self, node: Node, goal: float = 0.0) -> Trajectory:
        """Return the path to `node` as one real play had it."""
        episode = await self._played_again(node, goal)
        return episode.trajectory(node.ending) if episode else self.tree.trajectory(node)

    async def _played_again(self, node: Node, goal: float = 0.0) -> Episode | None:
        """None where the stored path is real already: if no replay ever differed, a tree joins no two plays."""
        if self.start is None or not self.tree.counts.get("replays_differed"):
            return None
        episode = await play_again(self.start, node.turns())
        if episode is None or episode.outcome < goal:
            raise Dropped(Drop.REPLAY_FAILED)
        return episode

    def add_revision(self, spliced: Spliced, judge: str) -> None:
        rows = revision_rows(spliced.revision, {*self.blamed, *spliced.untrained})
        if not rows:
            raise Dropped(Drop.NO_ROOM_TO_REFLECT)
        cut, bad = spliced.cut, spliced.bad
        origin: dict[str, Any] = {"good_reward": spliced.revision.outcome}
        if spliced.good:
            origin["good_node"] = spliced.good.id
        if spliced.guide:
            origin["guide"] = spliced.guide.source
        place = {"fork": spliced.fork, "cut": cut.node.depth, "cut_found": cut.found, "blame": cut.blame}
        if len(cut.errors) > 1:
            place["first_error"] = cut.errors[0].depth
        failure = {"bad_node": bad.id, "bad_reward": bad.turn.outcome, "judge": judge, "replay": spliced.replay}
        self._add_with_later_rows("revision", rows, origin, **place, **failure)
        self.rows.counts["cuts_by_value"] += cut.by_value
        if not spliced.revision.reflection.thought:
            self.rows.counts["revisions_without_reflection"] += 1

    async def add_correction(self, pair: Pair, cut: Cut, loss: Sequence[bool]) -> None:
        """Keep the better reply at the state of an error that has no way back, and what follows it."""
        path = await self.real_path(pair.good, self.goal(pair.good.turn.outcome))
        rows = training_rows(path.opening, path.turns, [False] * pair.fork + list(loss[pair.fork :]))
        origin = {"good_reward": path.outcome, "good_node": pair.good.id}
        failure = {"bad_node": pair.bad.id, "bad_reward": pair.bad.turn.outcome, "judge": "measured"}
        self._add_with_later_rows("correction", rows, origin, fork=pair.fork, blame=cut.blame, **failure)

    def _add_with_later_rows(self, kind: Kind, rows: list[Conversation], origin: dict[str, Any], **fields: Any) -> None:
        """Keep the first row as `kind`. The others hold replies to later prompts of an agent's program."""
        self.add(kind, rows[0], **origin, **fields)
        for row in rows[1:]:
            with self.rows.counting_drops("good_"):
                self.add("good", row, **origin)

    async def add_good_paths(self, ends: Iterable[Node], loss_of: Callable[[Node], Awaitable[Sequence[bool]]]) -> None:
        """Keep the first `splice.max_good` of these paths that have something new to train."""
        kept = 0
        for end in ends:
            with self.rows.counting_drops("good_"):
                if kept == self.settings.max_good:
                    raise Dropped(Drop.OVER_CAP)
                path = await self.real_path(end, self.goal(end.turn.outcome))
                self.add_good(path, await loss_of(end), good_node=end.id)
                kept += 1

    def add_good(self, path: Trajectory, loss: Sequence[bool], **origin: Any) -> None:
        """Keep a success as rows. It is a duplicate only if all of them are."""
        rows = training_rows(path.opening, path.turns, loss)
        if not rows:
            raise Dropped(Drop.WITHOUT_LOSS)
        new = [row for row in dict.fromkeys(rows) if row not in self._seen]
        if not new:
            raise Dropped(Drop.DUPLICATE)
        for row in new:
            self.add("good", row, good_reward=path.outcome, **origin)

    def add(self, kind: Kind, row: Conversation, **fields: Any) -> None:
        if row in self._seen:
            raise Dropped(Drop.DUPLICATE)
        self._seen.add(row)
        tree = self.tree
        self.rows.samples.append(Sample(kind, tree.env, tree.task, tree.seed, self.iteration, row, **fields))

    async def add_preference(self, pair: Pair) -> None:
        """Keep the two replies at the pair's fork."""
        tree, rejected = self.tree, pair.bad_start.turn
        if (pair.good_start.turn.reply, pair.good_start.turn.calls) == (rejected.reply, rejected.calls):
            raise Dropped(Drop.UNCLEAR)
        if len(self.rows.preferences) == self.settings.max_pairs:
            raise Dropped(Drop.OVER_CAP)
        path = tree.trajectory(pair.good_start)
        if episode := await self._played_again(pair.good_start):
            path, reply = episode.trajectory(), episode.in_this_play(rejected.as_reply())
            rejected = replace(rejected, reply=reply.text, reasoning=reply.reasoning, calls=reply.calls)
        good = through_last_reply(numbered_conversations(path.opening, path.turns)[-1])
        bad = through_last_reply(conversation(path.opening, [*path.turns[:-1], rejected]))
        replies = PreferencePair(good.before(-1), good.messages[-1], bad.messages[-1])
        place = (tree.env, tree.task, tree.seed, self.iteration)
        preference = Preference(*place, replies, pair.fork, pair.good.turn.outcome, pair.bad.turn.outcome)
        self.rows.preferences.append(preference)
