"""A small process that ends an engine when its owner goes, however that happens. vLLM's own would stay."""

import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_SECONDS = 5


class Reaper:
    """The owner's side. The kernel closes the pipe even after SIGKILL, and that is the signal."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="agentr-vllm-"))  # removed with the engine
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self.scratch)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # out of the reach of Ctrl-C
        )

    def adopt(self, pid: int) -> None:
        assert self._process.stdin is not None
        self._process.stdin.write(b"%d\n" % pid)

    def finish(self) -> None:
        """Returns once the adopted processes, their children and the scratch folder are gone."""
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()


def _reap(scratch: str) -> None:
    adopted = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            adopted.append(psutil.Process(int(line)))  # psutil notices if the id is later reused
    family = list(adopted)
    for process in adopted:
        with suppress(psutil.Error):
            family += process.children(recursive=True)
            process.terminate()
    for process in psutil.wait_procs(family, timeout=GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _reap(sys.argv[1])
