"""The `measured` judge: blame a step by what the rollouts show, and say which steps are safe to train.

Blame needs strong evidence, and a doubt is enough to keep a step from being trained.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache, cached_property

from agentr.chat.verdicts import Verdict
from agentr.concurrency import gather
from agentr.revise.blame import find_error
from agentr.revise.evidence import SETBACK, STRAY
from agentr.revise.failed_steps import leaves_an_error_standing, visibly_failed
from agentr.revise.judges import NO_OPINION, REFUSED, Judge
from agentr.revise.like_steps import ENOUGH_TASKS, LikeSteps, Pooled, verb
from agentr.revise.pairs import good_leaves
from agentr.revise.samples import Blame
from agentr.search.estimates import CONFIRMED, LEAST_DROP, Estimates, confirms
from agentr.search.tree import Comparison, Node, Tree

_POOLED_PROOF = 3.0  # standard errors; more than a trial needs, since every kind of step is tested
_POOLED_AGREEMENT = 0.85
_DOUBT = 1.0  # standard errors
_LUCKY_OUTCOME = 0.35  # a success whose replays fall this far below it, or below the best path's, was chance
_SHORT_PATHS = 16


async def flagged_steps(tree: Tree, judge: Judge, most: int) -> set[Node]:
    """Ask a judge about the steps that have a sibling and could go on, the likeliest first."""
    steps = [step for step in tree.nodes[1:] if step.parent and len(step.parent.children) > 1 and not step.turn.done]
    asked = sorted((step for step in steps if step.turn.valid), key=lambda step: -step.draws)[:most]
    cuts = await gather(find_error([step], judge) for step in asked)
    return {cut.node for cut in cuts if cut}


class MeasuredJudge:
    """`flagged` are steps that a model has called bad. They count as visibly failed."""

    def __init__(self, tree: Tree, like_steps: LikeSteps, alpha: float, flagged: Collection[Node] = ()) -> None:
        self.tree = tree
        self.estimates = estimates = Estimates(tree)
        self._pooled = like_steps.for_tree(tree, estimates)
        self.successes = [end for end in good_leaves(tree, alpha) if self.is_best_from(end, end)]
        self.solvable: dict[Node, list[Node]] = {}  # each node of a good path, with the successes that follow it
        for end in self.successes:
            for node in end.lineage():
                self.solvable.setdefault(node, []).append(end)
        self.failed = cache(lambda step: step in flagged or visibly_failed(tree, step))
        self.pooled = cache(self._pooled.on)
        self.blame = cache(self._blame)
        self.is_doubtful = cache(self._is_doubtful)
        self.untrained = cache(self._untrained)

    def is_best_from(self, state: Node, end: Node) -> bool:
        """Tell whether a path did as well as any from `state`. If not, it holds an error that may never be found."""
        best = self.estimates.best[state]
        if self.estimates.noise:
            return end.mean_outcome >= max(best, end.turn.outcome) - _LUCKY_OUTCOME
        return end.mean_outcome > best - LEAST_DROP

    async def verdict(self, node: Node) -> Verdict:
        blame = self.blame(node)
        if blame is None:
            return NO_OPINION
        if not node.turn.valid:
            return REFUSED
        return SETBACK if blame.ground == "harmful" else STRAY

    def _blame(self, step: Node) -> Blame | None:
        if step.turn.reflection or step not in self.estimates.chance:
            return None
        if step.trial and confirms(step.trial):
            return Blame(step.depth, step.trial.before, step.trial.after, step.trial.rollouts, "harmful")
        own, after = self.estimates.compare(step), self.estimates.chance[step]
        if own and (self.estimates.surely_lost(step) or self._harms_like_its_kind(step, own.drop)):
            return Blame(step.depth, own.before, after, own.rollouts, "harmful")
        if not self._is_wasted(step):
            return None
        if own is None:
            return Blame(step.depth, None, after, self.estimates.rollouts[step], "wasted")
        return Blame(step.depth, own.before, after, own.rollouts, "wasted")

    def _harms_like_its_kind(self, step: Node, drop: float) -> bool:
        """This state's rollouts pick the step out, and a trial at another state or the other tasks confirm it."""
        if drop < 2 * LEAST_DROP or step.turn.done or (step.trial and step.trial.z < _DOUBT):
            return False
        if (step.turn.action, step.turn.observation) in self._convicted:
            return True
        others = self._pooled.on(step, other_tasks_only=True)
        clear = others.tasks >= ENOUGH_TASKS and others.z >= _POOLED_PROOF and others.drop >= 2 * LEAST_DROP
        return clear and others.agreement >= _POOLED_AGREEMENT

    @cached_property
    def _convicted(self) -> set[tuple[str | None, str]]:
        """The actions, each with its result, that a trial found harmful and that no good path holds."""
        tried = (step.turn for step in self.tree.nodes if confirms(step.trial))
        sound = {(step.turn.action, step.turn.observation) for step in self.solvable}
        return {(turn.action, turn.observation) for turn in tried} - sound

    def _is_wasted(self, step: Node) -> bool:
        if not (self.successes and self.failed(step)):
            return False
        pooled = self.pooled(step)
        if not step.turn.valid:
            return pooled.z > -CONFIRMED
        if step.parent not in self.solvable:
            return False
        if any(not self.helps(step) or self.pooled(other).drop <= pooled.drop for other in self._shortcuts(step)):
            return True
        # A result that only reads like an error may be what the task needed, so it must be shown to give little.
        return pooled.drop - pooled.error / 2 > -1.5 * LEAST_DROP and not self.helps(step)

    def _shortcuts(self, step: Node) -> list[Node]:
        """Return the replies that go straight to what the actor does after this step. An answer may be a guess."""
        following = {child.turn.action for child in step.children if child in self.solvable and not child.turn.done}
        alike = (other for other in self.estimates.others(step) if other.turn.action in following)
        return [other for other in alike if other in self.solvable and (self.helps(other) or not self.failed(other))]

    def _is_needed(self, step: Node) -> bool:
        """Tell whether a step helps. That must be beyond doubt if the actor tries again after it, or goes round it."""
        redone = _is_retried(step) or (self.failed(step) and self._shortcuts(step))
        return self.helps(step) and (not redone or self._pooled.on(step, same_result=True).z <= -CONFIRMED)

    def helps(self, step: Node) -> bool:
        pooled = self.pooled(step)
        return pooled.z <= -_DOUBT and pooled.drop <= -LEAST_DROP / 2

    def _is_doubtful(self, step: Node) -> bool:
        """Tell whether a step of a good path may be harmful or wasted, or owed its success to luck."""
        if step.turn.reflection:
            return False
        if self.blame(step) or self._may_be_wasted(step):
            return True
        own, pooled = self.estimates.compare(step), self.pooled(step)
        if leaves_an_error_standing(self.tree, step) and not (own and own.drop < 0):
            return True
        looks_harmful = pooled.drop >= LEAST_DROP and pooled.z >= 1.5 * _DOUBT
        if step.turn.done:
            better_kind = any(other in self.solvable and self.helps(other) for other in self.estimates.others(step))
            guessed = looks_harmful and (better_kind or pooled.drop >= 2.5 * LEAST_DROP)
            return guessed or bool(own and own.drop >= LEAST_DROP)
        if own is None:
            return looks_harmful or _looks_worse(self._pooled.in_this_task(step))
        # An argument that is right in other tasks may be wrong in this one.
        if self.helps(step) and all(verb(other.turn) != verb(step.turn) for other in self.estimates.others(step)):
            return own.z >= 2 * _DOUBT
        if looks_harmful:
            return own.z > -2 * _DOUBT
        return _looks_worse(own) or _looks_worse(self._pooled.in_this_task(step)) or self._is_outdone(step)

    def is_doubted_from_afar(self, step: Node) -> bool:
        """Tell whether its own state's rollouts leave a step clear. What is a mistake elsewhere may be right here."""
        own = self.estimates.compare(step)
        return not (step.turn.done or self.blame(step) or self.failed(step) or (own and own.drop >= LEAST_DROP))

    def _may_be_wasted(self, step: Node) -> bool:
        if not self.failed(step) or self._is_needed(step):
            return False
        # Where the actor never does otherwise, only a second try shows that this one failed.
        return self.pooled(step).tasks > 0 or _is_retried(step)

    def _is_outdone(self, step: Node) -> bool:
        """Tell whether another reply is known to be good, while this one rests on a rollout or two."""
        rivals = [other for other in self.estimates.others(step) if not (other.finished or self.failed(other))]
        return any(self._at_least(other) > self._at_least(step) + LEAST_DROP for other in rivals)

    def _at_least(self, step: Node) -> float:
        return self.estimates.chance[step] - 0.5 / math.sqrt(self.estimates.rollouts[step])

    def _untrained(self, success: Node) -> set[Node]:
        """Return the steps of a good path that must carry no loss."""
        path = success.path()
        detours = (step for step in self._detours(path) if not step.turn.reflection)
        idle = (step for step in detours if self._is_skipped(step) or not self._is_needed(step))
        return {*filter(self.is_doubtful, path), *idle}

    def _is_skipped(self, step: Node) -> bool:
        """Tell whether the actor mostly goes straight on, and does as well. That outweighs other tasks."""
        chance, following = self.estimates.chance, {child.turn.action for child in step.children}
        straight = (other for other in self.estimates.others(step) if other.turn.action in following)
        return any(other.draws > step.draws and chance[other] >= chance[step] for other in straight)

    def _detours(self, path: Sequence[Node]) -> list[Node]:
        """Return the steps that a shorter good path does without, if there is one with no step that this one lacks."""
        for short in self._short_paths:
            if len(short) < len(path) and short[-1].mean_outcome >= path[-1].mean_outcome:
                matched, left_over = 0, []
                for step in path:
                    if (
                        matched < len(short)
                        and step.turn.action == short[matched].turn.action
                        and not self.failed(step)
                    ):
                        matched += 1
                    else:
                        left_over.append(step)
                if matched == len(short):
                    return left_over
        return []

    @cached_property
    def _short_paths(self) -> list[list[Node]]:
        paths = (leaf.path() for leaf in sorted(self.successes, key=lambda leaf: leaf.depth)[:_SHORT_PATHS])
        return [path for path in paths if not self.is_doubtful(path[-1])]


def _looks_worse(evidence: Comparison | Pooled) -> bool:
    return evidence.drop >= LEAST_DROP and evidence.z >= _DOUBT


def _is_retried(step: Node) -> bool:
    return any(verb(child.turn) == verb(step.turn) for child in step.children)
