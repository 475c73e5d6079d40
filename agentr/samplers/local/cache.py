"""The prefix cache: a tree of tokens, each owning one slot of every layer's keys and values."""

from collections.abc import Sequence

from torch import Tensor

from agentr.model.attention import SlotAttention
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

    def remember(self, style: Style, draw: Draw) -> None:
        self.draws = self.draws or {}
        known = self.draws.setdefault(style, [])
        if draw not in known:
            known.append(draw)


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

    def __init__(self, attention: SlotAttention, cache: PrefixCache) -> None:
        self._attention = attention
        self._cache = cache
        self._tables_used = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        query, key, value = (part[0].transpose(0, 1) for part in (query, key.to(value.dtype), value))
        keys, values = self._next_table(key), self._next_table(value)
        return self._attention.attend((query, key, value), keys, values, scale, window)[None]

    def _next_table(self, fresh: Tensor) -> Tensor:
        tables = self._cache.tables
        if self._tables_used == len(tables):
            tables.append(self._attention.new_table(fresh, self._cache.capacity))
        self._tables_used += 1
        return tables[self._tables_used - 1]
