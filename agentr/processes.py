"""End child processes and all their descendants, whether we close them, exit or are killed.

Only another process can act after SIGKILL, so this file is also that process's script. It has two modes:

- `supervised(command)` starts a program under it. On Linux, even a descendant that detaches itself is ended.
- `Watchdog` watches processes that something else starts, such as vLLM's engine.

The script starts once for each episode of an agent, so the slow imports are made only where they are needed.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    import psutil

GRACE_SECONDS = 1.0
_WATCHDOG_GRACE_SECONDS = 5.0
_OWNER_CHECK_SECONDS = 0.2
_SET_CHILD_SUBREAPER = 36
_CANNOT_RUN = 127


def end_families(parents: "Iterable[psutil.Process]", grace: float = GRACE_SECONDS) -> None:
    """Terminate the processes and their descendants, and kill those that are left after `grace` seconds."""
    import psutil

    family = []
    for parent in parents:
        with suppress(psutil.Error):
            family += [parent, *parent.children(recursive=True)]
    for process in family:
        with suppress(psutil.Error):
            process.terminate()
    for process in psutil.wait_procs(family, timeout=grace)[1]:
        with suppress(psutil.Error):
            process.kill()


def supervised(command: Sequence[str]) -> list[str]:
    """Wrap a command, so that its descendants end when it exits, and it with them when this process does.

    Start the result directly, in a session of its own, and stop it with SIGTERM, never SIGKILL. The program inherits
    its descriptors and variables, and gives it its exit status.
    """
    if sys.platform == "win32":
        return list(command)
    return _script("supervise", str(os.getpid()), *command)


class Watchdog:
    """Ends the processes that it adopts, and removes the folder `scratch`, at `finish()` or when this process ends."""

    def __init__(self, scratch_prefix: str) -> None:
        import subprocess
        import tempfile
        from pathlib import Path

        self.scratch = Path(tempfile.mkdtemp(prefix=scratch_prefix))
        self._process = subprocess.Popen(
            _script("watch", str(self.scratch)),
            stdin=subprocess.PIPE,  # the kernel closes it even after SIGKILL, and that is the signal
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # out of the reach of Ctrl-C
        )

    def adopt(self, pid: int) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(b"%d\n" % pid)

    def finish(self) -> None:
        """Return once the adopted processes, their descendants and the scratch folder are gone."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()


def _script(*arguments: str) -> list[str]:
    """Make the command of this script. It skips `site`, which is slow, so it is told where psutil is."""
    from pathlib import Path

    import psutil

    return [sys.executable, "-I", "-S", __file__, str(Path(psutil.__file__).parent.parent), *arguments]


def _watch(scratch: str) -> int:
    import shutil

    import psutil

    adopted = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            adopted.append(psutil.Process(int(line)))  # psutil notices if the id is later reused
    end_families(adopted, _WATCHDOG_GRACE_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)
    return 0


class _Program:
    """The supervisor's child, which leads a process group."""

    def __init__(self, command: Sequence[str]) -> None:
        ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
        self._pid = os.posix_spawnp(command[0], [*command], os.environ, setpgroup=0, setsigdef=ignored_by_python)
        self.status: int | None = None

    def reap(self) -> bool:
        """Collect the children that have ended. Returns whether any is left, be it the program or an orphan."""
        try:
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self._pid:
                    self.status = os.waitstatus_to_exitcode(status)
        except ChildProcessError:
            return False

    def is_running(self) -> bool:
        return self.reap() and self.status is None

    def end(self) -> None:
        """End the program's group, and then whatever has left that group or outlived the program."""
        if self.is_running() or sys.platform != "linux":  # only Linux hands us the orphans
            self._signal_group(signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while self.is_running():
            if time.monotonic() > deadline:
                self._signal_group(signal.SIGKILL)
            time.sleep(0.005)
        while self.reap():
            import psutil

            end_families(psutil.Process().children())

    def _signal_group(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self._pid, number)


def _supervise(owner: int, command: Sequence[str]) -> int:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a descendant whose parent goes becomes our child
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    try:
        program = _Program(command)
    except OSError as error:
        print(f"Cannot run {command[0]}: {error.strerror}.", file=sys.stderr)
        return _CANNOT_RUN
    _close_passed_descriptors()
    while program.is_running() and os.getppid() == owner:
        signalled, _, _ = select.select([signals], [], [], _OWNER_CHECK_SECONDS)
        if signalled and signal.SIGTERM in os.read(signals, 1024):
            break
    program.end()
    status = program.status or 0
    return status if status >= 0 else 128 - status


def _close_passed_descriptors() -> None:
    """Leave them to the program alone, so that their other ends see at once when it closes them."""
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # the listing's own is closed already
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)


if __name__ == "__main__":
    _, packages, mode, target, *program_words = sys.argv
    sys.path.append(packages)
    if mode == "watch":
        sys.exit(_watch(target))
    sys.exit(_supervise(int(target), program_words))
