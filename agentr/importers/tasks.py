"""Lists of task ids, as plain text, CSV, JSON or JSON Lines.

These forms are read:

- plain text: one id a line, such as `oak planks` or `boil:0`; a line that starts with `#` and a space is a comment.
- a table with a header: commas, semicolons or tabs; the column is the first found of `task_id`, `item_id`, `task`,
  `id`, `task_num`.
- a table with no header: the first column; commas and semicolons divide cells only in a `.csv` file.
- a JSON list, or JSON Lines: strings, numbers, or objects with one of those keys: `[{"item_id": "textcraft_0"}]`.
- pairs, as in ETO's lists: `[["task-1-melt", 3]]` names the task `task-1-melt:3`, which ScienceWorld reads as `melt:3`.
- a JSON object: `{"tasks": [...]}`, or ids to numbers as in the authors' training lists: `{"31": 7, "32": 6}`.
"""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import read_text, sanitize
from agentr.importers.rows import SourceRow, json_rows

log = logging.getLogger(__name__)
MAX_TASK_LIST_BYTES = 100_000_000
MAX_ID_CHARACTERS = 10_000
# The names of the column or key that holds the id, the preferred one first.
_ID_NAMES = ("task_id", "item_id", "task", "id", "task_num", "task_ids", "tasks", "ids")
_DELIMITERS = ("\t", ";", ",")
_HEADER_LINES = 10  # a title may stand above the header
_Records = list[tuple[str, list[str]]]  # each row's place and its cells
_TOTAL = re.compile(r"(?:(?:grand|sub)[ -]?)?totals?:?", re.IGNORECASE)
_COLUMN_NAME = re.compile(
    r"\s*(?:[a-z]+[ _-])?(?:answer|category|comment|depth|description|difficulty|env|goal|index|instruction|label|level"
    r"|name|note|prompt|query|question|reward|score|split|status|step|tag|text|title|type)s?\s*",
    re.IGNORECASE,
)
_NO_ID_COLUMN = "this looks like a header with no column of ids. Name that column task."
_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})\w*\s*")
_SPACES = str.maketrans("\xa0\u2007\u202f", "   ")  # no-break spaces, as pages and spreadsheets put them
_PAIR_LINE = re.compile(r'\s*\[\s*"[^"]*"\s*,\s*\d+\s*\]\s*')
_JSON_START = re.compile(r'\s*(?:\{|\[\s*(?:[\[\]{"]|-?\d+\s*(?:,|\]\s*$)))')


def read_task_ids(path: Path, counts: Counter[str]) -> list[str]:
    """Read the ids in the file's order, each once. `counts` gains what was left out, by reason."""
    text = read_text(path, MAX_TASK_LIST_BYTES)
    if "\0" in text:
        raise UsageError(f"{path} is not a text file. Save the task ids as plain text, CSV or JSON.")
    text = _unfenced(text, counts)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        entries = _json_ids(path, text)
    else:
        entries = _text_ids(path, text, counts)
    ids: dict[str, None] = {}
    for place, value in entries:
        task = sanitize(value).translate(_SPACES).strip() if isinstance(value, str) else ""
        if not 0 < len(task) <= MAX_ID_CHARACTERS:
            raise UsageError(
                f"{place}: a task id must be a number, or text of 1 to {MAX_ID_CHARACTERS:,} characters. "
                "Correct or remove that entry."
            )
        if task in ids:
            counts["skipped: duplicate task id"] += 1
        ids[task] = None
    if not ids:
        raise UsageError(f"{path} holds no task ids. Put one on each line.")
    return list(ids)


def _unfenced(text: str, counts: Counter[str]) -> str:
    """Keep what is inside Markdown's fences, if the list was pasted with them. Lines keep their numbers."""
    lines = text.split("\n")
    fences = {index for index, line in enumerate(lines) if _FENCE.fullmatch(line)}
    if not fences:
        return text
    inside = False
    for index, line in enumerate(lines):
        if index in fences:
            inside, lines[index] = not inside, ""
        elif len(fences) > 1 and not inside and line.strip():
            counts["skipped: line outside the Markdown fence"] += 1
            lines[index] = ""
    return "\n".join(lines)


