"""Hindsight relabelling: a failed episode is a success for each other task whose goal it reached.

The environment names those tasks in `reached_tasks()`. The episode is played again as one of them, without its refused
steps and loops. Only the steps that this goal needs are trained, since the others were taken for another goal.
"""

from collections.abc import Sequence

from agentr.chat.turns import Turn
from agentr.envs.episode import Episode
from agentr.revise.drops import Drop, Dropped
from agentr.revise.relabelling import as_bare_actions, held_out_tasks, keep_relabelled, needed_steps, started, success
from agentr.revise.splicer import Splicer
from agentr.search.tree import Node
from agentr.seeds import shuffled
from agentr.trajectory import Trajectory

_PATHS_FOR_EACH_ROW = 4


async def add_hindsight_rows(splicer: Splicer, start: Episode) -> None:
    """Fill what room grafts have left of `splice.max_good`, each row with another goal."""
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
            if task in {row.task for row in rows.samples}:
                raise Dropped(Drop.DUPLICATE)
            if rows.counts["hindsight"] + rows.counts["grafts"] >= most:
                raise Dropped(Drop.OVER_CAP)
            path, loss = await _relabelled(start, end, task, splicer.goal(splicer.alpha))
            keep_relabelled(splicer, path, loss, "hindsight")


async def _relabelled(own: Episode, end: Node, task: str, goal: float) -> tuple[Trajectory, list[bool]]:
    """Return the path to `end` as a success of `task`, and which of its steps to train."""
    bare = as_bare_actions(own, end.turns())
    start = await started(own, task)
    path = await success(start, bare, goal)
    if path is None:
        raise Dropped(Drop.REPLAY_FAILED)
    path = await success(start, _without_loops(path.turns), goal) or path
    return path, await needed_steps(start, path.turns, goal)


def _without_loops(turns: Sequence[Turn]) -> list[Turn]:
    """Go on from the last step that had the same action and result."""
    last = {(turn.action, turn.observation): place for place, turn in enumerate(turns)}
    kept, place = [], 0
    while place < len(turns):
        kept.append(turns[place])
        place = last[turns[place].action, turns[place].observation] + 1
    return kept
