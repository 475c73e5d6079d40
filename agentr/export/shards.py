"""Streaming writers of one split: Parquet shards, or a single JSON Lines file."""

from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import orjson
import pyarrow.parquet as pq

from agentr.export.layouts import ExportRow
from agentr.export.schemas import table_of
from agentr.files import json_line

GROUP_BYTES = 2_000_000  # of rows held in memory, measured as JSON
SHARD_BYTES = 256_000_000


class ParquetShards:
    """Rows wait in a temporary file, since the columns are known only when the last row has been seen."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._waiting = TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, row: ExportRow) -> None:
        self._waiting.write(json_line(row))

    def finish(self, schema: Any) -> list[str]:
        """Write the shards, and return their names."""
        names: list[str] = []
        size = self._waiting.tell()
        self._waiting.seek(0)
        while self._waiting.tell() < size:
            names.append(f"{self._stem}-{len(names):05d}.parquet")
            path = self._folder / names[-1]
            path.parent.mkdir(exist_ok=True)
            end = min(size, self._waiting.tell() + SHARD_BYTES)
            with pq.ParquetWriter(path, schema, compression="zstd") as shard:
                while self._waiting.tell() < end:
                    rows = list(map(orjson.loads, self._waiting.readlines(GROUP_BYTES)))
                    shard.write_table(table_of(rows, schema))
        return names

    def close(self) -> None:
        self._waiting.close()


class JsonLines:
    def __init__(self, folder: Path, stem: str) -> None:
        self._name = f"{stem}.jsonl"
        self._stream = (folder / self._name).open("wb")

    def write(self, row: ExportRow) -> None:
        self._stream.write(json_line(row))

    def finish(self, schema: Any) -> list[str]:
        return [self._name]

    def close(self) -> None:
        self._stream.close()