def without_totals(rows: Iterable[SourceRow], path: Path) -> list[SourceRow]:
    """Leave out the last rows of a table of tasks, if they are a spreadsheet's sums."""
    kept = list(rows)
    while len(kept) > 1 and path.suffix.lower() in (".csv", ".tsv") and isinstance(row := kept[-1].value, dict):
        if not _is_total(list(map(str, row.values())), _id_column(list(row)) or 0):
            break
        log.warning("%s is a row of totals, and is left out.", kept.pop().place)
    return kept


def _is_total(cells: list[str], column: int) -> bool:
    """Whether a row is labelled as sums, in the column of ids or in place of an id."""
    label = _cell(cells, column).strip() or next(filter(None, map(str.strip, cells)), "")
    return bool(_TOTAL.fullmatch(label))


def _id_column(names: list[str]) -> int | None:
    spelled = [re.sub(r"[\s_-]+", "", name.lower()) for name in names]
    known = (name.replace("_", "") for name in _ID_NAMES)
    return next((spelled.index(name) for name in known if name in spelled), None)


def _json_ids(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    # Numbers stay as written, and objects become tuples of pairs, so that a repeated key is seen.
    decoder = json.JSONDecoder(parse_int=str, parse_float=_whole_number, object_pairs_hook=tuple)
    lines = text.split("\n")
    if sum(map(bool, map(_PAIR_LINE.fullmatch, lines))) == sum(bool(line.strip()) for line in lines) > 1:
        text = "\n".join(line.strip() and f"[{line}]" for line in lines)  # else each pair would be read as two ids
    rows = list(json_rows(io.StringIO(text), str(path), decoder))
    alone = len(rows) == 1 and text.lstrip().startswith("{")
    for place, value in rows:
        if alone and value and _id_column([key for key, _ in value]) is None and _maps_ids(value):
            yield from ((place, key) for key, _ in value)  # the authors' training lists: id to a number of steps
            continue
        found = _json_id(place, value)
        if not (alone and isinstance(found, list)):
            found = [found]
        yield from ((place, _json_id(place, item)) for item in found)


def _whole_number(text: str) -> str:
    return re.sub(r"\.0+$", "", text)


def _maps_ids(pairs: tuple[tuple[str, Any], ...]) -> bool:
    return all(isinstance(value, str) and re.fullmatch(r"-?[\d.]+", value) for _, value in pairs)


def _is_variation(pair: list[Any]) -> bool:
    """ETO writes a ScienceWorld task as its name and the number of its variation."""
    return len(pair) == 2 and all(isinstance(part, str) for part in pair) and pair[1].isdecimal()


def _json_id(place: str, value: Any) -> Any:
    if isinstance(value, list) and _is_variation(value):
        return ":".join(value)
    if not isinstance(value, tuple):
        return value
    column = _id_column([key for key, _ in value])
    if column is None:
        raise UsageError(f"{place}: the object has no task id. Name its key {', '.join(_ID_NAMES[:3])} or id.")
    return value[column][1]


def _text_ids(path: Path, text: str, counts: Counter[str]) -> Iterator[tuple[str, str]]:
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if line.lstrip().startswith("# ") or re.fullmatch(r"sep=.", line):
            counts["skipped: comment line"] += 1
            lines[index] = ""
    filled = [index for index, line in enumerate(lines) if line.strip(' \t\xa0;,"')]
    if not filled:
        return
    header = _find_header(path, lines, filled)
    divider = _delimiter(path, [lines[index] for index in filled])
    if header:
        start, delimiter, column, width = header
        counts += Counter({"skipped: line above the header": filled.index(start)})
        for place, cells in _without_total(list(_records(path, lines, start + 1, delimiter)), column, counts):
            if len(cells) > width:
                raise UsageError(f"{place}: more cells than the header has. Quote any cell that holds {delimiter!r}.")
            yield place, _cell(cells, column)
    elif divider:
        records = _without_total(list(_records(path, lines, 0, divider)), 0, counts)
        _refuse_doubtful(records)
        width = max(len(cells) for _, cells in records)
        counts += Counter({"skipped: column after the first, with no header": width - 1})
        yield from ((place, cells[0]) for place, cells in records)
    else:
        if path.suffix.lower() in (".csv", ".tsv") and _COLUMN_NAME.fullmatch(lines[filled[0]].strip('" ')):
            raise UsageError(f"{path}, line {filled[0] + 1}: {_NO_ID_COLUMN}")
        for index in filled:
            line = lines[index].strip()
            quoted = re.fullmatch(r'"((?:[^"]|"")*)"', line)
            if quoted:
                line = quoted[1].replace('""', '"')
            yield f"{path}, line {index + 1}", line


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _without_total(records: _Records, column: int, counts: Counter[str]) -> _Records:
    while len(records) > 1 and _is_total(records[-1][1], column):
        counts["skipped: row of totals"] += 1
        records = records[:-1]
    return records


def _refuse_doubtful(records: _Records) -> None:
    """Stop where a table's first column may not be just the ids."""
    (place, first), *rest = records
    if not rest and len(first) > 1:
        raise UsageError(f"{place}: one row of several cells. Put each id on its own line.")
    if len(first) == 1 and 2 * sum(len(cells) > 1 for _, cells in rest) > len(rest):
        raise UsageError(f"{place}: this looks like a title above a table. Remove it, or add a header with task in it.")
    for column, cell in enumerate(first):
        below = [cells[column] for _, cells in rest if column < len(cells)]
        differs = below and not re.search(r"\d", cell) and all(re.fullmatch(r"[-\d.,\s]+", other) for other in below)
        if differs or _COLUMN_NAME.fullmatch(cell):
            raise UsageError(f"{place}: {_NO_ID_COLUMN}")
    rows = {tuple(cells) for _, cells in records}
    if len({cells[0] for cells in rows}) < len(rows):
        raise UsageError(
            f"{place}: the first column holds no ids, since rows that differ share one. Add a task column."
        )


def _find_header(path: Path, lines: list[str], filled: list[int]) -> tuple[int, str, int, int] | None:
    """Find the header's line, its delimiter, the column of ids and the number of columns."""
    for index in filled[:_HEADER_LINES]:
        delimiter = max(_DELIMITERS, key=lines[index][:MAX_ID_CHARACTERS].count)
        names = next(csv.reader([lines[index][:MAX_ID_CHARACTERS]], delimiter=delimiter, skipinitialspace=True))
        column = _id_column(names)
        if column is not None and (index == filled[0] or len(names) > 1 or path.suffix.lower() in (".csv", ".tsv")):
            return index, delimiter, column, len(names)
    return None


def _delimiter(path: Path, lines: list[str]) -> str | None:
    """Find the delimiter on most lines. Outside a .csv file only tabs divide cells, since an id may hold a comma."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv"):  # in plain text a leading tab is an indent, not an empty cell
        lines = [line.strip() for line in lines]
    bare = [re.sub(r'"[^"]*"', "x", line) for line in lines]
    marks = [mark for mark in _DELIMITERS if suffix == ".csv" or mark == "\t"]
    uses = Counter(mark for mark in marks for line in bare if mark in line)
    return max(uses, key=uses.__getitem__, default=None)


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        (f"{line.rstrip(' ')}\n" for line in lines[start:]), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    number = start + 1
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield f"{path}, line {number}", cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {number}: not valid CSV ({error}). Check its quotation marks.") from error
