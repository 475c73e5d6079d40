"""Attention over a prefix tree, behind transformers' public attention interface.

The tokens of many sequences pass through the model as one flat row, each token once. Neighbouring sequences form
blocks, and a block attends only to the keys on its own paths, so the cost follows the tree and not its square.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

TREE_ATTENTION = "agentr_tree"
Indices = NDArray[np.int64]

# Costs in query-key products: of starting one more block, and of fetching one key for it.
_BLOCK_COST = {"cpu": 1_500}
_ACCELERATOR_BLOCK_COST = 500_000
_KEY_COST = 4
_MAX_QUERIES = 128
_ROWS_FOR_PRODUCTS = 24


class UnsupportedAttention(Exception):
    """The model's attention does something that tree attention does not."""


class Layout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        """From (1, heads, tokens, size) each, to (1, tokens, heads, size)."""


def _tree_attention(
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
    query, key, value = (part[:, :, :size] for part in (query, key, value))
    output = layout.attend(query, key, value, options.get("scaling"), options.get("sliding_window"))
    return pad(output, (0, 0, 0, 0, 0, padding)), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)


def _coarse(size: int, least_step: int, bits: int = 3) -> int:
    """Round up to one of a few sizes: a CPU compiles, and keeps, a kernel for each shape that it meets."""
    return size + -size % max(least_step, 1 << max(0, size.bit_length() - bits))


def _padded(row: Tensor) -> Tensor:
    return pad(row, (0, _coarse(len(row), 4, bits=5) - len(row))) if len(row) > 4 else row


def tree_logits(model: Any, tokens: Tensor, depths: Tensor, layout: Layout, wanted: Tensor) -> Tensor:
    """Logits at the `wanted` places only, perhaps with spare rows after them. A token's position is its depth."""
    kept = _padded(wanted)
    output = model(
        input_ids=_padded(tokens)[None],
        position_ids=_padded(depths)[None],
        use_cache=False,
        logits_to_keep=kept,
        tree_layout=layout,
        tree_size=len(tokens),
    )
    logits: Tensor = output.logits.squeeze(0)
    if len(logits) != len(kept):
        raise UnsupportedAttention("it cannot keep chosen logits")
    return logits


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and query.shape[1] >= _ROWS_FOR_PRODUCTS:
        # Twice as fast there as the fused kernel, which gains nothing from bfloat16 instructions.
        return torch.baddbmm(mask, query, key.mT, alpha=scale).softmax(dim=-1) @ value
    return scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=scale)[0]


class Segment(NamedTuple):
    """A path from the root, as the places of its keys. Its last `queries` tokens are computed now."""

    keys: Indices
    queries: int


def shared_length(first: NDArray[Any], second: NDArray[Any]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


@dataclass
class _Block:
    segments: list[tuple[Segment, int]] = field(default_factory=list)  # each with the keys shared with the last
    queries: int = 0
    keys: int = 0

    @property
    def width(self) -> int:
        return _coarse(self.keys, 32)

    @property
    def height(self) -> int:
        return _coarse(self.queries, 4) if self.queries > 4 else self.queries

    def key_places(self) -> Indices:
        """Padded with the first key, hidden there: a place that was never written could hold NaN."""
        places = np.concatenate([segment.keys[shared:] for segment, shared in self.segments])
        return np.concatenate([places, np.full(self.width - self.keys, places[0])])

    def visible(self, window: int | None) -> NDArray[np.bool_]:
        mask = np.zeros((self.height, self.width), dtype=bool)
        mask[self.queries :, 0] = True  # spare rows must see something
        columns = np.empty(0, dtype=np.int64)
        row = used = 0
        for (keys, queries), shared in self.segments:
            length = len(keys)
            columns = np.concatenate([columns[:shared], np.arange(used, used + length - shared)])
            distance = np.arange(length - queries, length)[:, None] - np.arange(length)
            mask[row : row + queries, columns] = (distance >= 0) & (distance < (window or length))
            row, used = row + queries, used + length - shared
        return mask


def _plan(segments: Sequence[Segment], block_cost: int) -> list[_Block]:
    """Add each segment to the last block where that is cheaper than a block of its own."""
    blocks: list[_Block] = []
    last = np.empty(0, dtype=np.int64)
    for whole in segments:
        for start in range(len(whole.keys) - whole.queries, len(whole.keys), _MAX_QUERIES):
            keys = whole.keys[: start + _MAX_QUERIES]
            queries, shared = len(keys) - start, shared_length(last, keys)
            block = blocks[-1] if blocks else _Block()
            apart = block_cost + block.keys * (_KEY_COST + block.queries) + len(keys) * (_KEY_COST + queries)
            together = (block.keys + len(keys) - shared) * (_KEY_COST + block.queries + queries)
            if not blocks or together > apart:
                block, shared = _Block(), 0
                blocks.append(block)
            block.segments.append((Segment(keys, queries), shared))
            block.queries += queries
            block.keys += len(keys) - shared
            last = keys
    return blocks


class BlockLayout:
    """The flat row holds each segment's queries in turn. Sorted segments share the most."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._blocks = _plan(segments, _BLOCK_COST.get(device.type, _ACCELERATOR_BLOCK_COST))
        self._places = [torch.from_numpy(block.key_places()).to(device) for block in self._blocks]
        # Where each token lies among the blocks' padded rows, and which token fills each such row.
        starts = np.cumsum([0, *(block.height for block in self._blocks)])
        rows = np.concatenate([np.arange(block.queries) + starts[i] for i, block in enumerate(self._blocks)])
        fillers = np.zeros(starts[-1], dtype=np.int64)
        fillers[rows] = np.arange(len(rows))
        self._rows, self._fillers = torch.from_numpy(rows).to(device), torch.from_numpy(fillers).to(device)
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def stored(self, fresh: Tensor) -> Tensor:
        """The table that segments point into, given this row's keys and values. Without a cache, the row itself."""
        return fresh

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        _, heads, tokens, size = query.shape
        key_heads, group = key.shape[1], heads // key.shape[1]
        query = query.to(value.dtype)
        table = self.stored(torch.cat([key[0].transpose(0, 1).to(value.dtype), value[0].transpose(0, 1)], dim=-1))
        # Heads that share keys become extra query rows, so that no key is copied for them.
        spread = query[0].transpose(0, 1).index_select(0, self._fillers)
        parts = spread.view(-1, key_heads, group, size).split([block.height for block in self._blocks])
        outputs = []
        for part, places, mask in zip(parts, self._places, self._masks_for(window, group, query), strict=True):
            both = table.index_select(0, places).transpose(0, 1)
            keys, values = both.split([size, both.shape[-1] - size], dim=-1)
            output = _attend(part.transpose(0, 1).reshape(key_heads, -1, size), keys, values, mask, scale or size**-0.5)
            outputs.append(output.unflatten(1, (-1, group)).transpose(0, 1))
        return torch.cat(outputs).index_select(0, self._rows).view(1, tokens, heads, -1)

    def _masks_for(self, window: int | None, group: int, like: Tensor) -> list[Tensor]:
        kind = (window, group, like.dtype)
        if kind not in self._masks:
            self._masks[kind] = []
            for block in self._blocks:
                hidden = ~torch.from_numpy(block.visible(window)).to(like.device)
                mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
                self._masks[kind].append(mask.repeat_interleave(group, dim=0))
        return self._masks[kind]
