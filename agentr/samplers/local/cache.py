"""The prefix cache: a tree of tokens, each owning one slot of every layer's keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentr.model.attention import Segment
from agentr.model.blocks import Block, DenseBlocks, plan_blocks
from agentr.model.sparse import is_cheaper_sparse, sparse_buckets
from agentr.samplers.local.drawing import Draw, Style


class Token:
    __slots__ = ("children", "computed", "depth", "draws", "id", "parent", "pins", "slot", "used")

    def __init__(self, id: int, parent: "Token | None", slot: int) -> None:
        self.id = id
        self.parent = parent
        self.slot = slot
        self.depth: int = parent.depth + 1 if parent else -1
        self.children: dict[int, Token] = {}
        self.computed = False
        self.pins = 0
        self.used = 0
        self.draws: dict[Style, list[Draw]] | None = None  # what has been sampled after this token


class PrefixCache:
    """Holds at most `capacity` tokens. Those that no running request has pinned leave least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.pinned = 0
        self.root = Token(-1, None, -1)
        self.tables: list[Tensor] = []  # each layer's keys, then its values; memory is touched only as slots are used
        self._tokens: dict[int, Token] = {}
        self._free: list[int] = []
        self._clock = 0

    def pin(self, parent: Token, id: int) -> Token:
        token = parent.children.get(id)
        if token is None:
            if len(self._tokens) == self.capacity:
                self._evict()
            slot = self._free.pop() if self._free else len(self._tokens)
            token = parent.children[id] = self._tokens[slot] = Token(id, parent, slot)
        self.pinned += not token.pins
        token.pins += 1
        return token

    def unpin(self, path: Sequence[Token]) -> None:
        self._clock += 1
        for token in path:
            token.pins -= 1
            token.used = self._clock
            self.pinned -= not token.pins

    def _evict(self) -> None:
        # A parent is never older than its child, so this order takes leaves first.
        idle = sorted((token for token in self._tokens.values() if not token.pins), key=lambda t: (t.used, -t.depth))
        for token in idle[: max(1, self.capacity // 8)]:
            assert token.parent is not None
            del token.parent.children[token.id], self._tokens[token.slot]
            self._free.append(token.slot)


class CachedLayout:
    """One forward pass: each layer writes its new keys and values to their slots, then reads from the cache."""

    def __init__(self, segments: Sequence[Segment], slots: Tensor, cache: PrefixCache) -> None:
        self._slots = slots
        self._cache = cache
        self._written = 0
        sparse: list[Block] = []
        dense: list[Block] = []
        for block in plan_blocks(segments, slots.device):
            (sparse if slots.is_cpu and is_cheaper_sparse(block) else dense).append(block)
        self._buckets = sparse_buckets(sparse)
        self._dense = DenseBlocks(dense, slots.device) if dense else None
        places = [torch.arange(block.start, block.start + block.queries) for block in dense]
        order = torch.cat([*places, *(bucket.places for bucket in self._buckets)]).argsort()
        self._order = None if order.equal(torch.arange(len(order))) else order.to(slots.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys = self._stored(key[0].float() if key.is_cpu else key[0].to(value.dtype))  # sparse scores need float32
        inputs = (query[0].transpose(0, 1), keys, self._stored(value[0]), scale or query.shape[-1] ** -0.5, window)
        outputs = self._dense.attend(*inputs) if self._dense else []
        output = torch.cat([*outputs, *(bucket.attend(*inputs) for bucket in self._buckets)]).flatten(1, 2)
        return (output if self._order is None else output.index_select(0, self._order))[None]

    def _stored(self, fresh: Tensor) -> Tensor:
        tables = self._cache.tables
        if self._written == len(tables):
            tables.append(fresh.new_empty(len(fresh), self._cache.capacity, fresh.shape[-1]))
        self._written += 1
        return tables[self._written - 1].index_copy_(1, self._slots, fresh)


class Uncached:
    """The engine's attention with a cache of its own for each layer, so that a model can be probed with it."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._slots = torch.arange(sum(segment.queries for segment in segments), device=device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        layout = CachedLayout(self._segments, self._slots, PrefixCache(len(self._slots)))
        return layout.attend(query, key, value, scale, window)
