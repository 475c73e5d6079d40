"""Hindsight relabelling: a failed episode is a success for each other task whose goal it reached.

The environment names those tasks in `reached_tasks()`. The episode is played again as one of them, without its refused
steps and loops. Only the steps that this goal needs are trained, since the others were taken for another goal.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from agentr.chat.grammar import write_reply
from agentr.chat.turns import Turn
from agentr.envs.episode import Episode
from agentr.revise.drops import Drop, Dropped
from agentr.revise.replay import reaches
from agentr.revise.rows import training_rows
from agentr.revise.samples import Sample
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node
from agentr.seeds import shuffled
from agentr.trajectory import Trajectory

_PATHS_FOR_EACH_ROW = 4


async def add_hindsight_rows(splicer: Splicer, start: Episode) -> None:
    """Keep up to `splice.max_good` of them, each for another goal."""
    tree, rows, most = splicer.tree, splicer.rows, splicer.settings.max_good
    failed = [end for end in tree.nodes if end.finished and end.turn.outcome < splicer.alpha]
    reached: dict[str, Node] = {}
    for end in shuffled(failed, splicer.seed, "hindsight")[: _PATHS_FOR_EACH_ROW * most]:
        for task in await start.at(end.turns()).reached_tasks():
            reached.setdefault(task, end)
    if not reached:
        return
    held_out = await held_out_tasks(start)
    for task, end in reached.items():
        with rows.counting_drops("hindsight_"):
            if task in held_out:
                raise Dropped(Drop.HELD_OUT)
            if rows.counts["hindsight"] >= most:
                raise Dropped(Drop.OVER_CAP)
            path, loss = await _relabelled(start, end, task, splicer.goal(splicer.alpha))
            keep_relabelled(splicer, path, loss, "hindsight")


async def held_out_tasks(start: Episode) -> set[str]:
    return {*start.pool.held_out, *start.pool.evaluated, *await start.pool.tasks("test")}


def keep_relabelled(
    splicer: Splicer, path: Trajectory, loss: Sequence[bool], counted_as: str, ending_from: str | None = None
) -> None:
    """Keep a success of a task that is not the tree's."""
    tree = splicer.tree
    sample = partial(Sample, "good", tree.env, path.task.id, tree.seed, splicer.iteration, relabelled_from=tree.task)
    for row in training_rows(path.opening, path.turns, loss):
        splicer.rows.samples.append(sample(row, good_reward=path.outcome, replay="verified", ending_from=ending_from))
        splicer.rows.counts[counted_as] += 1


def as_bare_actions(own: Episode, turns: Sequence[Turn]) -> list[Turn]:
    """Return the steps that the environment accepted, with nothing in a reply but its action."""
    taken = [turn for turn in turns if turn.valid and turn.reaches_environment]
    bare = [replace(turn, reply=write_reply(own.grammar, turn.action or "").text, reasoning="") for turn in taken]
    if 2 * sum(old == new for old, new in zip(taken, bare, strict=True)) < len(taken):
        raise Dropped(Drop.HAS_THOUGHTS)  # they speak of the old goal, and rows without them would teach not to think
    return bare


async def _relabelled(own: Episode, end: Node, task: str, goal: float) -> tuple[Trajectory, list[bool]]:
    """Return the path to `end` as a success of `task`, and which of its steps to train."""
    bare = as_bare_actions(own, end.turns())
    start = await started(own, task)
    path = await success(start, bare, goal)
    if path is None:
        raise Dropped(Drop.REPLAY_FAILED)
    path = await success(start, _without_loops(path.turns), goal) or path
    return path, await needed_steps(start, path.turns, goal)


async def started(own: Episode, task: str) -> Episode:
    """Start another task with an episode's seed."""
    start = await Episode.start(own.pool, task, own.seed)
    start.close()
    return start


async def success(start: Episode, turns: Sequence[Turn], goal: float) -> Trajectory | None:
    """Play the turns. None unless they reach `goal`."""
    episode = start.at([])
    return episode.trajectory() if await reaches(episode, turns, goal) else None


def _without_loops(turns: Sequence[Turn]) -> list[Turn]:
    """Go on from the last step that had the same action and result."""
    last = {(turn.action, turn.observation): place for place, turn in enumerate(turns)}
    kept, place = [], 0
    while place < len(turns):
        kept.append(turns[place])
        place = last[turns[place].action, turns[place].observation] + 1
    return kept


async def needed_steps(start: Episode, turns: Sequence[Turn], goal: float) -> list[bool]:
    """Take out each step that the goal is reached without, the last first, until all that are left are needed."""
    kept, before = list(range(len(turns))), None
    while kept != before:
        before = kept
        for place in reversed(before):
            fewer = [each for each in kept if each != place]
            if await success(start, [turns[each] for each in fewer], goal):
                kept = fewer
    return [place in kept and turn.valid for place, turn in enumerate(turns)]
