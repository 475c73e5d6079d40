"""The memory of this process and of its device."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from accelerate.utils.memory import should_reduce_batch_size

from agentr.errors import AgentRError

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
GIB = 2**30
_SPARE_BYTES = GIB  # for the CUDA context of vLLM's own process, and for fragments
_reserved: dict[torch.device, int] = {}


class OutOfMemory(AgentRError):
    """A device or the host refused an allocation."""

    @property
    def reason(self) -> str:
        """The message without its remedy."""
        return str(self).partition("\n")[0]


@contextmanager
def needing_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not should_reduce_batch_size(error):
            raise
        raise OutOfMemory(f"Memory ran out: {str(error).strip().splitlines()[0][:200]}\n{remedy}") from error


@contextmanager
def reserving(device: torch.device, size: int) -> Iterator[None]:
    """Reserve what a trainer's steps will add, so that an engine which starts beside it leaves that free."""
    if device.type == "cuda":
        _reserved[device] = torch.cuda.memory_allocated(device) + size
    try:
        yield
    finally:
        _reserved.pop(device, None)


def trainer_on_gpu() -> bool:
    return bool(_reserved)


def spare_share() -> float:
    """Measure the share of the first GPU's memory that no program holds and no trainer has reserved."""
    if not torch.cuda.is_available():
        return 1.0
    gpu = torch.device("cuda", 0)
    free_memory()
    free, total = torch.cuda.mem_get_info(gpu)
    coming = max(0, _reserved.get(gpu, 0) - torch.cuda.memory_allocated(gpu))
    return (free - coming - _SPARE_BYTES) / total


def reuse_freed_memory() -> None:
    """Stop glibc from returning each layer's activations to the system, for the next layer to fault in again."""
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 2**31 - 1)


def free_memory() -> None:
    gc.collect()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.mps.is_available():
        torch.mps.empty_cache()


def free_bytes(device: torch.device) -> int:
    """Measure what this process could still allocate, within any cap that torch or a container sets."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(int(limit) - used for limit in limits if limit.isdecimal())]))
