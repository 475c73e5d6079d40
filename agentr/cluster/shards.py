"""`--shard I/N`: the jobs of an array each search a share of the tasks, into one run folder."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from filelock import Timeout

from agentr.config import Settings
from agentr.errors import UsageError
from agentr.store.run import Run

log = logging.getLogger(__name__)
T = TypeVar("T")
_POLL_SECONDS, _QUIET_POLLS = 0.1, 50


class Shard(NamedTuple):
    number: int  # from 0
    of: int

    def share(self, items: Sequence[T]) -> list[T]:
        return list(items[self.number :: self.of])


def shard_of(settings: Settings) -> Shard | None:
    """N/N is the same shard as 0/N, so an array may count from 0 or from 1."""
    if (text := settings.cluster.shard) is None:
        return None
    found = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not found or int(found[1]) > int(found[2]) or int(found[2]) < 1:
        raise UsageError(f"--shard {text}: write it as I/N, such as 3/8, with I from 0 to N-1 or from 1 to N.")
    return Shard(int(found[1]) % int(found[2]), int(found[2]))


def deal(items: Sequence[T], hands: int) -> list[list[T]]:
    return [Shard(number, hands).share(items) for number in range(hands)]


@asynccontextmanager
async def in_turn(run: Run) -> AsyncIterator[None]:
    """For what all shards share: the record, the warm start, the figures. The wait has no limit, and hears Ctrl-C."""
    run.create()
    lock, polls = run.lock("turn"), 0
    while True:
        try:
            lock.acquire(timeout=0)
            break
        except Timeout:
            if (polls := polls + 1) == _QUIET_POLLS:
                log.info("Waiting for another shard, which may be training the warm start.")
            await asyncio.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()
