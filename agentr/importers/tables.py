"""The rows of Parquet, Arrow and CSV files, and of a folder that `save_to_disk` wrote."""

import csv
import glob
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from agentr.errors import UsageError
from agentr.importers.padding import without_padding

PARQUET, ARROW, FEATHER, SAVED = "Parquet file", "Arrow stream", "Arrow file", "saved dataset"
_BATCH = 128
_DELIMITERS = (",", ";", "\t")


def arrow_rows(path: Path, name: str, kind: str) -> Iterator[tuple[str, Any]]:
    """Stream a table's rows. Batches stay in Arrow's types, so no picture is ever decoded."""
    import pyarrow

    try:
        number = 0
        for table in _opened(path, kind).with_format("arrow").iter(_BATCH):
            columns = pyarrow.struct(table.schema)
            for value in table.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield f"{name}, row {number}", without_padding(value, columns)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{name} is not a whole {kind} ({error}). Save or fetch it again.") from error


def _opened(path: Path, kind: str) -> Any:
    import pyarrow.ipc
    from datasets import Dataset, IterableDataset

    if path.is_dir():
        return Dataset.load_from_disk(path)
    if kind == PARQUET:
        with TemporaryDirectory() as cache:  # it only takes a lock there, and the home folder may be read-only
            return IterableDataset.from_parquet(glob.escape(str(path.absolute())), cache_dir=cache, batch_size=_BATCH)
    if kind == FEATHER:
        return Dataset(pyarrow.ipc.open_file(pyarrow.memory_map(str(path))).read_all(), fingerprint="unused")
    return IterableDataset.from_file(str(path))


def csv_rows(stream: TextIO, name: str, max_cell: int) -> Iterator[tuple[str, Any]]:
    """Stream the rows of a CSV file. Every cell stays text.

    `datasets` reads CSV through pandas, which turns the reply `007` into 7 and shifts the columns of a long row.
    """
    csv.field_size_limit(max_cell)
    lines = enumerate(stream, 1)
    first, header = next(((n, line) for n, line in lines if not re.fullmatch(r'(sep=.)?[\s,;"]*', line)), (1, ""))
    delimiter = max(_DELIMITERS, key=header.count)
    text = chain([header], (line for _, line in lines))
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    place = f"{name}, line {first}"
    try:
        columns = next(reader, [])
        place = f"{name}, line {first + reader.line_num}"
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise UsageError(
                    f"{place}: more cells than the header on line {first} has. Remove any title above the header, "
                    f"and quote any cell that holds {delimiter!r}."
                )
            if any(cell.strip() for cell in cells):
                yield place, dict(zip(columns, cells + [""] * len(columns), strict=False))
            place = f"{name}, line {first + reader.line_num}"
    except csv.Error as error:
        raise UsageError(f"{place}: not valid CSV ({error}). Check its quotation marks.") from error
