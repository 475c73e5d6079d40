"""Runs a command, and ends it and all its descendants when it exits or when our standard input closes.

The kernel closes that pipe even if Agent-R is killed. This script starts once for each episode, so it imports little.
Usage: keeper.py CHANNEL PROGRAM ARGUMENT..., where CHANNEL is a descriptor that the program inherits, or -1.
"""

import os
import select
import signal
import sys
import time

GRACE_SECONDS = 1.0
_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    """On Linux, a descendant whose parent has gone becomes our child, even if it has left the process group."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):  # noqa: PTH208
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                    found.append(int(name))
        except (OSError, IndexError):
            continue
    return found


def _signal(process: int, number: int) -> None:
    try:  # noqa: SIM105
        os.kill(process, number)
    except OSError:
        pass


class _Keeper:
    def __init__(self, command: list[str]) -> None:
        nothing = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        self.pid = os.posix_spawnp(
            command[0], command, os.environ, file_actions=nothing, setpgroup=0, setsigdef=ignored_by_python
        )
        self.status: int | None = None

    def reap(self) -> bool:
        """Whether any child is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def end_all(self) -> None:
        deadline, asked = time.monotonic() + GRACE_SECONDS, set()
        if self.status is None or sys.platform != "linux":
            _signal(-self.pid, signal.SIGTERM)
            asked.add(self.pid)
            time.sleep(0.005)
        while self.reap():
            late = time.monotonic() > deadline
            for child in _children() or [-self.pid] * (self.status is None):
                if late or child not in asked:
                    _signal(child, signal.SIGKILL if late else signal.SIGTERM)
                    asked.add(child)
            time.sleep(0.01)


def main() -> int:
    _adopt_orphans()
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        keeper = _Keeper(sys.argv[2:])
    except OSError as error:
        print(f"Cannot run {sys.argv[2]}: {error.strerror}.", file=sys.stderr)
        return 127
    if (channel := int(sys.argv[1])) >= 0:
        os.close(channel)
    while keeper.reap() and keeper.status is None:
        if 0 in select.select([0, signals], [], [])[0] or signal.SIGTERM in os.read(signals, 1024):
            break
    keeper.end_all()
    status = keeper.status or 0
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
