"""One live object of an environment's class, called with a timeout, its failures turned into faults."""

import asyncio
import inspect
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from agentr.envs.hangs import Abandonable, Overdue, settle, strays, with_alarm
from agentr.envs.registry import EnvSpec
from agentr.errors import AgentRError, EnvironmentFault, UsageError


class _Worker:
    """A daemon thread of the instance's own: some libraries need one thread, and a hung call must not block exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True, name="agentr-env").start()

    def submit(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # so that a queued close() still runs after its caller gives up
        self._calls.put((future, call))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            settle(*item)


class Instance:
    def __init__(self, spec: EnvSpec, timeout: float) -> None:
        self.spec = spec
        self.env: Any = None
        self._timeout = timeout
        self._worker = _Worker() if getattr(spec.cls, "blocking", True) else None
        self._interrupted = False
        self._born = time.time()

    async def open(self) -> None:
        def construct() -> None:
            try:
                self.env = self.spec.cls(**self.spec.options)
            except ValueError as error:
                raise UsageError(f"envs.{self.spec.name}: {error}") from error

        await self._run("__init__", construct)

    def has(self, method: str) -> bool:
        return callable(getattr(self.env, method, None))

    async def call(self, method: str, *arguments: Any) -> Any:
        return await self._run(method, lambda: getattr(self.env, method)(*arguments))

    async def close(self) -> None:
        """Close the object. Behind a call that has not returned, wait only briefly."""
        if self._interrupted:
            self._timeout = min(self._timeout, 1.0)
        try:
            await self._run("close", lambda: self.env.close() if self.has("close") else None)
        except asyncio.CancelledError:
            strays.expect(self._born)
            raise
        finally:
            if self._worker:
                self._worker.stop()

    async def _run(self, method: str, call: Callable[[], Any]) -> Any:
        try:
            if self._worker:
                future = self._worker.submit(call)
                result = await self._within_timeout(future, future.cancel)
            else:
                result = with_alarm(call, self._timeout)
            if inspect.isawaitable(result):
                awaited = Abandonable(result, self._timeout)
                return await self._within_timeout(awaited.task, awaited.cancel)
            return result
        except AgentRError:
            raise
        except Overdue:
            self._interrupted = True
            strays.expect(self._born)
            raise EnvironmentFault(
                f"{self.spec.name}.{method}() gave no answer in {self._timeout:g} s. If it is only slow, "
                "raise pool.timeout."
            ) from None
        except (Exception, SystemExit) as error:
            raise EnvironmentFault(f"{self.spec.name}.{method}() raised {type(error).__name__}: {error}") from error

    async def _within_timeout(self, future: asyncio.Future[Any], cancel: Callable[[], bool]) -> Any:
        try:
            await asyncio.wait([future], timeout=self._timeout)
        finally:
            late = cancel()
            self._interrupted |= late
        if late:
            raise Overdue
        return future.result()
