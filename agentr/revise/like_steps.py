"""Pool the evidence on like steps of all tasks, since one task seldom affords enough rollouts.

Steps are alike if they use the same tool and get the same kind of result. At each state, a kind of step is held against
the actor's other kinds there. Each task then counts as one observation.
"""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentr.chat.turns import Turn
from agentr.revise.failed_steps import visibly_failed
from agentr.search.estimates import LEAST_DROP, Estimates, times_drawn
from agentr.search.tree import Node, Tree

ENOUGH_TASKS = 3
_WORD = re.compile(r"[^\W\d_]+")
_TAG = re.compile(r"</?\w+/?>")
_RESULT_WORDS = 3
_MOST_WEIGHT = 8.0  # of one task, in rollouts, so that a task that was searched deeply does not speak for all
_VARIANCE = 0.25  # the most that one outcome can have
Sums = NDArray[np.float64]


class Pooled(NamedTuple):
    """What a kind of step costs, over the tasks in which the actor also had other kinds of reply."""

    drop: float = 0.0  # in the chance of success; below 0 if the step helps
    error: float = math.inf
    tasks: int = 0
    agreement: float = 0.0  # the share of those in which it did harm, among the tasks in which it made a difference

    @property
    def z(self) -> float:
        return self.drop / self.error


def verb(turn: Turn) -> str:
    """Name the tools that a reply calls, or else the first word of its action."""
    if turn.calls:
        return " ".join(call.name for call in turn.calls)
    word = _WORD.search(_TAG.sub("", turn.action or ""))
    return word[0].lower() if word else ""


def kinds_of(tree: Tree, step: Node) -> tuple[Hashable, ...]:
    """Return the kinds that a step belongs to, the narrowest first."""
    turn = step.turn
    if turn.done:
        # What an answer is worth shows in what came before it, and not in whether it happened to be right.
        assert step.parent is not None
        return (("ends", verb(turn) if turn.calls else "", verb(step.parent.turn)),) * 3
    action = _WORD.findall((turn.action or "").lower())
    result = [word for word in _WORD.findall(turn.observation[:200].lower()) if word not in action]
    broad = (verb(turn), visibly_failed(tree, step))
    return (*broad, *result[:_RESULT_WORDS], "|", *action), (*broad, *result[:_RESULT_WORDS], "|"), broad


class LikeSteps:
    """Add every tree of an iteration, and then ask `for_tree`."""

    def __init__(self) -> None:
        self._sums: dict[Hashable, Sums] = {}

    def add(self, tree: Tree) -> None:
        for kind, sums in _sums_of(tree, Estimates(tree)).items():
            self._sums[kind] = self._sums.get(kind, 0.0) + sums

    def for_tree(self, tree: Tree, estimates: Estimates) -> "PooledEvidence":
        return PooledEvidence(tree, self._sums, _sums_of(tree, estimates))


class PooledEvidence:
    def __init__(self, tree: Tree, everywhere: dict[Hashable, Sums], here: dict[Hashable, Sums]) -> None:
        self._tree = tree
        self._everywhere = everywhere
        self._here = here

    def on(self, step: Node, *, other_tasks_only: bool = False, same_result: bool = False) -> Pooled:
        """Return the evidence on the narrowest kind of the step that enough tasks share, or else on its broadest."""
        pooled = Pooled()
        for narrowness, kind in enumerate(kinds_of(self._tree, step)[: 2 if same_result else None]):
            key = (self._tree.env, narrowness, kind)
            if key in self._everywhere:
                own = self._here.get(key, 0.0) if other_tasks_only else 0.0
                pooled = _pooled(self._everywhere[key] - own)
            if pooled.tasks >= ENOUGH_TASKS:
                break
        return pooled

    def in_this_task(self, step: Node) -> Pooled:
        """Return the evidence on the same reply with the same kind of result, at all the states of this task."""
        key = (self._tree.env, 0, kinds_of(self._tree, step)[0])
        return _pooled(self._here[key]) if key in self._here else Pooled()


def _sums_of(tree: Tree, estimates: Estimates) -> dict[Hashable, Sums]:
    """Reduce a task's evidence on each kind to one weighted drop, in a form that adds up over tasks."""
    found: dict[Hashable, list[tuple[float, float]]] = defaultdict(list)
    for node in tree.nodes:
        if len(node.children) > 1 and estimates.best.get(node):  # in a lost state, no step makes a difference
            for key, drop, weight in _contrasts(tree, estimates, node):
                found[key].append((drop, weight))
    sums = {}
    for key, contrasts in found.items():
        total = sum(weight for _, weight in contrasts)
        drop, weight = sum(drop * weight for drop, weight in contrasts) / total, min(total, _MOST_WEIGHT)
        counts = (1, drop >= LEAST_DROP, drop <= -LEAST_DROP)
        sums[key] = np.array([*counts, weight, weight * drop, weight**2, weight**2 * drop, (weight * drop) ** 2])
    return sums


def _contrasts(tree: Tree, estimates: Estimates, state: Node) -> Iterator[tuple[Hashable, float, float]]:
    """Yield each kind of step at a state, with its drop below the other kinds and the weight of that figure."""
    steps = estimates.steps_from(state)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for step in steps:
        for narrowness, kind in enumerate(kinds_of(tree, step)):
            groups[tree.env, narrowness, kind].append(step)
    draws = sum(map(times_drawn, steps))
    for key, own in groups.items():
        own_draws = sum(map(times_drawn, own))
        if own_draws < draws:
            after = estimates.mean(own)
            before = (estimates.chance[state] * draws - after * own_draws) / (draws - own_draws)
            yield key, before - after, own_draws * (draws - own_draws) / draws


def _pooled(sums: Sums) -> Pooled:
    tasks, harmed, helped, weight, weighted, squared_weight, cross, squared = map(float, sums)
    if tasks < 1:
        return Pooled()
    drop = weighted / weight
    scatter = max(0.0, squared - 2 * drop * cross + drop**2 * squared_weight)
    # One more task's worth of noise, since a few tasks may agree by chance.
    error = math.sqrt(scatter + _VARIANCE * weight / tasks) / weight
    return Pooled(drop, error, round(tasks), harmed / max(1.0, harmed + helped))
