"""The memory of this process and of its device."""

import ctypes
import gc
import platform

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h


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
