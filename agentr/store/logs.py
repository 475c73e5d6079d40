"""A run's two logs: metrics.jsonl has a line for each stage of each iteration, and errors.jsonl for each fault."""

import codecs
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import ConfigDict, Field

from agentr.errors import NewerFormat, UsageError
from agentr.files import json_line, needing_room, staged
from agentr.store.damage import reading
from agentr.store.messages import Stored
from agentr.store.migrations import current
from agentr.types import FORMAT

log = logging.getLogger(__name__)


class LogLine(Stored):
    iteration: int  # or the step, in RL
    stage: str


class ErrorLine(LogLine):
    env: str
    task: str
    kind: str  # the exception's class
    error: str


class MetricsLine(LogLine):
    """The figures that commands read back have fields. A stage's other figures are kept as they are."""

    model_config = ConfigDict(extra="allow")
    failed_tasks: int = 0
    missing_tasks: int = 0
    trees: int | None = None
    solved_tasks: int | None = None
    revision: int | None = None
    good: int | None = None
    guided_revision: int = 0
    guided_good: int = 0
    hindsight: int = 0
    grafts: int = 0
    correction: int = 0
    verdict: int | None = None
    revision_length: dict[str, float] | None = None
    rows: int | None = None
    loss: float | None = None
    earlier_rows: int = 0
    dropped: dict[str, int] = Field(default_factory=dict)
    alarms: list[str] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    def number(self, name: str) -> float | None:
        value = getattr(self, name, None)
        return value if isinstance(value, int | float) else None

    def figures(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True, exclude={"format", "iteration", "stage"})


class RlStepLine(MetricsLine):
    outcome: float
    reward_std: float
    repeated_share: float
    groups_kept: int
    entropy: float | None = None
    grad_norm: float | None = None
    input_dependence: float | None = None
    dropped: dict[str, int]
    alarms: list[str]  # the signs of collapse that hold at this step
    warnings: list[str]  # a sentence for each that began at this step
    collapse: str | None


L = TypeVar("L", bound=LogLine)


def _written_lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines() if path.exists() else []


def whole_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line with its number. One that a kill tore holds nothing that resuming needs, and is passed over."""
    for number, line in enumerate(_written_lines(path), 1):
        try:
            stored = current(orjson.loads(line.removeprefix(codecs.BOM_UTF8)), path)
        except NewerFormat:
            raise
        except (orjson.JSONDecodeError, UsageError):
            continue
        if {"iteration", "stage"} <= stored.keys():
            yield number, stored


def read_log(path: Path, kind: type[L], stage: str | None = None) -> list[L]:
    """Read the lines of one stage, or of all."""
    lines = []
    for number, stored in whole_lines(path):
        if stage in (None, stored["stage"]):
            with reading(f"{path}, line {number},", "Correct the line, or delete it."):
                lines.append(kind.model_validate(stored))
    return lines


def torn_lines(path: Path) -> int:
    written = [line for line in _written_lines(path) if line.removeprefix(codecs.BOM_UTF8).strip()]
    return len(written) - len(list(whole_lines(path)))


def write_log(path: Path, lines: list[dict[str, Any]]) -> None:
    with staged(path) as temporary:
        temporary.write_bytes(b"".join(map(json_line, lines)))


def append_line(path: Path, fields: dict[str, Any]) -> dict[str, Any]:
    """Add a line and return it, once it has reached the disk."""
    line = {"format": FORMAT, **fields}
    with needing_room(path), path.open("ab+") as stream:
        stream.seek(max(0, stream.tell() - 1))
        if stream.read(1) not in (b"", b"\n"):  # a kill tore the last line
            stream.write(b"\n")
        stream.write(json_line(line))
        stream.flush()
        os.fsync(stream.fileno())
    return line


def repair_log(path: Path, kind: type[LogLine]) -> None:
    """Remove torn lines. A whole line with a wrong value was edited by hand, so it is refused and kept."""
    read_log(path, kind)
    torn = torn_lines(path)
    if torn:
        log.warning("Removed torn lines from %s (%d). No tree, sample or adapter needs them.", path, torn)
        write_log(path, [stored for _, stored in whole_lines(path)])
