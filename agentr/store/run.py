"""The run folder: where everything lives, the locks, and who writes to the two logs.

A file is written under a temporary name and then renamed, so a file that exists is complete.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from agentr.errors import AgentRError, UsageError
from agentr.files import needing_room, remove_partials, sanitize
from agentr.masking import masked
from agentr.seeds import digest
from agentr.store.digests import content_digest
from agentr.store.logs import ErrorLine, MetricsLine, append_line, read_log, repair_log, whole_lines, write_log
from agentr.store.migrations import trees_digest_by_size
from agentr.types import FORMAT


class InFolder:
    """The path of this name in an iteration's folder."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, iteration: "Iteration", owner: type) -> Path:
        return iteration.folder / self._name


@dataclass(frozen=True)
class Iteration:
    number: int
    folder: Path
    run: "Run" = field(compare=False, repr=False)

    trees = InFolder("trees")
    tree_checkpoints = InFolder("growing")  # of unfinished trees
    verdicts = InFolder("verdicts")
    samples = InFolder("samples.jsonl")
    preferences = InFolder("preferences.jsonl")
    earlier_rows = InFolder("earlier.jsonl")  # in a copy of one iteration: the good rows of those before it
    given_rows = InFolder("given.jsonl")  # in iteration 0: a draw from warm_start.data
    splice_report = InFolder("splice.json")
    adapter = InFolder("adapter")
    checkpoint = InFolder("checkpoint.safetensors")  # of unfinished training
    train_report = InFolder("train.json")
    prompts = InFolder("prompts.json")
    evaluation = InFolder("eval.json")
    validation = InFolder("validation.json")

    def tree_path(self, env: str, task: str) -> Path:
        """Name a task's tree. The id is never a raw path: it gives a readable stem, and a digest keeps names apart."""
        stem = re.sub(r"[^a-z0-9]+", "-", f"{env} {task}".lower()).strip("-")[:60]
        return self.trees / f"{stem}-{digest(env, task)}.json"

    def tree_paths(self) -> list[Path]:
        return sorted(path for path in self.trees.glob("*.json") if not path.name.startswith("."))

    def trees_digest(self) -> str:
        return digest([(path.name, content_digest(path)) for path in self.tree_paths()])

    def has_trees(self, stored_digest: str) -> bool:
        """Whether these are the trees that something was made from."""
        return stored_digest == trees_digest_by_size(self.tree_paths()) or stored_digest == self.trees_digest()

    def earlier_samples(self) -> list[Path]:
        earlier = [each for each in self.run.iterations() if each.number < self.number]
        files = [path for each in earlier for path in (each.samples, each.given_rows)]
        return [path for path in (self.earlier_rows, *files) if path.exists()]


class Run:
    def __init__(self, folder: str | Path) -> None:
        self._typed = Path(folder).expanduser()
        self.folder = self._typed.absolute()  # an environment may change the working folder while we write
        self.config = self.folder / "config.json"
        self.metrics = self.folder / "metrics.jsonl"
        self.errors = self.folder / "errors.jsonl"
        self.on_metrics: Callable[[int, str, Mapping[str, Any]], None] | None = None
        self._shared = False  # with other shards

    def as_typed(self, path: Path | None = None) -> str:
        """Return the folder, or a path in it, as a result shows it: relative if the user's was."""
        return str(self._typed / (path or self.folder).relative_to(self.folder))

    def iteration(self, number: int) -> Iteration:
        return Iteration(number, self.folder / f"iter-{number:02d}", self)

    def iterations(self) -> list[Iteration]:
        names = (re.fullmatch(r"iter-(\d+)", path.name) for path in self.folder.glob("iter-*"))
        return [self.iteration(number) for number in sorted(int(name[1]) for name in names if name)]

    def lock(self, name: str) -> FileLock:
        """Return one of the folder's locks. The system frees it when its holder ends, however that happens."""
        return FileLock(self.folder / f".{name}.lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the only writer, and clear up after one that was killed."""
        with self._entered():
            shards = self.working_shards()
            if shards:
                raise AgentRError(f"Shard {shards[0]} is writing to {self.folder}. Wait for all shards to end.")
            remove_partials(self.folder)
            for iteration in self.iterations():
                for folder in (iteration.folder, iteration.trees, iteration.verdicts):
                    remove_partials(folder)
            self._repair_logs()
            yield

    @contextmanager
    def locked_for_shard(self, index: int, count: int) -> Iterator[None]:
        """Write beside the other shards of `count`, and nobody else. Shards must enter one at a time."""
        own = self.lock(f"shard-{index}-of-{count}")
        with self._entered():
            for other in self.working_shards():
                if other == f"{index}/{count}" or not other.endswith(f"/{count}"):
                    raise AgentRError(f"Shard {other} is already writing to {self.folder}. Wait for it to end.")
            own.acquire()
        self._shared = True
        try:
            self._repair_logs()
            yield
        finally:
            self._shared = False
            own.release()

    def working_shards(self) -> list[str]:
        """Return the shards that hold their lock now, each as I/N."""
        working = []
        for path in sorted(self.folder.glob(".shard-*-of-*.lock")):
            try:
                with FileLock(path, timeout=0):
                    pass
            except Timeout:
                working.append(path.stem.removeprefix(".shard-").replace("-of-", "/"))
        return working

    def create(self) -> None:
        try:
            with needing_room(self.folder):
                self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unfit(error) from error

    @contextmanager
    def _entered(self) -> Iterator[None]:
        self.create()
        lock = FileLock(self.folder / ".lock")
        try:
            with needing_room(self.folder):
                lock.acquire(timeout=0)
        except Timeout:
            raise AgentRError(f"Another command is writing to {self.folder}. Wait, or choose another --out.") from None
        except OSError as error:
            raise self._unfit(error) from error
        try:
            yield
        finally:
            lock.release()

    def _unfit(self, error: OSError) -> UsageError:
        return UsageError(f"--out {self.folder} cannot be a run folder: {error.strerror}.")

    def _logging(self) -> AbstractContextManager[object]:
        return self.lock("logs") if self._shared else nullcontext()

    def _repair_logs(self) -> None:
        with self._logging():
            repair_log(self.metrics, MetricsLine)
            repair_log(self.errors, ErrorLine)

    def record_metrics(self, iteration: int, stage: str, values: Mapping[str, Any]) -> None:
        """Keep one line for each stage of each iteration, however often it is resumed."""
        with self._logging():
            lines = {(line["iteration"], line["stage"]): line for _, line in whole_lines(self.metrics)}
            lines[iteration, stage] = {"format": FORMAT, "iteration": iteration, "stage": stage, **values}
            write_log(self.metrics, list(lines.values()))
        if self.on_metrics:
            self.on_metrics(iteration, stage, values)

    def read_metrics(self) -> list[MetricsLine]:
        return read_log(self.metrics, MetricsLine)

    def metrics_of(self, iteration: int, stage: str) -> MetricsLine | None:
        return next((line for line in read_log(self.metrics, MetricsLine, stage) if line.iteration == iteration), None)

    def record_error(self, iteration: int, stage: str, env: str, task: str, error: Exception) -> None:
        kind, message = type(error).__name__, sanitize(masked(str(error)))
        line = ErrorLine(iteration=iteration, stage=stage, env=env, task=task, kind=kind, error=message)
        with self._logging():
            append_line(self.errors, line.model_dump())
