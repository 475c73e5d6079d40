"""Attention over a prefix tree, behind transformers' public attention interface.

The tokens of many sequences pass through the model as one flat row, each token once. A layout says which keys each
token sees, and computes the attention.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

TREE_ATTENTION = "agentr_tree"
Indices = NDArray[np.int64]


class UnsupportedAttention(Exception):
    """The model's attention does something that tree attention does not."""


class Segment(NamedTuple):
    """A path from the root, as the places of its keys. Its last `queries` tokens are computed now."""

    keys: Indices
    queries: int


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend, from (1, heads, tokens, size) each, to (1, tokens, heads, size)."""


LayoutMaker = Callable[[Sequence[Segment], torch.device], Layout]


class SlotAttention(Protocol):
    """Attention to keys and values that lie in the slots of a cache. Fresh tensors are (tokens, heads, size)."""

    def __init__(self, segments: Sequence[Segment], slots: Tensor) -> None:
        """Plan a pass. `slots` has the slot of each query's own key and value."""

    @staticmethod
    def new_table(fresh: Tensor, capacity: int) -> Tensor:
        """Make a table of (heads, slots, size), for keys or values like `fresh`."""

    def attend(self, fresh: Sequence[Tensor], keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Store the new keys and values, and attend. `fresh` has query, key and value."""


def tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise UnsupportedAttention(f"its attention uses {feature}")
    if attention_mask is not None or "tree_layout" not in options:
        raise UnsupportedAttention("it builds its own attention mask")
    layout: Layout = options["tree_layout"]
    size = options["tree_size"]
    padding = query.shape[2] - size
    if padding:
        query, key, value = (part[:, :, :size] for part in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    output = layout.attend(query, key, value, scale, options.get("sliding_window"))
    if padding:
        output = pad(output, (0, 0, 0, 0, 0, padding))
    return output, None


AttentionInterface.register(TREE_ATTENTION, tree_attention)


def coarse(size: int, least_step: int, bits: int = 3) -> int:
    """Round up to one of a few sizes: in 16 bits, a CPU compiles and keeps a kernel for each shape that it meets."""
    if size <= 4:
        return size
    return size + -size % max(least_step, 1 << max(0, size.bit_length() - bits))


def _padded(row: Tensor) -> Tensor:
    return pad(row, (0, coarse(len(row), 4, bits=5) - len(row)))


def tree_logits(model: Any, tokens: Tensor, depths: Tensor, layout: Layout, wanted: Tensor) -> Tensor:
    """Compute the logits at the `wanted` places, perhaps with spare rows after them. A depth is a position."""
    size = len(tokens)
    if not tokens.is_cpu or model.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        tokens, depths, wanted = map(_padded, (tokens, depths, wanted))
    output = model(
        input_ids=tokens[None],
        position_ids=depths[None],
        use_cache=False,
        logits_to_keep=wanted,
        tree_layout=layout,
        tree_size=size,
        tree_wanted=wanted,
    )
    logits: Tensor = output.logits.squeeze(0)
    if len(logits) != len(wanted):
        raise UnsupportedAttention("it cannot keep chosen logits")
    return logits


def shared_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    if len(differing):
        return int(differing[0])
    return length
