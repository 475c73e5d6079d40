"""The memory of this process and of its device."""

import ctypes
import gc
import platform
from pathlib import Path
from typing import Any

import psutil
import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def reuse_freed_memory() -> None:
    """By default glibc returns each layer's activations to the system, and the next layer faults them in again."""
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
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    limits = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    used = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(int(limit) - used for limit in limits if limit.isdecimal())]))


def activation_bytes(model: Any) -> int:
    """A generous estimate of what the backward pass needs kept for one token, without gradient checkpointing."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner = (max(inner) if isinstance(inner, list) else inner) * (getattr(config, "num_experts_per_tok", None) or 1)
    return int(config.num_hidden_layers * (20 * config.hidden_size + 5 * inner) * model.dtype.itemsize)
