"""Process 0 tells the others which of the trainer's methods it is about to call."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from agentr.errors import AgentRError

FOR_EVER = timedelta(days=365)  # between two calls, process 0 may search for days
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@contextmanager
def needing_peers() -> Iterator[None]:
    """Report a collective's error without a traceback, since it is only an echo of another process's end."""
    try:
        yield
    except RuntimeError as error:
        gone = _PEER_GONE.search(str(error))
        if not gone and not isinstance(error, dist.DistError):
            raise
        said = str(error).strip().partition("\n")[0][:300]
        if gone:
            said = gone[0]
        raise AgentRError(
            f"Another process failed, was killed or cannot be reached ({said}). Run the same command to carry on."
        ) from error


class Calls:
    """Sends calls over gloo, since a process that waits in NCCL keeps its GPU busy."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.intact = True  # no call was left half done, so every process waits for the next one
        self._group = dist.new_group(backend="gloo", timeout=FOR_EVER)

    @contextmanager
    def together(self, method: str | None, *arguments: Any) -> Iterator[None]:
        """Run the body of `method` in every process. Process 0 announces it, which makes the others call it too."""
        with needing_peers():
            self.intact = False
            if self.rank == 0:
                dist.broadcast_object_list([(method, arguments)], src=0, group=self._group)
            yield
            self.intact = True

    def repeat_on(self, target: object) -> None:
        """Make process 0's calls here, until it announces None."""
        while True:
            received: list[Any] = [None]
            dist.broadcast_object_list(received, src=0, group=self._group)
            method, arguments = received[0]
            if method is None:
                return
            getattr(target, method)(*arguments)

    def gather(self, own: Any) -> list[Any]:
        """Collect every process's value, in the order of the ranks."""
        values = [None] * self.size
        dist.all_gather_object(values, own, group=self._group)
        return values
