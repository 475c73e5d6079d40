"""Which cuts of a tree to replay next. A judge that costs model calls is asked no more than the cap needs.

Each step is blamed in one revision at most. The cap is filled with found cuts first, and with different errors before
repeats of one. Early and late forks take turns, and a cut that fails its replay makes room for another.
"""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, NamedTuple

from agentr.concurrency import gather
from agentr.config import Splice
from agentr.revise.blame import Cut
from agentr.revise.drops import Drop, Dropped
from agentr.revise.pairs import Pair, interleave
from agentr.search.tree import Node


class PairCut(NamedTuple):
    pair: Pair
    cut: Cut


def _error(cut: Cut) -> tuple[str | None, str]:
    """The same wrong action with the same result is the same error, wherever in the tree it was made."""
    return cut.node.turn.action, cut.node.turn.observation


def _found_errors(cuts: Iterable[Cut]) -> int:
    return len({_error(cut) for cut in cuts if cut.found})


def _merit(each: PairCut) -> tuple[bool, float, int]:
    return each.cut.found, each.pair.good.turn.outcome, each.pair.fork


class CutQueue:
    """One cut for each step that is blamed: found ones first, and different errors before repeats."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        choose: Callable[[Pair], Coroutine[Any, Any, Cut]],
        settings: Splice,
        dropped: Counter[str],
    ) -> None:
        self._choose = choose
        self._cap = settings.max_pairs
        self._dropped = dropped
        self._costly = settings.judge == "actor"
        self._unjudged = list(pairs[: settings.max_candidates] if self._costly else pairs)
        self._never_judged = len(pairs) - len(self._unjudged)
        self._replays = max(settings.max_candidates, settings.max_pairs)
        self._waiting: dict[Node, PairCut] = {}  # by the first step blamed
        self._taken: set[Node] = set()

    @property
    def left(self) -> int:
        """How many pairs were neither taken nor dropped."""
        return self._never_judged + len(self._unjudged) + len(self._waiting)

    async def take(self, kept: list[Cut]) -> list[PairCut]:
        """Take as many cuts as would fill the cap, given those `kept` so far."""
        room = min(self._cap - len(kept), self._replays - len(self._taken))
        while self._unjudged and (missing := room - self._new_errors(kept)) > 0:
            await self._judge(missing if self._costly else len(self._unjudged))
        ranked: list[Cut] = []
        for rank in ((True, False), (False, True), (False, False)):
            cuts = [cut for cut in (*kept, *self._cuts()) if (cut.found, cut.by_value) == rank]
            ranked += (cut for cut in interleave(cuts, _error) if cut.errors[0] not in self._taken)
        self._taken.update(cut.errors[0] for cut in ranked[:room])
        return [self._waiting.pop(cut.errors[0]) for cut in ranked[:room]]

    def _cuts(self) -> list[Cut]:
        return [each.cut for each in self._waiting.values()]

    def _new_errors(self, kept: list[Cut]) -> int:
        return _found_errors([*kept, *self._cuts()]) - _found_errors(kept)

    async def _judge(self, count: int) -> None:
        wave, self._unjudged = self._unjudged[:count], self._unjudged[count:]
        if self._costly:
            judged = await gather(map(self._cut, wave))
        else:
            judged = [await self._cut(pair) for pair in wave]
        for candidate in filter(None, judged):
            step = candidate.cut.errors[0]
            self._dropped[Drop.SAME_CUT] += step in self._taken or step in self._waiting
            if step not in self._taken:
                self._waiting[step] = max(self._waiting.get(step, candidate), candidate, key=_merit)

    async def _cut(self, pair: Pair) -> PairCut | None:
        try:
            return PairCut(pair, await self._choose(pair))
        except Dropped as dropped:
            self._dropped[dropped.reason] += 1
            return None
