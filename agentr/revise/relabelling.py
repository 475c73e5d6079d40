"""Playing an episode as another task of its environment, which hindsight and grafts both do."""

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
from agentr.trajectory import Trajectory


def accepted(turns: Sequence[Turn]) -> list[Turn]:
    return [turn for turn in turns if turn.valid and turn.reaches_environment]


async def held_out_tasks(start: Episode) -> set[str]:
    return {*start.pool.held_out, *start.pool.evaluated, *await start.pool.tasks("test")}


def as_bare_actions(own: Episode, turns: Sequence[Turn]) -> list[Turn]:
    """Return the steps that the environment accepted, with nothing in a reply but its action."""
    taken = accepted(turns)
    bare = [replace(turn, reply=write_reply(own.grammar, turn.action or "").text, reasoning="") for turn in taken]
    if 2 * sum(old == new for old, new in zip(taken, bare, strict=True)) < len(taken):
        raise Dropped(Drop.HAS_THOUGHTS)  # they speak of the old goal, and rows without them would teach not to think
    return bare


async def started(own: Episode, task: str) -> Episode:
    """Start another task with an episode's seed."""
    start = await Episode.start(own.pool, task, own.seed)
    start.close()
    return start


async def success(start: Episode, turns: Sequence[Turn], goal: float) -> Trajectory | None:
    """Play the turns. None unless they reach `goal`."""
    episode = start.at([])
    return episode.trajectory() if await reaches(episode, turns, goal) else None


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


def keep_relabelled(
    splicer: Splicer, path: Trajectory, loss: Sequence[bool], counted_as: str, ending_from: str | None = None
) -> None:
    """Keep a success of a task that is not the tree's."""
    tree = splicer.tree
    sample = partial(Sample, "good", tree.env, path.task.id, tree.seed, splicer.iteration, relabelled_from=tree.task)
    for row in training_rows(path.opening, path.turns, loss):
        splicer.rows.samples.append(sample(row, good_reward=path.outcome, replay="verified", ending_from=ending_from))
        splicer.rows.counts[counted_as] += 1
