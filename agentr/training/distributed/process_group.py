"""Calls from process 0 to the others, and one end for them all.

Calls go over sockets, not collectives: a process can wait on one for days without a timeout or a busy GPU, and
it closes when the process at its other end dies. Bytes on it are a call or its answer; text is a notice.
"""

import asyncio
import os
import pickle
import secrets
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, NoReturn

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from agentr.errors import AgentRError
from agentr.training.distributed.rank import RankInfo

_RENDEZVOUS_SECONDS = 600
_HANDSHAKE_SECONDS = 10
_CLOSING_SECONDS = 20  # the launcher kills after 30
_CAUSE_SECONDS = 0.5  # for which an error waits, in case it only follows from another process's end
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 12}  # a machine may vanish without a word
_DONE, _STOPPED = "done", "stopped"
_AGAIN = "Run the same command to carry on."


def _open_store(info: RankInfo) -> Store:
    serves = info.rank == 0 and not info.launcher_has_store
    timeout = timedelta(seconds=_RENDEZVOUS_SECONDS)
    store = TCPStore(info.host, info.port, is_master=serves, timeout=timeout, wait_for_workers=False)
    return PrefixStore(f"agentr/{info.attempt}", store)


@contextmanager
def _rendezvous(info: RankInfo) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise AgentRError(
            f"The {info.world_size} processes could not meet at {info.host}: {_first_line(error)} Check that the "
            "launcher runs on every machine, and that no firewall stands between them."
        ) from error


def _link(channel: socket.socket) -> Connection:
    channel.settimeout(None)
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            channel.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(channel.detach())


def _first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:500].rstrip(".") + "."


def _orphaned(info: RankInfo) -> bool:
    return info.launcher not in (None, os.getppid())


def _exit_now(status: int, message: str = "") -> NoReturn:
    """At once: the main thread, or torch's own clearing up, may be waiting for a process that is gone."""
    with suppress(OSError):
        print(message, end="\n" if message else "", file=sys.stderr, flush=True)
    os._exit(status)


