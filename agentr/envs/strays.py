"""The processes that an instance has started. One that was given up cannot end them, so they end as Python exits."""

import atexit
import subprocess
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from typing import Any

from agentr.processes import end_families

_given_up: list["Children"] = []


class Children:
    """Those started through `subprocess` or `asyncio`, or forked by `multiprocessing`, while this was `starter`."""

    def __init__(self) -> None:
        self.handles: list[Any] = []  # each has a `pid` and `poll()` once its process has started
        _listen()

    def add(self, handle: Any) -> None:
        self.handles = [*(known for known in self.handles if getattr(known, "returncode", None) is None), handle]

    def end_at_exit(self) -> None:
        if not _given_up:
            atexit.register(_end_strays)
        if self not in _given_up:
            _given_up.append(self)


starter: ContextVar[Children | None] = ContextVar("starter", default=None)


@cache
def _listen() -> None:
    """The system does not say which code started a process, and the program that calls us may have its own."""
    sys.addaudithook(_note_start)


def _note_start(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("subprocess.Popen", "os.fork") and (children := starter.get()) is not None:
        handle = sys._getframe(1).f_locals.get("self")
        if isinstance(handle, subprocess.Popen) or type(handle).__module__ == "multiprocessing.popen_fork":
            children.add(handle)


def _end_strays() -> None:
    import psutil

    strays = []
    for handle in (handle for children in _given_up for handle in children.handles):
        # Until a child is waited for, its id cannot pass to another process.
        if getattr(handle, "pid", None) and handle.poll() is None:
            with suppress(psutil.Error):
                strays.append(psutil.Process(handle.pid))
    end_families(strays)
