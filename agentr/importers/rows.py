"""Stream the rows of a data file, each with the place that an error should name."""

import json
import re
from collections.abc import Iterator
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
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd"}


class SourceRow(NamedTuple):
    place: str
    value: Any


def read_rows(path: Path, name: str | None = None) -> Iterator[SourceRow]:
    """Stream a file's rows. The content decides the format; only CSV is known by its suffix.

    `name` stands for the path in places.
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
    for mark, packer in _PACKED.items():
        if head.startswith(mark):
            raise UsageError(f"{name} is packed with {packer}. Unpack it first.")
    if head in _ARROW_MARKS:
        yield from starmap(SourceRow, arrow_rows(path, name, _ARROW_MARKS[head]))
        return
    with open_text(path) as stream:
        if path.suffix.lower() in (".csv", ".tsv") and not head.startswith((b"{", b"[")):
            yield from starmap(SourceRow, csv_rows(stream, name, MAX_ROW_CHARACTERS))
        else:
            yield from json_rows(stream, name)


def json_rows(stream: TextIO, name: str, decoder: json.JSONDecoder | None = None) -> Iterator[SourceRow]:
    """Stream each top-level value, or each item where that value is a list. Only one row is held at a time."""
    scanner = _Scanner(stream, name, decoder or json.JSONDecoder())
    while mark := scanner.peek():
        if mark != "[":
            yield scanner.row()
            continue
        scanner.skip()
        while scanner.peek() != "]":
            yield scanner.row()
            if scanner.peek() == ",":
                scanner.skip()
            elif scanner.peek() != "]":
                raise scanner.invalid("a comma or the closing ] is missing")
        scanner.skip()


class _Scanner:
    """A window on a text, for the standard decoder, which says where a value ends.

    Logs that Python wrote hold `NaN`, long integers and halves of surrogate pairs. A strict streaming parser, such as
    ijson, refuses the whole file for one of these or changes the text, and names no row's line.
    """

    def __init__(self, stream: TextIO, name: str, decoder: json.JSONDecoder) -> None:
        self._stream, self._name, self._decoder = stream, name, decoder
        self._text, self._position, self._line = "", 0, 1

    @property
    def _place(self) -> str:
        return f"{self._name}, line {self._line}"

    def invalid(self, reason: str) -> UsageError:
        return UsageError(f"{self._place}: not valid JSON ({reason}). Correct or remove that row.")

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
                    row = SourceRow(self._place, value)
                    self._advance(end)
                    return row

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_ROW_CHARACTERS:
            raise UsageError(f"{self._place}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one.")
        more = self._stream.read(max(_CHUNK, min(held, MAX_ROW_CHARACTERS - held)))
        if more:
            self._text, self._position = self._text[self._position :] + more, 0
        return bool(more)