class Leader:
    def __init__(self, info: RankInfo) -> None:
        self.info = info
        with _rendezvous(info):
            self.store = _open_store(info)
            self._links = self._accept()
        self._answers: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._failure = ""  # of another process
        self._failed = threading.Event()
        self._calling = self._cut_off = self._stopping = self._ended = False

    @property
    def intact(self) -> bool:
        """Every process is there, and waits for the next call."""
        return not (self._failure or self._cut_off)

    def _accept(self) -> dict[Connection, int]:
        info, token = self.info, secrets.token_hex(16)
        if info.local_world_size == info.world_size:
            server = socket.create_server(("127.0.0.1", 0))
        elif socket.has_dualstack_ipv6():
            server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            server = socket.create_server(("", 0))
        awaited = {f"{token} {rank}\n".encode(): rank for rank in range(1, info.world_size)}
        links = {}
        with server:
            server.settimeout(_RENDEZVOUS_SECONDS)
            self.store.set("address", f"{server.getsockname()[1]} {token}")
            while awaited:
                with server.accept()[0] as channel, suppress(OSError):
                    channel.settimeout(_HANDSHAKE_SECONDS)
                    with channel.makefile("rb") as lines:
                        handshake = lines.readline(100)
                    if handshake in awaited:
                        link = _link(channel)
                        links[link] = awaited.pop(handshake)
        return links

    def call_all(self, worker: object, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call a method in every process, here on `worker`. Arguments and results are in the order of the ranks."""
        if not self.intact:
            self._stopping = True
            raise AgentRError(self._failure or f"An earlier call to the other processes was cut off. {_AGAIN}")
        self._calling = self._cut_off = True
        try:
            for link, rank in self._links.items():
                link.send(pickle.dumps((method, arguments[rank])))
            results = {0: getattr(worker, method)(*arguments[0])}
            while len(results) < self.info.world_size and (answer := self._answers.get()):
                results[answer[0]] = pickle.loads(answer[1])
        except (OSError, RuntimeError):  # which is also how a collective says that another process has gone
            if not self._failed.wait(4 * _CAUSE_SECONDS):
                raise
        finally:
            self._stopping |= bool(self._failure)
            self._calling = False
        if self._failure:
            raise AgentRError(self._failure)
        self._cut_off = False
        return [results[rank] for rank in range(self.info.world_size)]

    @contextmanager
    def leading(self) -> Iterator[None]:
        """If another process fails, the block is interrupted as by SIGTERM, and that failure is raised."""
        terminate = signal.getsignal(signal.SIGTERM)

        def terminate_once(number: int, frame: Any) -> None:
            # The launcher sends one too, and a second would cut the clearing up short. A call raises by itself.
            if not self._stopping and not (self._failure and self._calling):
                self._stopping = True
                (terminate if callable(terminate) else signal.default_int_handler)(number, frame)

        signal.signal(signal.SIGTERM, terminate_once)
        threading.Thread(target=self._watch, name="process-group", daemon=True).start()
        notice = _STOPPED
        try:
            yield
            notice = _DONE
        except (KeyboardInterrupt, asyncio.CancelledError):
            if self._failure:
                raise AgentRError(self._failure) from None
            raise
        finally:
            self._stopping = self._ended = True
            if not self.intact:  # torch may wait at exit for a collective that will never finish
                signal.alarm(_CLOSING_SECONDS)
            for link in self._links:
                with suppress(OSError):
                    link.send(notice)

    def _watch(self) -> None:
        failure = self._first_failure()
        if self._ended:
            return
        self._failure = failure
        self._failed.set()
        self._answers.put(None)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_CLOSING_SECONDS)
        if not self._ended:
            _exit_now(1, f"Error: {failure}")

    def _first_failure(self) -> str:
        """Passes on answers until then."""
        while not _orphaned(self.info):
            ready = wait(list(self._links), timeout=1)
            for link, rank in self._links.items():
                if link not in ready:
                    continue
                try:
                    message = link.recv()
                except (EOFError, OSError):
                    return f"Process {rank} was killed or cut off, perhaps for lack of memory. {_AGAIN}"
                if isinstance(message, str):
                    return f"Process {rank} failed: {message}"
                self._answers.put((rank, message))
        return f"The launcher was killed. {_AGAIN}"


class Follower:
    def __init__(self, info: RankInfo) -> None:
        self._info = info
        with _rendezvous(info):
            self.store = _open_store(info)
            port, token = self.store.get("address").decode().split()
            host = "127.0.0.1" if info.local_world_size == info.world_size else info.host
            with socket.create_connection((host, int(port)), _RENDEZVOUS_SECONDS) as channel:
                channel.sendall(f"{token} {info.rank}\n".encode())
                self._link = _link(channel)
        # The launcher signals every process. Process 0 needs the others for the step that it is in, then ends them.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        self._calls: SimpleQueue[bytes] = SimpleQueue()
        self._stopped = False
        threading.Thread(target=self._listen, name="process-group", daemon=True).start()

    def serve(self, worker: object) -> NoReturn:
        try:
            while True:
                method, arguments = pickle.loads(self._calls.get())
                self._link.send(pickle.dumps(getattr(worker, method)(*arguments)))
        except AgentRError as error:
            reason = str(error)
        except Exception as error:
            time.sleep(_CAUSE_SECONDS)
            if not self._stopped:
                traceback.print_exc()
            reason = f"{type(error).__name__}: {_first_line(error)} Fix that, and run the same command to carry on."
        with suppress(OSError):
            self._link.send(reason)
        _exit_now(1)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while not _orphaned(self._info):
                if not self._link.poll(1):
                    continue
                message = self._link.recv()
                if isinstance(message, bytes):
                    self._calls.put(message)
                elif message == _DONE:
                    _exit_now(0)
                else:  # stay until process 0 has said why: the launcher ends it as soon as another fails
                    self._stopped = True
        lost = f"Error: Process {self._info.rank} stops, since process 0 or the launcher has gone. {_AGAIN}"
        _exit_now(1, "" if self._stopped else lost)
