"""Put the kernels into a model, and take them out again unless it computes what transformers does."""

import logging
from functools import partial
from typing import Any

import torch

from agentr.cpu.kernels.attention import SpanAttention
from agentr.cpu.kernels.attention_gradients import SpanLayout
from agentr.cpu.lean import can_train_lean, fits_kernels, lean_pass
from agentr.cpu.packed import pack_weights
from agentr.model.probe import enable_tree_attention

log = logging.getLogger(__name__)


def install_for_sampling(model: Any, *, int8: bool) -> type[SpanAttention] | None:
    pack_weights(model, int8=int8)
    if _install(model, list(filter(fits_kernels, model.modules()))):
        return SpanAttention
    return None


def install_for_training(model: Any, dtype: torch.dtype) -> type[SpanLayout] | None:
    if _install(model, list(filter(can_train_lean, model.modules())), gradients_in=dtype):
        return SpanLayout
    return None


def _install(model: Any, layers: list[Any], gradients_in: torch.dtype | None = None) -> bool:
    """Give `layers` the lean pass and the model tree attention, if they pass the probe. No weight or hook moves."""
    for layer in layers:
        layer.forward = partial(lean_pass, layer)
    reason = enable_tree_attention(model, SpanLayout, gradients_in=gradients_in)
    if reason is None:
        return True
    for layer in layers:
        del layer.forward
    own_attention = model.config._attn_implementation
    if enable_tree_attention(model) is None:  # otherwise no tree fits this model, which the caller reports
        model.set_attn_implementation(own_attention)
        log.warning("The model runs in plain layers, which are slower, because with the CPU's kernels %s.", reason)
    return False
