"""Progress on standard error: a bar on a terminal, and otherwise a line now and then."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm

from agentr.wording import amount

log = logging.getLogger(__name__)
SECONDS_BETWEEN_LINES = 30.0
_SECONDS_BETWEEN_DRAWS = 0.2
_bars: list["tqdm[Any]"] = []  # the latest that was shown


class _Lines(tqdm):  # type: ignore[type-arg]
    """For a log file, where a carriage return would join all updates into one line."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None:
            print(self, file=sys.stderr, flush=True)
        return False

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        if not self.disable and not nolock:  # tqdm redraws without its lock after each log message
            self.display()

    def clear(self, nolock: bool = False) -> None:
        """A printed line stays."""

    def close(self) -> None:
        self.refresh()
        self.leave = False
        super().close()


def progress(label: str, total: int | None, unit: str, counted: str = "{n_fmt}/{total_fmt} {unit}s") -> "tqdm[Any]":
    """Open a bar. It is hidden while another is open, or if the `agentr` logger is quieter than INFO."""
    hidden = not log.isEnabledFor(logging.INFO) or any(not bar.disable for bar in _bars)  # closing disables a bar
    kind: type[tqdm[Any]] = _Lines
    seconds, drawn = SECONDS_BETWEEN_LINES, ""
    if sys.stderr.isatty():
        kind, seconds, drawn = tqdm, _SECONDS_BETWEEN_DRAWS, "|{bar}|"
    bar = kind(
        desc=label,
        total=total,
        unit=unit,
        disable=hidden,
        mininterval=seconds,
        miniters=0,
        smoothing=0,
        bar_format="{desc}: {percentage:3.0f}%" + f"{drawn} {counted}" + "{postfix} [{elapsed}, {remaining} left]",
    )
    if not hidden:
        _bars[:] = [bar]
    return bar


class TaskProgress:
    """Tasks advance side by side and end together, so the bar also moves with each task's turns and simulations."""

    def __init__(self, label: str, tasks: int) -> None:
        self._tasks = tasks
        self._finished = self._replies = self._tokens = 0
        self._shares = 0.0
        self._started = self._shown = time.monotonic()
        self._bar = progress(label, tasks, "task", f"of {amount(tasks, 'task')}")

    def advance(self, share: float) -> None:
        self._shares += share

    def replied(self, tokens: int) -> None:
        self._replies += 1
        self._tokens += tokens
        if time.monotonic() - self._shown >= min(_SECONDS_BETWEEN_DRAWS, SECONDS_BETWEEN_LINES):
            self._show()

    def finished(self) -> None:
        self._finished += 1
        self._show()

    def close(self) -> None:
        self._show()
        self._bar.close()

    def _show(self) -> None:
        self._shown = time.monotonic()
        figures = [f"{self._finished} done"]
        if self._replies:
            rate = self._tokens / (self._shown - self._started + 1e-9)
            figures += (f"{self._replies:,} replies", f"{rate:,.0f} tokens/s")
        self._bar.set_postfix_str(", ".join(figures), refresh=False)
        self._bar.update(min(self._tasks, max(self._shares, self._finished)) - self._bar.n)
