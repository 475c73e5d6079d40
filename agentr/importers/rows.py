"""Stream the rows of a data file, each with the place that an error should name."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from agentr.errors import UsageError
from agentr.files import open_text
from agentr.importers.tables import ARROW, FEATHER, PARQUET, SAVED, arrow_rows, csv_rows

MAX_ROW_CHARACTERS = 64_000_000
_CHUNK = 1 << 20
_MARGIN = 64  # a value or an error this near the buffer's end may only have been cut by it
_ARROW_MARKS = {b"PAR1": PARQUET, b"\xff\xff\xff\xff": ARROW, b"ARRO": FEATHER}
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")  # files joined with cat or copy keep their marks
_GZIP, _ZSTD, ZIP = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"PK\x03\x04"
Spread = Mapping[str, str]  # the key of a long list in a file's one object, to a key that comes before it


class SourceRow(NamedTuple):
    place: str
    value: Any


def read_rows(path: Path, name: str | None = None, spread: Spread | None = None) -> Iterator[SourceRow]:
    """Stream a file's rows. The content decides the format; only CSV is known by its suffix.

    `name` stands for the path in places. `spread` is as in `json_rows`.
    """
    name = name or str(path)
    if path.is_dir():
        yield from starmap(SourceRow, arrow_rows(path, name, SAVED))
        return
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from error
    if head == ZIP:
        raise UsageError(f"{name} is packed with zip. Unpack it first.")
    if head in _ARROW_MARKS:
        yield from starmap(SourceRow, arrow_rows(path, name, _ARROW_MARKS[head]))
        return
    packed = head.startswith((_GZIP, _ZSTD))
    suffix = Path(path.stem).suffix if packed else path.suffix
    with _unpacked(path, name, head) if packed else open_text(path) as stream:
        if suffix.lower() in (".csv", ".tsv") and not head.startswith((b"{", b"[")):
            yield from starmap(SourceRow, csv_rows(stream, name, MAX_ROW_CHARACTERS))
        else:
            yield from json_rows(stream, name, spread=spread)


@contextmanager
def _unpacked(path: Path, name: str, head: bytes) -> Iterator[TextIO]:
    raw: Any
    if head.startswith(_GZIP):
        raw = gzip.open(path)  # noqa: SIM115  (the wrapper closes it)
    else:
        import pyarrow

        raw = io.BufferedReader(pyarrow.CompressedInputStream(str(path), "zstd"))
    try:
        with raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UsageError(f"{name} does not unpack to whole text ({error}). Copy it again.") from error


def json_rows(
    stream: TextIO, name: str, decoder: json.JSONDecoder | None = None, spread: Spread | None = None
) -> Iterator[SourceRow]:
    """Stream each top-level value, or each item where that value is a list. Only one row is held at a time.

    If the file opens with an object that has a list named in `spread`, each item of that list gives a row: the object
    as far as it has been read, with that one item in the list.
    """
    scanner = _Scanner(stream, name, decoder or json.JSONDecoder())
    if spread and scanner.peek() == "{":
        yield from _spread_rows(scanner, spread)
    while mark := scanner.peek():
        if mark == "[":
            yield from (scanner.row() for _ in scanner.members("]"))
        else:
            yield scanner.row()


def _spread_rows(scanner: "_Scanner", spread: Spread) -> Iterator[SourceRow]:
    place, was_spread = scanner.place, False
    head: dict[str, Any] = {}
    for _ in scanner.members("}"):
        key = scanner.row().value
        if not isinstance(key, str) or scanner.peek() != ":":
            raise scanner.invalid("a name or its colon is missing")
        scanner.skip()
        if scanner.peek() == "[" and key in spread and (not spread[key] or spread[key] in head):
            was_spread = True
            for _ in scanner.members("]"):
                item = scanner.row()
                yield SourceRow(item.place, head | {key: [item.value]})
        else:
            head[key] = scanner.row().value
    if not was_spread:
        yield SourceRow(place, head)


class _Scanner:
    """A window on a text, for the standard decoder, which says where a value ends.

    Logs that Python wrote hold `NaN`, long integers and halves of surrogate pairs. A strict streaming parser, such as
    ijson, refuses the whole file for one of these or changes the text, and names no row's line.
    """

    def __init__(self, stream: TextIO, name: str, decoder: json.JSONDecoder) -> None:
        self._stream, self._name, self._decoder = stream, name, decoder
        self._text, self._position, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._name}, line {self._line}"

    def invalid(self, reason: str) -> UsageError:
        return UsageError(f"{self.place}: not valid JSON ({reason}). Correct or remove that row.")

    def peek(self) -> str:
        """The next character that is not blank, or nothing at the end."""
        while not (found := _CONTENT.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def skip(self) -> None:
        self._position += 1

    def members(self, closing: str) -> Iterator[None]:
        """Step through a list or an object. The caller reads one member each time."""
        self.skip()
        while self.peek() != closing:
            yield
            if self.peek() == ",":
                self.skip()
            elif self.peek() != closing:
                raise self.invalid(f"a comma or the closing {closing} is missing")
        self.skip()

    def row(self) -> SourceRow:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated string")
                line = self._line + self._text.count("\n", self._position, error.pos)
                if not (cut and self._read_more()):
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    if line != self._line:
                        reason += f", on line {line}"
                    raise self.invalid(reason) from error
            except RecursionError:
                raise self.invalid("it nests too deeply") from None
            except ValueError:
                raise self.invalid("a number is too long") from None
            else:
                if end + _MARGIN <= len(self._text) or not self._read_more():
                    row = SourceRow(self.place, value)
                    self._advance(end)
                    return row

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_ROW_CHARACTERS:
            raise UsageError(f"{self.place}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one.")
        more = self._stream.read(max(_CHUNK, min(held, MAX_ROW_CHARACTERS - held)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
