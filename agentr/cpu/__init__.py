"""The one entry to the CPU's own kernels, lean layers and packed weights.

The rest of this package needs numba, and is imported only for a model on a CPU with `engine.kernels = "auto"`.
"""

import logging
from functools import cache
from typing import Any

import torch

from agentr.config import Engine
from agentr.errors import UsageError
from agentr.model.attention import LayoutMaker, SlotAttention

log = logging.getLogger(__name__)


def prepare_sampling(model: Any, engine: Engine) -> type[SlotAttention] | None:
    """Put the kernels into a frozen model. Returns their attention, or None if the model keeps its own."""
    if _uses_kernels(model, engine.kernels):
        from agentr.cpu.install import install_for_sampling

        return install_for_sampling(model, int8=engine.int8)
    if engine.int8:
        raise UsageError("engine.int8 needs numba, and engine.kernels = auto.")
    return None


def prepare_training(model: Any, kernels: str, dtype: torch.dtype) -> LayoutMaker | None:
    """Put the kernels into a model that trains in `dtype`. Returns their layout, or None if the model is unchanged."""
    if _uses_kernels(model, kernels):
        from agentr.cpu.install import install_for_training

        return install_for_training(model, dtype)
    return None


def _uses_kernels(model: Any, kernels: str) -> bool:
    return kernels == "auto" and model.device.type == "cpu" and _has_numba()


@cache
def _has_numba() -> bool:
    try:
        import numba  # noqa: F401
    except ImportError as error:
        log.warning("The CPU runs plain PyTorch, which is slower, because numba cannot be imported: %s", error)
        return False
    return True
