"""Ways out of an environment's call that never returns, so that it holds up neither the run nor its end."""

import asyncio
import atexit
import signal
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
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
    """Only the main thread can be interrupted, and only where the program leaves SIGALRM to us."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        return call()
    if (handler := signal.getsignal(signal.SIGALRM)) is signal.SIG_DFL:
        signal.signal(signal.SIGALRM, _ring)
    elif handler is not _ring:
        return call()
    try:
        signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8), _GRACE_SECONDS)
        return call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class Abandonable:
    """An environment's awaitable, as a task that can be ended even if it ignores cancellation."""

    def __init__(self, awaitable: Awaitable[Any], seconds: float) -> None:
        self._awaitable = awaitable
        self._seconds = seconds
        self._cancelled = False
        self.task = asyncio.ensure_future(self._contained())

    def cancel(self) -> bool:
        """It hears this cancellation, and has a moment to clear up. At the next one it is left behind."""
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
            try:
                waits_for = with_alarm(partial(steps.throw, thrown) if thrown else steps.__next__, self._seconds)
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
        threading.Thread(target=settle, args=(future, lambda: call(*arguments, **named)), daemon=True).start()
        return future


def settle(future: Future[T], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except (StopIteration, SystemExit) as error:  # a future cannot carry these
        future.set_exception(RuntimeError(repr(error)))
    except Exception as error:
        future.set_exception(error)


class _Strays:
    """An instance that was given up cannot end the processes it has started, so they are ended as Python exits."""

    def __init__(self) -> None:
        self._since = float("inf")

    def expect(self, since: float) -> None:
        if self._since == float("inf"):
            atexit.register(self._end)
        self._since = min(self._since, since)

    def _end(self) -> None:
        import psutil

        strays = []
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if child.create_time() >= self._since - _GRACE_SECONDS:  # the system's clock of births is coarse
                    child.terminate()
                    strays.append(child)
        for child in psutil.wait_procs(strays, timeout=_GRACE_SECONDS)[1]:
            with suppress(psutil.Error):
                child.kill()


strays = _Strays()
