"""Run a kernel on PyTorch's tensors, with as many threads as PyTorch uses."""

import hashlib
import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core import codegen
from numpy.typing import NDArray
from torch import Tensor

TARGET_FEATURES: str = numba.config.CPU_FEATURES
if TARGET_FEATURES is None:
    TARGET_FEATURES = codegen.get_host_cpu_features()

_ONE_AT_A_TIME = threading.Lock()  # without OpenMP, as on macOS, numba's pool aborts if two threads enter it

# Division by zero gives infinity, as in PyTorch.
helper: Any = numba.njit(error_model="numpy")
inlined: Any = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


@cache
def _build_id() -> str:
    """Hash the processor's features and every kernel file, since each kernel inlines code from the others."""
    digest = hashlib.blake2b(TARGET_FEATURES.encode(), digest_size=8)
    for path in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def kernel(function: Any) -> Any:
    """Compile a parallel function at its first call, and keep the machine code on disk."""
    function.__qualname__ += f"_{_build_id()}"  # it names the cache's files. numba checks only the function's own file
    compiled = numba.njit(parallel=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # no folder is writable, as in some containers, so each process compiles for itself
        compiled.enable_caching()
    return compiled


@helper  # type: ignore[untyped-decorator]
def aligned(length: int) -> Any:
    """Make zeros that start on a cache line."""
    memory = np.zeros(length + 16, np.float32)
    start = -np.int64(memory.ctypes.data // 4) % 16
    return memory[start : start + length]


def large_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make zeros in NumPy's huge pages. They are touched only as used, and may be read a little past the end."""
    length, line = math.prod(shape) * dtype.itemsize, 64
    memory = np.zeros(length + 3 * line, np.uint8)
    start = -memory.ctypes.data % line
    return torch.from_numpy(memory[start : start + length]).view(dtype).view(*shape)


def as_array(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy()
    return tensor.numpy()


def flat(tensor: Tensor) -> NDArray[Any]:
    """View a tensor as a flat array. It must be contiguous, since a kernel would write into a copy."""
    return as_array(tensor.view(-1))


@cache
def _pool_size() -> int:
    threads = torch.get_num_threads()
    size: int = numba.get_num_threads()
    torch.set_num_threads(threads)  # the two share OpenMP, whose count numba overwrites as it starts
    return size


def launch(function: Any, *arguments: Any) -> None:
    """Call a kernel, with the number of threads as its first argument."""
    with _ONE_AT_A_TIME:
        threads = min(_pool_size(), torch.get_num_threads())
        numba.set_num_threads(threads)
        function(threads, *arguments)
