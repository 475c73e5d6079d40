"""Rows from logged episodes, which no environment can replay and no model judges.

A success is a good row. A failure is spliced only where it equals a success up to one of the agent's own replies, and
that reply visibly failed. Such a step changed nothing, so the success could really have followed it.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.config import Splice
from agentr.files import json_bytes
from agentr.revise.blame import find_error
from agentr.revise.drops import Drop, Dropped
from agentr.revise.judges import RefusalJudge
from agentr.revise.pairs import ROUNDING, Pair
from agentr.revise.rows import losses
from agentr.revise.samples import Preference, Sample
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node, Tree
from agentr.seeds import derive_seed
from agentr.trajectory import Trajectory

ITERATION = 1
NO_REWARD = "no reward or success field"
_REASONS = {
    Drop.NO_SUCCESS: "failure of a task that has no success",
    Drop.OPENS_DIFFERENTLY: "failure that opens unlike every success of its task",
    Drop.NO_CHOICE: "failure that parts from the successes at a message that the agent did not write",
    Drop.WITHIN_BETA: "failure whose reward is within splice.beta of the success's",
    Drop.NO_ERROR_FOUND: "failure that parts from a success at a step that did not visibly fail",
    Drop.REPEATS_THE_ERROR: "failure whose recovery would repeat the error",
    Drop.NO_ROOM_TO_REFLECT: "failure whose recovery has no room for a reflection",
    Drop.OVER_CAP: "failure of a task that has splice.max_pairs revisions",
    Drop.DUPLICATE: "duplicate of another row",
    Drop.WITHOUT_LOSS: "nothing to train",
}


class Entry(NamedTuple):
    """What is kept in memory of a stored episode."""

    place: int
    outcome: float | None
    opening: int  # `opening_key` of it


@dataclass
class _Successes:
    """Those of one task that open alike. A prefix is a hash of what the agent chose and was told, in turn."""

    reached: set[int] = field(default_factory=set)
    best_after: dict[int, Entry] = field(default_factory=dict)  # the best success that goes on from each prefix

    def add(self, entry: Entry, episode: Trajectory) -> None:
        before = 0
        for prefix in _prefixes(episode.turns):
            self.reached.add(prefix)
            self.best_after.setdefault(before, entry)
            before = prefix

    def fork(self, failure: Trajectory) -> tuple[Entry, int]:
        """Find the best of the successes that a failure follows furthest, and the number of steps that they share."""
        before = 0
        for index, prefix in enumerate(_prefixes(failure.turns)):
            if prefix not in self.reached:
                shared, was_told = divmod(index, 2)
                if was_told or before not in self.best_after:
                    break
                return self.best_after[before], shared
            before = prefix
        raise Dropped(Drop.NO_CHOICE)


@dataclass
class LoggedRows:
    """Each episode gives its rows to `write`, or is counted under `dropped`. At most two are in memory at a time."""

    load: Callable[[int], Trajectory]  # by an entry's place
    write: Callable[[dict[str, Any]], None]
    least: float  # an episode is a success if its outcome is above 0, and at least this
    settings: Splice
    seed: int
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    _written: set[str] = field(default_factory=set)  # the ids of the present task's rows
    _room: int = 0  # for more revisions of the present task

    async def add_task(self, entries: Sequence[Entry]) -> None:
        rewarded = [entry for entry in entries if entry.outcome is not None]
        self.dropped[NO_REWARD] += len(entries) - len(rewarded)
        successes = sum(map(self._succeeded, rewarded))
        self.counts.update(successes=successes, pairs=successes * (len(rewarded) - successes))
        self.counts["below_alpha"] += sum(bool(entry.outcome) for entry in rewarded) - successes
        alike: dict[int, list[Entry]] = defaultdict(list)
        for entry in sorted(rewarded, key=lambda entry: -(entry.outcome or 0)):
            alike[entry.opening].append(entry)
        self._written, self._room = set(), self.settings.max_pairs
        for own in alike.values():
            known, has_failure = _Successes(), not self._succeeded(own[-1])
            for entry in own:
                try:
                    if self._succeeded(entry):
                        episode = self.load(entry.place)
                        if has_failure:
                            known.add(entry, episode)
                        self._add_success(entry, episode)
                    elif not known.reached:
                        raise Dropped(Drop.OPENS_DIFFERENTLY if successes else Drop.NO_SUCCESS)
                    else:
                        await self._add_failure(entry, known)
                except Dropped as dropped:
                    self.dropped[_REASONS[dropped.reason]] += 1

    def _succeeded(self, entry: Entry) -> bool:
        return bool(entry.outcome and entry.outcome >= self.least - ROUNDING)

    def _splicer(self, entry: Entry, episode: Trajectory) -> Splicer:
        tree = Tree(*episode.task, 0, episode.opening, inline_reflections=True)
        return Splicer(tree, self.settings, ITERATION, derive_seed(self.seed, entry.place))

    def _add_success(self, entry: Entry, episode: Trajectory) -> None:
        splicer = self._splicer(entry, episode)
        splicer.add_good(episode, losses(episode.turns))
        self._keep(splicer.rows.samples)
        failed_steps = sum(not turn.valid for turn in episode.turns)
        self.counts.update(masked_steps=failed_steps, masked_episodes=int(failed_steps > 0))

    async def _add_failure(self, entry: Entry, known: _Successes) -> None:
        failure = self.load(entry.place)
        success, shared = known.fork(failure)
        if (success.outcome or 0) - (entry.outcome or 0) <= self.settings.beta:
            raise Dropped(Drop.WITHIN_BETA)
        self.counts["forks"] += 1
        splicer = self._splicer(entry, failure)
        bad = _add_path(splicer.tree, failure)
        cut = await find_error([bad.path()[shared]], RefusalJudge())
        if cut is None:
            raise Dropped(Drop.NO_ERROR_FOUND)
        if not self._room:
            raise Dropped(Drop.OVER_CAP)
        good = _add_path(splicer.tree, self.load(success.place))
        pair = Pair(bad, good, bad.path()[shared], good.path()[shared])
        if losses([pair.good_start.turn])[0]:
            with suppress(Dropped):  # the episode is counted by its revision
                await splicer.add_preference(pair)
                self._keep(splicer.rows.preferences)
        splicer.add_revision(await splicer.splice(pair, cut), "log")
        # No tree is stored for a node's id to point into.
        self._keep([replace(sample, good_node=None, bad_node=None) for sample in splicer.rows.samples])
        self._room -= 1

    def _keep(self, rows: Iterable[Sample | Preference]) -> None:
        """Write an episode's rows. It is a duplicate only if all of them are."""
        stored = (row.as_row() for row in rows)
        new = {row["id"]: row for row in stored if row["id"] not in self._written}
        if not new:
            raise Dropped(Drop.DUPLICATE)
        self._written.update(new)
        for row in new.values():
            self.counts[row["kind"]] += 1
            self.write(row)


def opening_key(opening: Conversation) -> int:
    """Hash an opening, for comparisons within this process."""
    return hash(json_bytes([opening.tools, [message.as_chat() for message in opening.messages]]))


def _add_path(tree: Tree, episode: Trajectory) -> Node:
    """Add an episode as a path of its own, since equal steps may differ in their thoughts. Return its last step."""
    node = tree.root
    for turn in episode.turns:
        node = tree.add(node, turn)
    node.turn = replace(node.turn, outcome=episode.outcome or 0.0)
    return node


def _prefixes(turns: Iterable[Turn]) -> Iterator[int]:
    prefix = 0
    for turn in turns:
        told: Hashable = tuple((answer.role, answer.content) for answer in turn.answers or ())
        for key in (turn.action, (told or turn.observation, turn.prompt and opening_key(turn.prompt))):
            prefix = hash((prefix, key))
            yield prefix
