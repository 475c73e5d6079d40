"""A failed episode as a path in a tree, and what the tree's rollouts say about its steps."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean

from agentr.chat.turns import Turn
from agentr.diagnosis.actions import gist
from agentr.diagnosis.odds import Odds, StepEvidence
from agentr.revise.failed_steps import visibly_failed
from agentr.search.estimates import LEAST_DROP, Estimates, compare_rollouts, confirms
from agentr.search.tree import Comparison, Node, Tree
from agentr.trajectory import Trajectory
from agentr.types import Ending

SURE = 0.95
_ROLLOUTS_AFTER = 4  # from a step, before it counts as confirmed
_OTHERS_TO_CLEAR, _REPEATS_TO_CLEAR = 2, 10  # draws that an earlier suspect gets at least
_SHORTEST_LOOP = 3
_DIGITS = re.compile(r"\d+")
# Weights of suspicion. They only decide where to look first.
_ALSO_IN_A_SUCCESS = 0.4
_IN_THE_SAME_PLACE = 0.15
_REFUSED = 0.4  # such a step seldom changes anything


def add_episode(tree: Tree, episode: Trajectory) -> None:
    """Add an episode of the tree's task and seed, as one rollout."""
    node = tree.root
    for turn in episode.turns:
        node = _child(node, turn) or tree.add(node, turn)
        node.draws += 1
    node.ending = episode.ending
    if node.finished:
        node.record(1)


def end_of(tree: Tree, episode: Trajectory) -> Node | None:
    """Find the episode's last step in the tree."""
    node: Node | None = tree.root
    for turn in episode.turns:
        node = node and _child(node, turn)
    return node


def _child(node: Node, turn: Turn) -> Node | None:
    return next((child for child in node.children if child.turn.action == turn.action), None)


def loop_start(turns: Sequence[Turn]) -> int | None:
    """Find the index from which an episode only repeats itself. Numbers may count turns, and are ignored."""
    seen, start = set(), 0
    for index, turn in enumerate(turns):
        said = (turn.action, _DIGITS.sub("", turn.observation))
        if said not in seen:
            start = index + 1
        seen.add(said)
    return start if len(turns) - start >= _SHORTEST_LOOP else None


