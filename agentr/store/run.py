"""The run folder: where everything lives, the lock, and the two logs. Done means that the final name exists."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from agentr.errors import AgentRError, UsageError
from agentr.files import json_line, staged
from agentr.seeds import digest
from agentr.store.versions import FORMAT, current


@dataclass(frozen=True)
class Iteration:
    number: int
    folder: Path

    @property
    def trees(self) -> Path:
        return self.folder / "trees"

    @property
    def verdicts(self) -> Path:
        return self.folder / "verdicts"

    @property
    def samples(self) -> Path:
        return self.folder / "samples.jsonl"

    @property
    def preferences(self) -> Path:
        return self.folder / "preferences.jsonl"

    @property
    def splice_report(self) -> Path:
        return self.folder / "splice.json"

    @property
    def adapter(self) -> Path:
        return self.folder / "adapter"

    @property
    def train_report(self) -> Path:
        return self.folder / "train.json"

    @property
    def evaluation(self) -> Path:
        return self.folder / "eval.json"

    def tree_path(self, env: str, task: str) -> Path:
        """A task id is never a raw path: it gives a readable stem, and a digest keeps names apart."""
        stem = re.sub(r"[^a-z0-9]+", "-", f"{env} {task}".lower()).strip("-")[:60]
        return self.trees / f"{stem}-{digest(env, task)}.json"

    def tree_paths(self) -> list[Path]:
        return sorted(path for path in self.trees.glob("*.json") if not path.name.startswith("."))

    def trees_digest(self) -> str:
        return digest([(path.name, path.stat().st_size) for path in self.tree_paths()])


class Run:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.config = self.folder / "config.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.errors = self.folder / "errors.jsonl"

    def iteration(self, number: int) -> Iteration:
        return Iteration(number, self.folder / f"iter-{number:02d}")

    def iterations(self) -> list[Iteration]:
        names = (re.fullmatch(r"iter-(\d+)", path.name) for path in self.folder.glob("iter-*"))
        return [self.iteration(number) for number in sorted(int(name[1]) for name in names if name)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = FileLock(self.folder / ".lock", timeout=0)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise AgentRError(f"Another command is writing to {self.folder}. Wait, or choose another --out.") from None
        except OSError as error:
            raise UsageError(f"--out {self.folder} cannot be a run folder: {error.strerror}.") from error
        try:
            yield
        finally:
            lock.release()

    def record_metrics(self, iteration: int, stage: str, values: Mapping[str, Any]) -> None:
        """Keep one line for each stage of each iteration, however often it is resumed."""
        lines = {(line["iteration"], line["stage"]): line for line in read_log(self.metrics)}
        lines[iteration, stage] = {"format": FORMAT, "iteration": iteration, "stage": stage, **values}
        with staged(self.metrics) as temporary:
            temporary.write_bytes(b"".join(map(json_line, lines.values())))

    def record_error(self, iteration: int, stage: str, env: str, task: str, error: Exception) -> None:
        line = {"format": FORMAT, "iteration": iteration, "stage": stage, "env": env, "task": task}
        with self.errors.open("ab+") as stream:
            stream.seek(max(0, stream.tell() - 1))
            torn = stream.read(1) not in (b"", b"\n")
            stream.write(b"\n" * torn + json_line(line | {"kind": type(error).__name__, "error": str(error)}))


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """The whole lines of a log. One torn by a kill holds nothing that resuming needs."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            yield current(orjson.loads(line), path)
        except orjson.JSONDecodeError:
            continue
