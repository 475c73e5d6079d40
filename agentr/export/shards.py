"""Streaming writers of one split: Parquet shards, or a single JSON Lines file."""

from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from agentr.export.layouts import Row
from agentr.files import json_line

GROUP_BYTES = 2_000_000  # of rows held in memory, measured as JSON
SHARD_BYTES = 256_000_000


class ParquetShards:
    def __init__(self, folder: Path, stem: str, schema: Any) -> None:
        self.names: list[str] = []
        self.schema = schema
        self._folder, self._stem = folder, stem
        self._writer: Any = None
        self._rows: list[Row] = []
        self._held_bytes = self._shard_bytes = 0

    def write(self, row: Row) -> None:
        self._rows.append(row)
        self._held_bytes += len(json_line(row))
        if self._held_bytes >= GROUP_BYTES:
            self._flush()
            if self._shard_bytes >= SHARD_BYTES:
                self.close()

    def _flush(self) -> None:
        rows, self._rows = self._rows, []
        if not rows:
            return
        if self._writer is None:
            self.names.append(f"{self._stem}-{len(self.names):05d}.parquet")
            path = self._folder / self.names[-1]
            path.parent.mkdir(exist_ok=True)
            self._writer = pq.ParquetWriter(path, self.schema, compression="zstd")
        self._writer.write_table(pa.Table.from_pylist(rows, self.schema))
        self._shard_bytes += self._held_bytes
        self._held_bytes = 0

    def close(self) -> None:
        self._flush()
        if self._writer is not None:
            self._writer.close()
        self._writer, self._shard_bytes = None, 0


class JsonLines:
    def __init__(self, folder: Path, stem: str, schema: Any) -> None:
        self.names = [f"{stem}.jsonl"]
        self.schema = schema
        self._stream = (folder / self.names[0]).open("wb")

    def write(self, row: Row) -> None:
        self._stream.write(json_line(row))

    def close(self) -> None:
        self._stream.close()
