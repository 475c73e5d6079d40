"""A process's rank, as the launcher's environment variables give it."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from agentr.errors import UsageError

NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT")
_UNSUPPORTED = {
    "ACCELERATE_USE_DEEPSPEED": "DeepSpeed",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "a parallelism_config",
    "FSDP_OFFLOAD_PARAMS": "fsdp_offload_params",
}


class RankInfo(NamedTuple):
    """A process's place among those that the launcher started."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    sharded: bool  # FSDP, not DDP
    attempt: str  # a launcher that restarts its processes keeps its store
    launcher: int | None  # its process id


def _on(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name, "").lower() in ("1", "true", "yes")


def among_several(variables: Mapping[str, str]) -> bool:
    """Say whether a launcher started several processes. Job schedulers set RANK too, but not LOCAL_RANK."""
    return "LOCAL_RANK" in variables and variables.get("WORLD_SIZE", "1") != "1"


def read_rank_info(variables: Mapping[str, str]) -> RankInfo | None:
    """Read the launcher's variables. Return None if this process is alone."""
    if not among_several(variables):
        return None
    for name, feature in _UNSUPPORTED.items():
        if _on(variables, name):
            raise UsageError(f"Agent-R does not train with {feature}. Launch it with --multi_gpu or plain --use_fsdp.")
    for name in (*NUMBERS, "MASTER_ADDR"):
        if not variables.get(name) or (name in NUMBERS and not variables[name].isdecimal()):
            raise UsageError(
                f"LOCAL_RANK says that a launcher started this process, but {name} is missing or not valid. Use "
                "accelerate launch or torchrun, or unset LOCAL_RANK."
            )
    rank, size, local_rank, local_size, _ = (int(variables[name]) for name in NUMBERS)
    if rank >= size:
        raise UsageError(f"RANK is {rank}, but must be below WORLD_SIZE, {size}. Use accelerate launch or torchrun.")
    return RankInfo(
        rank,
        size,
        local_rank,
        local_size,
        sharded=_on(variables, "ACCELERATE_USE_FSDP"),
        attempt=variables.get("TORCHELASTIC_RESTART_COUNT", "0"),
        launcher=os.getppid() if "TORCHELASTIC_RUN_ID" in variables else None,
    )
