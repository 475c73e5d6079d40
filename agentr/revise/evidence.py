"""The `value` judge: what a tree itself holds against a step. No model and no expert is asked."""

import re
from collections import Counter
from functools import cached_property

from agentr.chat.failures import is_error
from agentr.chat.verdicts import Verdict
from agentr.config import Splice
from agentr.revise.judges import NO_OPINION, REFUSED
from agentr.revise.pairs import ROUNDING
from agentr.search.tree import Node, Tree

SETBACK = Verdict("bad", "It led away from the goal.")
STRAY = Verdict("bad", "It was of no use.")
_NUMBER = re.compile(r"\d+")


class ValueJudge:
    """For a finished tree: what its best paths do is worked out once."""

    def __init__(self, tree: Tree, settings: Splice) -> None:
        self._tree = tree
        self._settings = settings

    async def verdict(self, node: Node) -> Verdict:
        return self.against(node) or NO_OPINION

    def against(self, node: Node) -> Verdict | None:
        """Blame a refusal, a well-supported drop below the best sibling, or a step that no best path takes."""
        if self.failed(node):
            return REFUSED
        if node.parent is None or node.turn.reflection:
            return None
        if self.is_known(node):
            best = max(sibling.value for sibling in node.parent.children if self.is_known(sibling))
            if best - node.value >= self._settings.margin - ROUNDING:
                return SETBACK
        return STRAY if self._best_paths.do_without(node) else None

    def failed(self, node: Node) -> bool:
        """Tell whether a step was refused. An agent's program refuses none, so there its result's wording decides."""
        turn = node.turn
        worded = self._tree.inline_reflections and any(map(is_error, turn.results or (turn.observation,)))
        return worded or not turn.valid

    @cached_property
    def _best_paths(self) -> "_BestPaths":
        return _BestPaths(self._tree, self._settings.margin)

    def is_known(self, node: Node) -> bool:
        """Whether its value can be trusted. The outcome of a step that ended the episode needs no rollouts."""
        return node.turn.done or node.visits >= self._settings.min_visits


class _BestPaths:
    """The paths that come within `margin` of a tree's best outcome.

    A legal step that wastes a turn costs no reward until the turns run out, so values rarely show it.
    """

    def __init__(self, tree: Tree, margin: float) -> None:
        best = tree.best_outcome
        self._times: Counter[str | None] = Counter()  # the most times that one of them takes each action
        self._texts: set[str] = set()
        for leaf in tree.nodes:
            if leaf.finished and best >= margin and best - leaf.turn.outcome < margin:
                turns = [turn for turn in leaf.turns() if turn.valid and not turn.reflection]
                self._times |= Counter(turn.action for turn in turns)
                self._texts.update(_blurred(text) for turn in turns for text in (turn.action, turn.observation))

    def do_without(self, node: Node) -> bool:
        """Whether the step repeats an action more often than they do, or neither it nor its result is like theirs."""
        turn = node.turn
        if turn.action in self._times:
            taken = sum(each.turn.valid and each.turn.action == turn.action for each in node.lineage())
            return taken > self._times[turn.action]
        return bool(self._times) and self._texts.isdisjoint(map(_blurred, (turn.action, turn.observation)))


def _blurred(text: str | None) -> str:
    """Another amount of the right thing is no stray step."""
    return _NUMBER.sub("0", text or "")
