"""Running many coroutines, with results in a fixed order and nothing left running after a failure."""

import asyncio
import gc
import heapq
import itertools
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_YOUNG_OBJECTS = 20_000


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Results in order. The first failure cancels the rest, waits for them, and is raised as it is."""
    pending = list(coroutines)
    if len(pending) == 1:
        return [await pending[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in pending]
    try:
        return await asyncio.gather(*tasks)
    except BaseException as error:
        for task in tasks:
            # Our own cancellation has reached them already, and a second would cut their clearing up short.
            if not (isinstance(error, asyncio.CancelledError) and task.cancelling()):
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def for_each(
    items: Sequence[T], work: Callable[[T], Coroutine[Any, Any, R]], collect: Callable[[R], None], limit: int
) -> None:
    """Work on up to `limit` items at once, and collect the results in the items' order."""
    numbered = enumerate(items)
    ready: dict[int, R] = {}
    collected = 0

    async def worker() -> None:
        nonlocal collected
        for number, item in numbered:
            ready[number] = await work(item)
            while collected in ready:
                collect(ready.pop(collected))
                collected += 1
            await asyncio.sleep(0)  # work that never waits must still notice Ctrl-C

    with rarer_collections():
        await gather(worker() for _ in range(min(limit, len(items))))


@contextmanager
def rarer_collections() -> Iterator[None]:
    """By default, the garbage collector spends a fifth of a busy search on walking the requests in flight."""
    before = gc.get_threshold()
    if not 0 < before[0] < _YOUNG_OBJECTS:  # switched off, or raised by the user or by other work under way
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, 3, 3)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def in_passing_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread that ends with it.

    A second lasting thread that has used torch gives OpenMP more workers than cores. It then puts them to sleep
    between operations, which halves the speed on a CPU.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


class PriorityGate:
    """A semaphore that lets the lowest rank in first."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._ranks = itertools.count()
        self._last_rank = sys.maxsize
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._tickets = itertools.count()

    def next_rank(self) -> int:
        return min(next(self._ranks), self._last_rank)

    def expect(self, count: int) -> None:
        """`count` more will ask for a rank. The last of them share one and so end together, not one after another."""
        self._last_rank = next(self._ranks) + max(0, count - self._size // 2)

    async def enter(self, rank: int) -> None:
        if self._free:
            self._free -= 1
            return
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (rank, next(self._tickets), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        while self._waiting:
            turn = heapq.heappop(self._waiting)[2]
            if not turn.done():
                turn.set_result(None)
                return
        self._free += 1