class Failure:
    """The path to `end`, as the tree stands now."""

    def __init__(self, tree: Tree, end: Node) -> None:
        self.tree, self.end, self.steps = tree, end, end.path()
        self.estimates = Estimates(tree)
        ends = [node for node in tree.nodes if node.finished]
        outcome = end.turn.outcome
        least = min(1.0, outcome + LEAST_DROP)
        self.successes = [node for node in ends if node is not end and node.turn.outcome >= least]
        self.length = max(end.depth, round(fmean(node.depth for node in ends)))  # of a rollout from the start
        self.loop = loop_start(end.turns()) if end.ending is Ending.TURNS else None
        self.distinct = end.depth if self.loop is None else self.loop  # in a loop, no one turn is the mistake
        self.solved: dict[Node, list[Node]] = {}  # the successes through each step
        for success in self.successes:
            for step in success.path():
                self.solved.setdefault(step, []).append(success)

    @cached_property
    def evidence(self) -> list[StepEvidence]:
        found = []
        for step, suspicion in zip(self.steps, self._suspicions(), strict=True):
            others = self.estimates.others(step)
            successes = sum(end.visits for other in others for end in self.solved.get(other, ()))
            failures = max(0, sum(other.visits for other in others) - successes)
            drawn = sum(other.draws for other in others)
            found.append(StepEvidence(max(0, step.draws - 1), drawn, successes, failures, suspicion))
        return found

    def _suspicions(self) -> list[float]:
        """A step that successes also take, above all after the same step, is less likely to be the mistake."""
        pairs = {pair for success in self.successes for pair in self._pairs(success).values()}
        gists = {own for _, own in pairs}
        own = self._pairs(self.end)

        def suspicion(step: Node) -> float:
            if step not in own:
                return _REFUSED
            if own[step] in pairs:
                return _IN_THE_SAME_PLACE
            return _ALSO_IN_A_SUCCESS if own[step][1] in gists else 1.0

        return list(map(suspicion, self.steps))

    def _pairs(self, end: Node) -> dict[Node, tuple[str | None, str | None]]:
        """Pair what each sound step on a path does with what the sound step before it did."""
        sound = [step for step in end.path() if not visibly_failed(self.tree, step)]
        return dict(zip(sound, pairwise([None, *(gist(step.turn) for step in sound)]), strict=True))

    @cached_property
    def odds(self) -> Odds:
        return Odds(self.evidence)

    @property
    def likeliest(self) -> tuple[Node, float]:
        """The step that most probably lost the episode, and that probability. A loop's turns count as its last."""
        of_step = self.odds.of_step
        index, in_loop = int(of_step[: self.distinct].argmax()), float(of_step[self.distinct :].sum())
        return (self.end, in_loop) if in_loop > of_step[index] else (self.steps[index], float(of_step[index]))

    def in_loop(self, step: Node) -> bool:
        return step.depth > self.distinct

    @cached_property
    def rollouts(self) -> list[int]:
        """Count, for each state from the start, the whole rollouts that the replies drawn there and later add up to."""
        counts: list[int] = []
        for own in reversed(self.evidence):
            counts.append(own.successes + own.failures + min([own.repeats, *counts[-1:]]))
        return counts[::-1]

    def is_measured_after(self, step: Node) -> bool:
        return step.finished or self.rollouts[step.depth] >= _ROLLOUTS_AFTER

    def is_harmful(self, step: Node) -> bool:
        """Tell whether the rollouts confirm that the actor's other replies do better than this step."""
        if confirms(step.trial) or self.estimates.surely_lost(step):
            return bool(self.better(step))
        measured = confirms(self.estimates.compare(step)) and self.is_measured_after(step) and bool(self.better(step))
        return measured and (not self.estimates.noise or confirms(self._compare_under_noise(step)))

    def _compare_under_noise(self, step: Node) -> Comparison:
        """Rollouts that took one path share the error of its mean outcome, which `Estimates.compare` leaves out."""
        assert step.parent is not None
        ends = [end for end in self.tree.nodes if end.finished and step.parent in end.lineage()]
        before, after = (
            [end for end in ends if (step in end.lineage()) == through for _ in range(max(1, end.visits))]
            for through in (False, True)
        )
        return compare_rollouts(before, after, self.estimates.noise)

    def better(self, step: Node) -> list[Node]:
        """List the other replies at a step's state that led to success, the most convincing first."""

        def merit(other: Node) -> tuple[float, bool, float]:
            best = round(self.estimates.best[other], 1)
            return best, not visibly_failed(self.tree, other), (other.total + 0.3) / (other.visits + 1)

        solved = (other for other in self.estimates.others(step) if other in self.solved)
        return sorted(solved, key=merit, reverse=True)

    def success_after(self, reply: Node) -> Node:
        """Choose the best and shortest episode through a reply that led to success."""
        return max(self.solved[reply], key=lambda end: (end.turn.outcome, -end.depth))

    def earlier_suspects(self, step: Node) -> list[Node]:
        """List the earlier steps that some success does without, though it lacks the reply that mends `step`.

        If one of them is harmful, then `step` was only the last chance to make up for it.
        """
        other_ways = self._other_ways(step)

        def is_suspect(earlier: Node) -> bool:
            if visibly_failed(self.tree, earlier) or all(gist(earlier.turn) in way for way in other_ways):
                return False
            own, drawn = self.estimates.compare(earlier), self.evidence[earlier.depth - 1]
            if drawn.others < _OTHERS_TO_CLEAR:
                return drawn.repeats < _REPEATS_TO_CLEAR
            return own is not None and own.drop >= 3 * LEAST_DROP

        return list(filter(is_suspect, self.steps[: step.depth - 1]))

    def is_last_chance(self, step: Node) -> bool:
        """Tell whether the episode was nearly lost before `step`, while no rollout shows how to avoid that state."""
        assert step.parent is not None
        avoided = any(own.successes for own in self.evidence[: step.depth - 1])
        return step.depth > 1 and not avoided and self.estimates.chance[step.parent] < 4 * LEAST_DROP

    def _other_ways(self, step: Node) -> list[set[str | None]]:
        """List what each success does that has none of the replies which mend `step`."""
        mends = {gist(other.turn) for other in self.better(step)}
        ways = ({gist(turn) for turn in end.turns()} for end in self.successes)
        return [way for way in ways if way.isdisjoint(mends)]

    def first_harmful(self, step: Node) -> Node:
        return next(filter(self.is_harmful, self.earlier_suspects(step)), step)
