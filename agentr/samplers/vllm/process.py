"""Starting and ending vLLM's engine, which computes in child processes.

These variables are set unless the user has set them:

- `VLLM_LOGGING_LEVEL` = `ERROR`: set `INFO` to follow a start.
- `VLLM_LOGGING_STREAM` = `ext://sys.stderr`: standard output is for `--json`.
- `VLLM_WORKER_MULTIPROC_METHOD` = `spawn`: a fork after training can hang. A Python script therefore needs an `if
  __name__ == "__main__":` guard.
- `VLLM_HOST_IP` = `127.0.0.1`: set it yourself for an engine that spans machines.
- `VLLM_NO_USAGE_STATS` = `1`: no telemetry.
- `VLLM_CPU_NUM_OF_RESERVED_CPU` = `0`, on at most 4 cores: the CPU build would leave a core idle.
"""

import asyncio
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentr.errors import BackendError, UsageError
from agentr.processes import Watchdog

ENVIRONMENT = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork after the trainer has run can hang
}
FEW_CORES = 4


def load_platform() -> Any:
    """Import vLLM, with defaults for the variables that the user has not set, and say what it runs on."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    if (os.cpu_count() or 1) <= FEW_CORES or (sys.platform == "linux" and len(os.sched_getaffinity(0)) <= FEW_CORES):
        os.environ.setdefault("VLLM_CPU_NUM_OF_RESERVED_CPU", "0")  # the CPU build would keep a core idle
    try:
        from vllm.platforms import current_platform
        from vllm.v1.engine.async_llm import AsyncLLM  # noqa: F401  # slow, so not left to the event loop
    except ImportError as error:
        raise UsageError(
            f"--backend vllm cannot import vLLM ({error}). Install this project's `vllm` extra, or use "
            "--backend transformers."
        ) from error
    if not current_platform.device_type:
        raise UsageError("This build of vLLM finds no device to run on. Use --backend transformers.")
    return current_platform


def engine_arguments(values: dict[str, Any]) -> Any:
    from vllm import AsyncEngineArgs

    try:
        return AsyncEngineArgs(**values)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Bad setting in engine.vllm: {error}. The keys are vLLM's engine arguments.") from error


class EngineProcess:
    """One life of an engine. Blocking work runs in a thread, so that Ctrl-C is heard."""

    def __init__(self) -> None:
        self.llm: Any = None
        self._watchdog = Watchdog("agentr-vllm-")
        self.scratch = self._watchdog.scratch
        self._known = set(multiprocessing.active_children())
        self._children: list[multiprocessing.process.BaseProcess] = []
        self._busy: asyncio.Future[object] | None = None

    async def run(self, work: Callable[[], object]) -> None:
        """Do blocking work that `stop` will wait for, and adopt the engine's processes as they appear."""
        self._busy = asyncio.get_running_loop().run_in_executor(None, work)
        while not self._busy.done():
            await asyncio.wait([self._busy], timeout=0.05)
            self._adopt()
        self._busy.result()

    async def start(self, values: dict[str, Any]) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM

        def build() -> None:
            with _stdout_to_stderr():
                self.llm = AsyncLLM.from_engine_args(engine_arguments(values))

        try:
            await self.run(build)
        except UsageError:
            raise
        except Exception as error:
            raise BackendError(
                f"vLLM did not start: {' '.join(str(error).split())[:500]}\nIf memory ran out, lower sampling.context "
                "or --concurrency, or change engine.gpu_memory (on a CPU, engine.cache_gb). A Python script needs an "
                '`if __name__ == "__main__":` guard. VLLM_LOGGING_LEVEL=INFO shows more.'
            ) from error

    async def stop(self) -> None:
        try:
            while self._busy is not None and not self._busy.done():  # a start that was interrupted
                self._adopt()
                for child in self._children:
                    child.terminate()
                await asyncio.wait([self._busy], timeout=0.05)
            if self._busy is not None:
                self._busy.exception()  # reported by `run`, or caused just now
            if self.llm is not None:
                self.llm.shutdown()
        finally:
            self.llm = None
            self._watchdog.finish()

    def _adopt(self) -> None:
        for child in set(multiprocessing.active_children()) - self._known:
            self._known.add(child)
            if child.name.startswith(("EngineCore", "VLLM")) and child.pid:  # an environment may have children too
                self._children.append(child)
                self._watchdog.adopt(child.pid)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send standard output to standard error. Children inherit this, so that they cannot spoil `--json`."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
