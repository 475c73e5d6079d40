"""One live object of an environment's class, called with a timeout, its failures turned into faults."""

import asyncio
import errno
import inspect
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec

from agentr.envs.contract import Hooks
from agentr.envs.hangs import CancellableCall, Overdue, settle, with_alarm
from agentr.envs.registry import EnvSpec
from agentr.envs.strays import Children, starter
from agentr.envs.traits import Hook, defines, stderr_tail_of
from agentr.envs.working_folder import working_folder
from agentr.errors import AgentRError, EnvironmentFault, UsageError

log = logging.getLogger(__name__)
P = ParamSpec("P")
_FEWER = "Set pool.max_instances to a lower number, or raise the system's limit (ulimit)."


class _Worker:
    """A daemon thread of the instance's own: some libraries need one thread, and a hung call must not block exit."""

    def __init__(self, children: Children) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        try:
            threading.Thread(target=self._serve, args=(children,), daemon=True, name="agentr-env").start()
        except RuntimeError as error:
            raise AgentRError(f"The system allows no thread for one more environment instance. {_FEWER}") from error

    def submit(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # so that a queued close() still runs after its caller gives up
        self._calls.put((future, call))
        return asyncio.wrap_future(future)

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self, children: Children) -> None:
        starter.set(children)
        while item := self._calls.get():
            settle(*item)


class Instance:
    def __init__(self, spec: EnvSpec, timeout: float) -> None:
        self.spec = spec
        self.env: Any = None
        self.task: tuple[str, int] | None = None  # and the seed, of its latest reset
        self._timeout = timeout
        self._children = Children()
        self._worker = _Worker(self._children) if spec.traits.blocking else None
        self._interrupted = False

    async def open(self) -> None:
        def construct() -> None:
            try:
                self.env = self.spec.cls(**self.spec.options)
            except ValueError as error:
                raise UsageError(f"envs.{self.spec.name}: {error}") from error

        await self._run("__init__", construct)

    def has(self, hook: Hook) -> bool:
        return defines(self.env, hook)

    async def call(self, method: Callable[Concatenate[Any, P], object], *arguments: P.args, **named: P.kwargs) -> Any:
        """Call the object's own version of a method of `Environment` or `Hooks`. The result is not checked yet."""
        name = method.__name__
        return await self._run(name, lambda: getattr(self.env, name)(*arguments, **named))

    def abandon(self) -> None:
        """Tell the object that nobody will step its episode again."""
        if self.has(Hooks.abandon):
            try:
                self.env.abandon()
            except Exception as error:
                log.warning("%s.abandon() raised %s: %s", self.spec.name, type(error).__name__, error)

    async def close(self) -> None:
        """Close the object. Behind a call that has not returned, wait only briefly."""
        if self._interrupted:
            self._timeout = min(self._timeout, 1.0)
        try:
            await self._run("close", lambda: self.has(Hooks.close) and self.env.close())
        except asyncio.CancelledError:
            self._children.end_at_exit()
            raise
        finally:
            if self._worker:
                self._worker.stop()

    async def _run(self, method: str, call: Callable[[], Any]) -> Any:
        name, outer = f"{self.spec.name}.{method}()", starter.set(self._children)
        try:
            with working_folder:
                return await self._result(call)
        except AgentRError:
            raise
        except Overdue:
            self._interrupted = True
            self._children.end_at_exit()
            tail = stderr_tail_of(self.env)
            raise EnvironmentFault(
                f"{name} gave no answer in {self._timeout:g} s. If it is only slow, raise pool.timeout. {tail}".strip()
            ) from None
        except (Exception, SystemExit) as error:
            remedy = f". {_FEWER}" if _is_shortage(error) else ""
            raise EnvironmentFault(f"{name} raised {type(error).__name__}: {error}{remedy}") from error
        finally:
            starter.reset(outer)

    async def _result(self, call: Callable[[], Any]) -> Any:
        if self._worker:
            future = self._worker.submit(call)
            result = await self._within_timeout(future, future.cancel)
        else:
            result = self._on_the_loop(call)
        if inspect.isawaitable(result):
            awaited = CancellableCall(result, self._timeout)
            return await self._within_timeout(awaited.task, awaited.cancel)
        return result

    def _on_the_loop(self, call: Callable[[], Any]) -> Any:
        try:
            return with_alarm(call, self._timeout)
        except asyncio.CancelledError as error:  # ours could only arrive at an await
            raise RuntimeError(repr(error)) from error

    async def _within_timeout(self, future: asyncio.Future[Any], cancel: Callable[[], bool]) -> Any:
        try:
            await asyncio.wait([future], timeout=self._timeout)
        finally:
            late = cancel()
            self._interrupted |= late
        if late:
            raise Overdue
        if future.cancelled():  # not by us, so it must not read as Ctrl-C
            raise RuntimeError("CancelledError()")
        return future.result()


def _is_shortage(error: BaseException) -> bool:
    lacking = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
    return (
        isinstance(error, MemoryError) or getattr(error, "errno", None) in lacking or "start new thread" in str(error)
    )
