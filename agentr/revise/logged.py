"""Rows from logged episodes, which no environment can replay and no model judges.

A success is a good row. A failure is spliced only where it equals a success up to one of the agent's own replies, and
that reply visibly failed. Such a step changed nothing, so the success could really have followed it.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation
from agentr.config import Splice
from agentr.revise.blame import find_error
from agentr.revise.drops import Drop, Dropped
from agentr.revise.judges import RefusalJudge
from agentr.revise.pairs import ROUNDING, Pair
from agentr.revise.rows import losses
from agentr.revise.samples import Preference, Sample
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node, Tree
from agentr.trajectory import Trajectory

ITERATION = 1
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


@dataclass
class LoggedRows:
    """What became of each episode: it gave one row, or it is counted under `dropped`."""

    samples: list[Sample] = field(default_factory=list)
    preferences: list[Preference] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def counting_drops(self) -> Iterator[None]:
        try:
            yield
        except Dropped as dropped:
            self.dropped[_REASONS[dropped.reason]] += 1


@dataclass
class _Prefix:
    """The successes that begin alike. The children go by what the agent chose and by what it was told, in turn."""

    best: Node  # the last step of the best of them
    children: dict[Hashable, "_Prefix"] = field(default_factory=dict)


async def logged_rows(tasks: Iterable[Sequence[Trajectory]], least: float, settings: Splice, seed: int) -> LoggedRows:
    """Make the rows of each task's episodes. One is a success if its outcome is above 0, and at least `least`."""
    rows = LoggedRows()
    for episodes in tasks:
        await _add_task(rows, episodes, least, settings, seed)
    return rows


async def _add_task(
    rows: LoggedRows, episodes: Sequence[Trajectory], least: float, settings: Splice, seed: int
) -> None:
    def succeeded(episode: Trajectory) -> bool:
        return bool(episode.outcome and episode.outcome >= least - ROUNDING)

    successes = sum(map(succeeded, episodes))
    rows.counts["pairs"] += successes * (len(episodes) - successes)
    alike: dict[Hashable, list[Trajectory]] = defaultdict(list)
    for episode in sorted(episodes, key=lambda episode: -(episode.outcome or 0)):
        alike[_opening_key(episode.opening)].append(episode)
    room = settings.max_pairs
    for own in alike.values():
        tree = Tree(*own[0].task, 0, own[0].opening, inline_reflections=True)
        splicer = Splicer(tree, settings, ITERATION, seed)
        prefixes: dict[Hashable, _Prefix] = {}
        for episode in own:
            with rows.counting_drops():
                if succeeded(episode):
                    _add_success(rows, splicer, episode, prefixes)
                elif not prefixes:
                    raise Dropped(Drop.OPENS_DIFFERENTLY if successes else Drop.NO_SUCCESS)
                else:
                    await _add_failure(rows, splicer, _pair(_add_path(tree, episode), prefixes), room)
                    room -= 1
        # No tree is stored for a node's id to point into.
        rows.samples += (replace(sample, good_node=None, bad_node=None) for sample in splicer.rows.samples)
        rows.preferences += {each.pair: each for each in splicer.rows.preferences}.values()


def _add_success(rows: LoggedRows, splicer: Splicer, episode: Trajectory, prefixes: dict[Hashable, _Prefix]) -> None:
    splicer.add_good(episode, losses(episode.turns))
    failed_steps = sum(not turn.valid for turn in episode.turns)
    rows.counts.update(masked_steps=failed_steps, masked_episodes=int(failed_steps > 0))
    leaf = _add_path(splicer.tree, episode)
    for key in _keys(leaf):
        prefixes = prefixes.setdefault(key, _Prefix(leaf)).children


async def _add_failure(rows: LoggedRows, splicer: Splicer, pair: Pair, room: int) -> None:
    if pair.good.turn.outcome - pair.bad.turn.outcome <= splicer.settings.beta:
        raise Dropped(Drop.WITHIN_BETA)
    rows.counts["forks"] += 1
    cut = await find_error([pair.bad_start], RefusalJudge())
    if cut is None:
        raise Dropped(Drop.NO_ERROR_FOUND)
    if not room:
        raise Dropped(Drop.OVER_CAP)
    if losses([pair.good_start.turn])[0]:
        with splicer.rows.counting_drops():
            await splicer.add_preference(pair)
    splicer.add_revision(await splicer.splice(pair, cut), "log")


def _add_path(tree: Tree, episode: Trajectory) -> Node:
    """Add an episode as a path of its own, since equal steps may differ in their thoughts. Return its last step."""
    node = tree.root
    for turn in episode.turns:
        node = tree.add(node, turn)
    node.turn = replace(node.turn, outcome=episode.outcome or 0.0)
    return node


def _pair(bad: Node, prefixes: dict[Hashable, _Prefix]) -> Pair:
    """Pair a failure with the best of the successes that it follows furthest."""
    for index, key in enumerate(_keys(bad)):
        if key not in prefixes:
            fork, was_told = divmod(index, 2)
            if was_told or not prefixes:
                break
            good = next(iter(prefixes.values())).best
            return Pair(bad, good, bad.path()[fork], good.path()[fork])
        prefixes = prefixes[key].children
    raise Dropped(Drop.NO_CHOICE)


def _opening_key(opening: Conversation) -> Hashable:
    return to_json(opening.tools), *((message.role, message.content) for message in opening.messages)


def _keys(leaf: Node) -> Iterator[Hashable]:
    for turn in leaf.turns():
        yield turn.action
        yield tuple((answer.role, answer.content) for answer in turn.answers or ())
