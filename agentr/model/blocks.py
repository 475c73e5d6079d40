"""Tree attention in dense blocks, for accelerators.

Neighbouring sequences form a block, which attends only to the keys on its own paths. So the cost follows the size of
the tree, and not its square.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from agentr.model.attention import Indices, Segment, coarse, shared_length

# Costs in query-key products: of starting one more block, and of fetching one key for it.
_BLOCK_COST = {"cpu": 1_500}
_ACCELERATOR_BLOCK_COST = 500_000
_KEY_COST = 4
_MAX_QUERIES = 128


@dataclass
class Block:
    segments: list[tuple[Segment, int]] = field(default_factory=list)  # each with the keys shared with the last
    start: int = 0  # the place of its first query in the flat row
    queries: int = 0
    keys: int = 0

    @property
    def width(self) -> int:
        return coarse(self.keys, 32)

    @property
    def height(self) -> int:
        return coarse(self.queries, 4) if self.queries > 4 else self.queries

    def query_places(self) -> Indices:
        """Padded with the last query."""
        places = np.arange(self.start, self.start + self.height)
        places[self.queries :] = self.start + self.queries - 1
        return places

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


def plan_blocks(segments: Sequence[Segment], device: torch.device) -> list[Block]:
    """Add each segment to the last block where that is cheaper than a block of its own."""
    block_cost = _BLOCK_COST.get(device.type, _ACCELERATOR_BLOCK_COST)
    blocks: list[Block] = []
    last = np.empty(0, dtype=np.int64)
    for whole in segments:
        for start in range(len(whole.keys) - whole.queries, len(whole.keys), _MAX_QUERIES):
            keys = whole.keys[: start + _MAX_QUERIES]
            queries, shared = len(keys) - start, shared_length(last, keys)
            block = blocks[-1] if blocks else Block()
            apart = block_cost + block.keys * (_KEY_COST + block.queries) + len(keys) * (_KEY_COST + queries)
            together = (block.keys + len(keys) - shared) * (_KEY_COST + block.queries + queries)
            if not blocks or together > apart:
                block, shared = Block(start=block.start + block.queries), 0
                blocks.append(block)
            block.segments.append((Segment(keys, queries), shared))
            block.queries += queries
            block.keys += len(keys) - shared
            last = keys
    return blocks


class DenseBlocks:
    """Attention of some blocks' queries. Keys and values come as tables of shape (key heads, places, size)."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._blocks = blocks
        self._device = device
        self._queries = torch.from_numpy(np.concatenate([block.query_places() for block in blocks])).to(device)
        self._key_rows: list[Tensor] = []
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> list[Tensor]:
        """From all queries, as (tokens, heads, size), to each block's (queries, key heads, group, size)."""
        key_heads, group = len(keys), query.shape[1] // len(keys)
        # Heads that share keys become extra query rows, so that no key is copied for them.
        spread = query.index_select(0, self._queries).to(values.dtype).unflatten(1, (key_heads, group)).transpose(0, 1)
        parts = spread.flatten(1, 2).split([block.height * group for block in self._blocks], dim=1)
        masks = self._masks_for(window, group, values)
        inputs = zip(self._blocks, parts, self._gathered(keys), self._gathered(values), masks, strict=True)
        outputs = []
        for block, part, key, value, mask in inputs:
            output = scaled_dot_product_attention(part[None], key.to(value.dtype)[None], value[None], mask, scale=scale)
            output = output[0].unflatten(1, (-1, group)).transpose(0, 1)
            outputs.append(output[: block.queries] if block.queries < block.height else output)
        return outputs

    def _gathered(self, table: Tensor) -> Iterable[Tensor]:
        heads, places, size = table.shape
        if not self._key_rows:
            offsets = np.arange(heads)[:, None] * places
            rows = ((block.key_places() + offsets).ravel() for block in self._blocks)
            self._key_rows = [torch.from_numpy(each).to(self._device) for each in rows]
        flat = table.reshape(-1, size)
        if flat.requires_grad:  # all at once: each gather's gradient is as large as the whole table
            pieces: Iterable[Tensor] = flat.index_select(0, torch.cat(self._key_rows)).split(
                [*map(len, self._key_rows)]
            )
        else:  # one at a time, so that it is used while the processor's cache still holds it
            pieces = (flat.index_select(0, rows) for rows in self._key_rows)
        return (piece.view(heads, -1, size) for piece in pieces)

    def _masks_for(self, window: int | None, group: int, like: Tensor) -> list[Tensor]:
        kind = (window, group, like.dtype)
        if kind not in self._masks:
            self._masks[kind] = []
            for block in self._blocks:
                hidden = ~torch.from_numpy(block.visible(window)).to(like.device)
                mask = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
                self._masks[kind].append(mask.repeat_interleave(group, dim=0))
        return self._masks[kind]


class BlockLayout:
    """The flat row holds each segment's queries in turn, and all the keys. Sorted segments share the most."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._blocks = DenseBlocks(plan_blocks(segments, device), device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        queries, scale = query.squeeze(0).transpose(0, 1), scale or query.shape[-1] ** -0.5
        outputs = self._blocks.attend(queries, key.squeeze(0), value.squeeze(0), scale, window)
        return torch.cat(outputs).flatten(1, 2)[None]
