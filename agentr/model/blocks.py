"""Tree attention in dense blocks, in plain PyTorch.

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

from agentr.model.attention import Indices, Segment, SlotAttention, coarse, shared_length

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
        return max(32, coarse(self.keys, 32))

    @property
    def height(self) -> int:
        return coarse(self.queries, 4)

    def query_places(self) -> Indices:
        """List the places of the queries, padded with the last one."""
        places = np.arange(self.start, self.start + self.height)
        places[self.queries :] = self.start + self.queries - 1
        return places

    def key_places(self) -> Indices:
        """List the places of the keys, padded with the first one: a place that was never written could hold NaN."""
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
    block = Block()
    last = np.empty(0, dtype=np.int64)
    for whole in segments:
        for start in range(len(whole.keys) - whole.queries, len(whole.keys), _MAX_QUERIES):
            keys = whole.keys[: start + _MAX_QUERIES]
            queries, shared = len(keys) - start, shared_length(last, keys)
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

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._blocks = plan_blocks(segments, device)
        self._device = device
        queries = np.concatenate([block.query_places() for block in self._blocks])
        self._queries = torch.from_numpy(queries).to(device)
        self._key_rows: list[Tensor] = []
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """Attend. The queries and the output are (tokens, heads, size)."""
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
            outputs.append(output[: block.queries])
        return torch.cat(outputs).flatten(1, 2)

    def _gathered(self, table: Tensor) -> Iterable[Tensor]:
        heads, places, size = table.shape
        if not self._key_rows:
            offsets = np.arange(heads)[:, None] * places
            rows = ((block.key_places() + offsets).ravel() for block in self._blocks)
            self._key_rows = [torch.from_numpy(each).to(self._device) for each in rows]
        flat = table.reshape(-1, size)
        pieces: Iterable[Tensor]
        if flat.requires_grad:  # all at once: each gather's gradient is as large as the whole table
            pieces = flat.index_select(0, torch.cat(self._key_rows)).split([len(rows) for rows in self._key_rows])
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
        self._blocks = DenseBlocks(segments, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        queries = query.squeeze(0).transpose(0, 1)
        return self._blocks.attend(queries, key.squeeze(0), value.squeeze(0), scale, window)[None]


class BlockAttention(SlotAttention):
    def __init__(self, segments: Sequence[Segment], slots: Tensor) -> None:
        self._blocks = DenseBlocks(segments, slots.device)
        self._slots = slots

    @staticmethod
    def new_table(fresh: Tensor, capacity: int) -> Tensor:
        _, heads, size = fresh.shape
        return fresh.new_empty(heads, capacity, size)

    def attend(self, fresh: Sequence[Tensor], keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        query, key, value = fresh
        keys.index_copy_(1, self._slots, key.transpose(0, 1))
        values.index_copy_(1, self._slots, value.transpose(0, 1))
        return self._blocks.attend(query, keys, values, scale, window)
