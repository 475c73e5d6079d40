"""Everything that the page can find and open: a small index, and compressed chunks that it unpacks when it needs them.

Within a chunk each text is kept once, since episodes and rows repeat their prompts and each other.
"""

import base64
import gzip
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import orjson

from agentr.report.dialogue import Speech, clipped

_CHUNK_BYTES = 1_000_000  # unpacked; opening one item costs its chunk
_LEVEL = 4  # higher levels cost more time than they save room
Type = Literal["episode", "row", "tree", "fault"]


@dataclass
class Item:
    """`body` is what the page shows once the item is opened. Search reads each `Speech` in it."""

    id: str
    type: Type
    task: str
    preview: str
    facets: dict[str, str | None]  # what it can be filtered by
    body: dict[str, Any]
    alias: str | None = None  # another id, by which a finding links to it
    finding: dict[str, Any] | None = None  # it quotes another episode, so search passes over it
    rank: int | None = None  # a finding's place in its diagnosis


@dataclass
class _Chunk:
    texts: dict[str, int] = field(default_factory=dict)
    bodies: dict[str, orjson.Fragment] = field(default_factory=dict)
    findings: dict[str, orjson.Fragment] = field(default_factory=dict)
    used: dict[str, list[int]] = field(default_factory=dict)  # each item's texts
    size: int = 0

    def add(self, item: Item) -> None:
        used: set[int] = set()

        def number(text: str) -> int:
            if text not in self.texts:
                self.texts[text] = len(self.texts)
                self.size += len(text)
            used.add(self.texts[text])
            return self.texts[text]

        def speech(said: Speech) -> list[Any]:
            texts = number(said.text), number(said.reasoning), list(map(number, said.calls))
            return [said.role, clipped(said.speaker), *texts, said.loss, said.note, said.part, said.prompt]

        body = orjson.dumps(item.body | {"task": number(item.task)}, default=speech)
        self.used[item.id] = sorted(used)
        self.bodies[item.id] = orjson.Fragment(body)
        if item.finding:
            self.findings[item.id] = orjson.Fragment(orjson.dumps(item.finding, default=speech))
        self.size += len(body)

    def packed(self) -> str:
        return _packed({"texts": list(self.texts), "bodies": self.bodies, "findings": self.findings, "used": self.used})


def _packed(value: object) -> str:
    return base64.b64encode(gzip.compress(orjson.dumps(value), _LEVEL, mtime=0)).decode()


class Catalog:
    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, str]] = Counter()  # by type, facet and value
        self._entries: list[dict[str, Any]] = []
        self._chunks: list[str] = []
        self._open: _Chunk | None = None
        self._open_number = 0

    def add(self, item: Item) -> None:
        if self._open is None:
            self._open, self._open_number = _Chunk(), len(self._chunks)
            self._chunks.append("")
        self._open.add(item)
        self._enter(item, self._open_number)
        if self._open.size >= _CHUNK_BYTES:
            self._close()

    def add_alone(self, item: Item, room: int) -> tuple[int, bool]:
        """Give an item a chunk of its own, if that fits in `room` bytes. Return its size, and whether it did."""
        chunk = _Chunk()
        chunk.add(item)
        packed = chunk.packed()
        if len(packed) <= room:
            self._enter(item, len(self._chunks))
            self._chunks.append(packed)
        return len(packed), len(packed) <= room

    def _enter(self, item: Item, chunk: int) -> None:
        facets = {"type": item.type} | {name: clipped(value) for name, value in item.facets.items() if value}
        self.counts.update((item.type, name, value) for name, value in facets.items())
        entry = {"id": item.id, "task": clipped(item.task), "preview": clipped(item.preview), "chunk": chunk}
        self._entries.append(entry | {"facets": facets, "alias": item.alias, "rank": item.rank})

    def _close(self) -> None:
        if self._open:
            self._chunks[self._open_number], self._open = self._open.packed(), None

    def total(self, type: Type) -> int:
        return self.counts[type, "type", type]

    def values(self, type: Type, facet: str) -> dict[str, int]:
        return {value: count for (*key, value), count in self.counts.items() if key == [type, facet]}

    def packed(self) -> dict[str, str]:
        """Return the index and the chunks, each under the id of its element in the page."""
        self._close()
        entries = sorted(self._entries, key=lambda entry: get_args(Type).index(entry["facets"]["type"]))
        return {"index": _packed(entries)} | {f"chunk-{n}": chunk for n, chunk in enumerate(self._chunks)}
