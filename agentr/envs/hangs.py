"""Ways out of an environment's call that never returns, so that it holds up neither the run nor its end.

Processes that such a call started with `subprocess` or `asyncio` are ended when Python exits.

A call that holds the event loop (`blocking = False`, or a blocking call in an `async` method) is interrupted by
SIGALRM. That cannot work in a notebook, on Windows, or inside C code that never returns to Python.
"""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_GRACE_SECONDS = 1.0
_in_environment = ContextVar("in_environment", default=False)
_prepared_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


class Overdue(BaseException):
    """Raised inside a call that holds the event loop. It is no `Exception`, so that the environment lets it pass."""


def _ring(number: int, frame: object) -> None:
    raise Overdue


def with_alarm(call: Callable[[], T], seconds: float) -> T:
    """Run `call`, and raise `Overdue` in it after `seconds`, if this is the main thread and nobody uses SIGALRM."""
    if (
        threading.current_thread() is not threading.main_thread()
        or not hasattr(signal, "setitimer")
        or signal.getsignal(signal.SIGALRM) is not signal.SIG_DFL
        or signal.getitimer(signal.ITIMER_REAL)[0]
    ):
        return call()
    signal.signal(signal.SIGALRM, _ring)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8), _GRACE_SECONDS)
            return call()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


class CancellableCall:
    """An environment's awaitable, as a task that can be ended even if it ignores cancellation."""

    def __init__(self, awaitable: Awaitable[Any], seconds: float) -> None:
        self._awaitable = awaitable
        self._seconds = seconds
        self._cancelled = False
        self.task = asyncio.ensure_future(self._contained())

    def cancel(self) -> bool:
        """Cancel it, and leave it behind if it has not cleared up after a moment. Returns whether it was running."""
        if late := self.task.cancel():
            self.task.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody else will ask
            self.task.get_loop().call_later(_GRACE_SECONDS, self.task.cancel)
            self._cancelled = True
        return late

    async def _contained(self) -> Any:
        try:
            return await self
        except SystemExit as error:  # from a task, it would end the whole command, perhaps with status 0
            raise RuntimeError(repr(error)) from error

    def __await__(self) -> Generator[Any, None, Any]:
        loop, heard = asyncio.get_running_loop(), False
        if loop not in _prepared_loops:
            _prepared_loops.add(loop)
            loop.set_default_executor(_Executor())
        _in_environment.set(True)
        steps = self._awaitable.__await__()
        thrown: BaseException | None = None
        while True:
            resume = partial(steps.throw, thrown) if thrown else steps.__next__
            try:
                waits_for = with_alarm(resume, self._seconds)
            except StopIteration as end:
                return end.value
            try:
                thrown = None
                yield waits_for
            except asyncio.CancelledError as cancelled:
                if heard:
                    raise
                thrown, heard = cancelled, self._cancelled  # its own timeouts cancel it too
            except Exception as error:
                thrown = error


class _Executor(ThreadPoolExecutor):
    """Gives an environment's `asyncio.to_thread` a daemon thread. Python waits for a pool's threads as it ends."""

    def submit(self, call: Callable[..., T], /, *arguments: Any, **named: Any) -> Future[T]:
        if not _in_environment.get():
            return super().submit(call, *arguments, **named)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        work = partial(copy_context().run, call, *arguments, **named)
        threading.Thread(target=settle, args=(future, work), daemon=True).start()
        return future


def settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        # A future cannot carry the others, or would pass them off as the end of the whole command.
        if not isinstance(error, Exception) or isinstance(error, StopIteration | CancelledError):
            error = RuntimeError(repr(error))
        future.set_exception(error)
