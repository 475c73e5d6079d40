"""Run a kernel on PyTorch's tensors, with as many threads as PyTorch uses."""

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ONE_AT_A_TIME = threading.Lock()  # without OpenMP, as on macOS, numba's pool aborts if two threads enter it

# Division by zero gives infinity, as in PyTorch.
helper: Any = numba.njit(error_model="numpy")
inlined: Any = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


def kernel(function: Any) -> Any:
    compiled = numba.njit(parallel=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable, as in some containers, so each process compiles for itself
        compiled.enable_caching()
    return compiled


@helper  # type: ignore[untyped-decorator]
def aligned(length: int) -> Any:
    """Zeros that start on a cache line."""
    memory = np.zeros(length + 16, np.float32)
    start = -np.int64(memory.ctypes.data // 4) % 16
    return memory[start : start + length]


def large_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """In huge pages, which NumPy asks for. They are touched only as used, and may be read a little past the end."""
    length, line = math.prod(shape) * dtype.itemsize, 64
    memory = np.zeros(length + 3 * line, np.uint8)
    start = -memory.ctypes.data % line
    return torch.from_numpy(memory[start : start + length]).view(dtype).view(*shape)


def as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def flat(tensor: Tensor) -> NDArray[Any]:
    """Raises an error unless the tensor is contiguous, since a kernel would write into a copy."""
    return as_array(tensor.view(-1))


@cache
def _pool_size() -> int:
    threads = torch.get_num_threads()
    size: int = numba.get_num_threads()
    torch.set_num_threads(threads)  # the two share OpenMP, whose count numba overwrites as it starts
    return size


def launch(function: Any, *arguments: Any) -> None:
    """The kernel gets the number of threads first."""
    with _ONE_AT_A_TIME:
        threads = min(_pool_size(), torch.get_num_threads())
        numba.set_num_threads(threads)
        function(threads, *arguments)
