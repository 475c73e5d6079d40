"""The prefix cache: a tree of tokens, each owning one slot of every layer's keys and values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from agentr.model.attention import Layout, Segment
from agentr.model.blocks import DenseBlocks, plan_blocks
from agentr.model.kernels.attention import SpanAttention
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


class _CachedLayout:
    """One forward pass: each layer writes its new keys and values to their slots, then reads from the cache."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._written = 0

    def _next_table(self, fresh: Tensor, make: Callable[[Tensor, int], Tensor]) -> Tensor:
        if self._written == len(self._cache.tables):
            self._cache.tables.append(make(fresh, self._cache.capacity))
        self._written += 1
        return self._cache.tables[self._written - 1]


class _CpuLayout(_CachedLayout):
    def __init__(self, segments: Sequence[Segment], slots: Tensor, cache: PrefixCache) -> None:
        super().__init__(cache)
        self._spans = SpanAttention(segments, slots)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = (self._next_table(part[0], self._spans.new_table) for part in (key, value))
        fresh = [part[0].transpose(0, 1) for part in (query, key, value)]
        return self._spans.attend(fresh, keys, values, scale or query.shape[-1] ** -0.5, window)[None]


class _GpuLayout(_CachedLayout):
    def __init__(self, segments: Sequence[Segment], slots: Tensor, cache: PrefixCache) -> None:
        super().__init__(cache)
        self._slots = slots
        self._blocks = DenseBlocks(plan_blocks(segments, slots.device), slots.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = (self._stored(part[0].to(value.dtype)) for part in (key, value))
        outputs = self._blocks.attend(query[0].transpose(0, 1), keys, values, scale or query.shape[-1] ** -0.5, window)
        return torch.cat(outputs).flatten(1, 2)[None]

    def _stored(self, fresh: Tensor) -> Tensor:
        table = self._next_table(fresh, lambda like, capacity: like.new_empty(len(like), capacity, like.shape[-1]))
        return table.index_copy_(1, self._slots, fresh)


def cached_layout(segments: Sequence[Segment], slots: Tensor, cache: PrefixCache) -> Layout:
    return (_CpuLayout if slots.is_cpu else _GpuLayout)(segments, slots, cache)


class Uncached:
    """The engine's attention with a cache of its own for each layer, so that a model can be probed with it."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments = segments
        self._slots = torch.arange(sum(segment.queries for segment in segments), device=device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        layout = cached_layout(self._segments, self._slots, PrefixCache(len(self._slots)))
        return layout.attend(query, key, value, scale, window)
