"""Running under `accelerate launch` or `torchrun`: process 0 runs the command, and the others help it to train."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentr.errors import UsageError
from agentr.training.distributed.rank import NUMBERS, RankInfo, among_several, read_rank_info

if TYPE_CHECKING:
    from agentr.training.distributed.process_group import Leader

log = logging.getLogger(__name__)

_NAMES = {*NUMBERS, "MASTER_ADDR", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"}
_PREFIXES = ("ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_leader: "Leader | None" = None


def _take_rank_info(trains: bool) -> RankInfo | None:
    """The launcher's variables are removed: vLLM, Ray or transformers would take them for a group of their own."""
    info = read_rank_info(os.environ) if trains else None
    if not trains and among_several(os.environ):
        log.warning("This command trains nothing, so each process that the launcher started runs it by itself.")
    if "LOCAL_RANK" in os.environ:
        for name in [name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES)]:
            del os.environ[name]
    elif {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        log.warning(
            "accelerate gave this process no rank, so it trains alone. For several processes, launch with "
            "--multi_gpu or --use_fsdp, on CPUs too."
        )
    return info


@contextmanager
def launched(trains: bool) -> Iterator[None]:
    """Only process 0 runs a block that trains. The others serve its trainers, and exit from here when it ends."""
    global _leader
    if (info := _take_rank_info(trains)) is None:
        yield
        return
    from agentr.training.distributed.process_group import Follower, Leader

    if info.rank:
        logging.getLogger("agentr").setLevel(logging.ERROR)  # process 0 says it all
        follower = Follower(info)
        from agentr.training.distributed.worker import Worker

        follower.serve(Worker(info, follower.store))
    _leader = Leader(info)
    with _leader.leading():
        yield


def current_leader() -> "Leader | None":
    """Process 0's connection to the other ranks, if there are any."""
    if _leader is None and among_several(os.environ):
        raise UsageError(
            "Only the command line trains on several processes: accelerate launch ... -m agentr COMMAND. Start a "
            "Python script without a launcher."
        )
    return _leader
