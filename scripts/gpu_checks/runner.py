"""Run each check in a process of its own, since an error in CUDA spoils all that follows it."""

import logging
import multiprocessing
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import psutil
import torch

from agentr.model.gpu import idle_gpu
from gpu_checks.catalogue import Check
from gpu_checks.shared import GIB, ROOT, Rig

_SHOWN_LINES = 12  # of a failed check's output


def describe_machine(cpu: bool) -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "peft"))
    if cpu:
        return f"A CPU, at a tiny size; {packages}"
    if not torch.cuda.is_available():
        sys.exit(idle_gpu() or "There is no GPU. Pass --cpu for the tiny form.")
    return f"{torch.cuda.get_device_name()}; {packages}"


def _run_check(check: Check, rig: Rig, output: Path) -> None:
    """Be a check's process. The last line of its output is its figures, or its error."""
    with output.open("w") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("agentr").setLevel(logging.INFO)
    try:
        said, status = check.run(rig), 0
    except Exception as error:
        traceback.print_exc()
        said, status = f"{type(error).__name__}: {error}", 1
    output.with_suffix(".result").write_text(" ".join(said.split())[:400])
    sys.exit(status)


@dataclass(frozen=True)
class _Running:
    check: Check
    process: Any
    started: float


class Runner:
    """Checks run side by side, as far as the card's memory and the cores allow."""

    def __init__(self, rig: Rig, seconds: float, logs: Path | None) -> None:
        self._rig = rig
        self._logs = logs
        self._started = time.monotonic()
        self._deadline = self._started + seconds
        self._running: list[_Running] = []
        self._statuses: list[str] = []
        self._gib = float("inf") if rig.cpu else torch.cuda.mem_get_info()[1] / GIB
        # A fork need not import torch again, but cannot use CUDA.
        self._context = multiprocessing.get_context(rig.sized("spawn", tiny="fork"))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each check would start a pool of compilers

    def run(self, checks: list[Check]) -> bool:
        """Print a line for each check as it ends. Return whether none failed."""
        waiting = []
        for check in checks:
            if reason := self._reason_to_skip(check):
                self._report(check, "skipped", 0, reason)
            else:
                waiting.append(check)
        try:
            while (waiting or self._running) and time.monotonic() < self._deadline:
                waiting = [check for check in waiting if not self._try_to_start(check)]
                wait([each.process.sentinel for each in self._running], self._deadline - time.monotonic())
                for each in [each for each in self._running if not each.process.is_alive()]:
                    self._finish(each)
        finally:
            for each in list(self._running):
                _kill(each.process.pid)
                self._finish(each)
        for check in waiting:
            self._report(check, "FAILED", 0, "no time was left to start it")
        counts = ", ".join(f"{self._statuses.count(status)} {status}" for status in sorted(set(self._statuses)))
        print(f"{counts}, in {time.monotonic() - self._started:.0f} s")
        return "FAILED" not in self._statuses

    def _reason_to_skip(self, check: Check) -> str | None:
        for package in check.needs:
            if find_spec(package) is None:
                return f"{package} is not installed"
        if check.gpu_only and self._rig.cpu:
            return "it needs a GPU"
        if check.gib > self._gib:
            return f"it needs {check.gib} GiB, and the card has {self._gib:.0f}"
        return None

    def _try_to_start(self, check: Check) -> bool:
        together = [check, *(each.check for each in self._running)]
        if self._running and not self._rig.cpu and any(each.alone for each in together):
            return False
        if sum(each.gib for each in together) > self._gib or len(together) > (os.cpu_count() or 1):
            return False
        process = self._context.Process(target=_run_check, args=(check, self._rig, self._output(check)))
        process.start()
        self._running.append(_Running(check, process, time.monotonic()))
        return True

    def _output(self, check: Check) -> Path:
        return self._rig.work / f"{check.name}.log"

    def _finish(self, running: _Running) -> None:
        check, process = running.check, running.process
        process.join()
        self._running.remove(running)
        output = self._output(check)
        output.touch()
        printed, result = output.read_text(errors="replace"), output.with_suffix(".result")
        if result.exists():
            said = result.read_text()
        elif time.monotonic() >= self._deadline:
            said = "it ran out of time"
        else:
            said = f"its process ended with status {process.exitcode}"
        status = "FAILED" if process.exitcode else "ok"
        self._report(check, status, time.monotonic() - running.started, said)
        if self._logs:
            self._logs.mkdir(parents=True, exist_ok=True)
            with (self._logs / "checks.log").open("a") as stream:
                stream.write(f"===== {check.name}: {status}\n{printed}\n")
        elif process.exitcode:
            print(*printed.splitlines()[-_SHOWN_LINES:], sep="\n", file=sys.stderr)

    def _report(self, check: Check, status: str, seconds: float, said: str) -> None:
        self._statuses.append(status)
        print(f"{status:8}{check.name:18}{seconds:4.0f} s  {said}", flush=True)


def _kill(pid: int) -> None:
    """End a check's process, and those that it started."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for each in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
