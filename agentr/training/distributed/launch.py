"""Running under `accelerate launch` or `torchrun`: process 0 runs the command, and the others help it to train."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from agentr.errors import UsageError

if TYPE_CHECKING:
    from agentr.training.distributed.process_group import Leader

log = logging.getLogger(__name__)

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_NAMES = {*_NUMBERS, "MASTER_ADDR", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"}
_PREFIXES = ("ACCELERATE_", "FSDP_", "TORCHELASTIC_")
_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
}
_leader: "Leader | None" = None


class Seat(NamedTuple):
    """A process's place among those that the launcher started."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    port: int
    host: str
    sharded: bool  # FSDP, not DDP
    launcher_has_store: bool
    attempt: str  # a launcher that restarts its processes keeps its store
    launcher: int | None  # its process id


def _on(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name, "").lower() in ("1", "true", "yes")


def _among_several(variables: Mapping[str, str]) -> bool:
    """Job schedulers set RANK too, so it is LOCAL_RANK that shows a launcher."""
    return "LOCAL_RANK" in variables and variables.get("WORLD_SIZE", "1") != "1"


def read_seat(variables: Mapping[str, str]) -> Seat | None:
    """None if this process is alone."""
    if not _among_several(variables):
        return None
    for name, feature in _UNSUPPORTED.items():
        if _on(variables, name):
            raise UsageError(f"Agent-R does not train with {feature}. Launch it with --multi_gpu or plain --use_fsdp.")
    for name in (*_NUMBERS, "MASTER_ADDR"):
        if not variables.get(name) or (name in _NUMBERS and not variables[name].isdecimal()):
            raise UsageError(
                f"LOCAL_RANK says that a launcher started this process, but {name} is missing or not valid. Use "
                "accelerate launch or torchrun, or unset LOCAL_RANK."
            )
    rank, size, local_rank, local_size, port = (int(variables[name]) for name in _NUMBERS)
    if rank >= size:
        raise UsageError(f"RANK is {rank}, but must be below WORLD_SIZE, {size}. Use accelerate launch or torchrun.")
    return Seat(
        rank,
        size,
        local_rank,
        local_size,
        port,
        variables["MASTER_ADDR"],
        sharded=_on(variables, "ACCELERATE_USE_FSDP"),
        launcher_has_store=_on(variables, "TORCHELASTIC_USE_AGENT_STORE"),
        attempt=variables.get("TORCHELASTIC_RESTART_COUNT", "0"),
        launcher=os.getppid() if "TORCHELASTIC_RUN_ID" in variables else None,
    )


def _take_seat(trains: bool) -> Seat | None:
    """The launcher's variables are removed: vLLM, Ray or transformers would take them for a group of their own."""
    seat = read_seat(os.environ) if trains else None
    if not trains and _among_several(os.environ):
        log.warning("This command trains nothing, so each process that the launcher started runs it by itself.")
    if "LOCAL_RANK" in os.environ:
        for name in [name for name in os.environ if name in _NAMES or name.startswith(_PREFIXES)]:
            del os.environ[name]
    elif {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        log.warning(
            "accelerate gave this process no rank, so it trains alone. For several processes, launch with "
            "--multi_gpu or --use_fsdp, on CPUs too."
        )
    return seat


@contextmanager
def launched(trains: bool) -> Iterator[None]:
    """Only process 0 runs a block that trains. The others serve its trainers, and exit from here when it ends."""
    global _leader
    if (seat := _take_seat(trains)) is None:
        yield
        return
    from agentr.training.distributed.process_group import Follower, Leader

    if seat.rank:
        logging.getLogger("agentr").setLevel(logging.ERROR)  # process 0 says it all
        follower = Follower(seat)
        from agentr.training.distributed.rank import Part

        follower.serve(Part(seat, follower.store))
    _leader = Leader(seat)
    with _leader.leading():
        yield


def leader() -> "Leader | None":
    """This process's hold on the others, if there are any."""
    if _leader is None and _among_several(os.environ):
        raise UsageError(
            "Only the command line trains on several processes: accelerate launch ... -m agentr COMMAND. Start a "
            "Python script without a launcher."
        )
    return _leader
