"""The user's program, as a command or as a function: how one run of it starts, ends and gives its reward.

A function's episodes are threads of one separate process. When search leaves an episode, a command is stopped with all
its descendants, and a function's next call fails with HTTP 401. The program's variables hold no key of the actor, the
judge or the teacher.
"""

import asyncio
import itertools
import json
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from agentr.chat.calls import to_json
from agentr.dialects.base import Json
from agentr.envs.agent.endings import End, Raised, raised_in
from agentr.envs.agent.processes import KEY_VARIABLES, ChildProcess, tail_of
from agentr.errors import UsageError

MAX_TASK_BYTES = 128_000  # of a command's task, since Linux allows no longer variable
UNWIND_SECONDS = 10.0
_HOST = str(Path(__file__).with_name("host.py"))


class Running(NamedTuple):
    ended: asyncio.Future[End]
    stop: Callable[[], None]
    stderr_tail: Callable[[], str]
    gone: asyncio.Future[Any] | None = None  # if stopping it is sure to work: done once it has


class Program(Protocol):
    variables: dict[str, str]  # of its environment

    async def prepare(self) -> None: ...

    async def start(self, task: Json, key: str, seed: int) -> Running: ...

    async def close(self) -> None: ...


class _Processes:
    """They start in the folder where the command was given."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}
        self._folder = Path.cwd()
        self._live: set[ChildProcess] = set()

    async def _spawn(self, command: list[str], variables: dict[str, str], *descriptors: int) -> ChildProcess:
        # Shielded, since asyncio would kill the supervisor of a cancelled start, and so leave its program behind.
        starting = asyncio.ensure_future(
            ChildProcess.start(command, self.variables | variables, self._folder, descriptors)
        )
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            (await starting).stop()
            raise
        finally:
            if starting.done() and not starting.cancelled() and not starting.exception():
                self._live.add(child := starting.result())
                child.ended.add_done_callback(lambda _: self._live.discard(child))

    async def close(self) -> None:
        for child in self._live:
            child.stop()
        if self._live:
            await asyncio.wait([child.ended for child in self._live])


class Command(_Processes):
    def __init__(self, command: Any) -> None:
        super().__init__()
        try:
            words = shlex.split(command) if isinstance(command, str) else command
        except ValueError as error:
            raise ValueError(f"command cannot be split into words ({error}). Give it as a list.") from None
        if not (isinstance(words, list) and words and all(isinstance(word, str | int | float) for word in words)):
            raise ValueError('command must be a command line or a list, such as "python agent.py".')
        self._words = [os.path.expanduser(words[0]), *map(str, words[1:])]  # noqa: PTH111  (a Path would drop ./)
        if shutil.which(self._words[0]) is None:
            raise ValueError(f"command: there is no program {self._words[0]!r}. It is run without a shell.")

    async def prepare(self) -> None:
        """There is nothing to load."""

    async def start(self, task: Json, key: str, seed: int) -> Running:
        given = dict.fromkeys(KEY_VARIABLES, key) | {"AGENTR_TASK": to_json(task), "AGENTR_SEED": str(seed)}
        child = await self._spawn(self._words, given)
        ended: asyncio.Future[End] = asyncio.get_running_loop().create_future()

        def finish(status: asyncio.Future[int]) -> None:
            end = End(child.last_line)
            if status.result():
                end = end._replace(crash=f"exited with status {status.result()}", raised=raised_in(child.stderr))
            ended.set_result(end)

        child.ended.add_done_callback(finish)
        return Running(ended, child.stop, lambda: child.stderr_tail, ended)


class _Host:
    """One process that runs the function. A thread cannot be killed, so a host with a hung one is retired."""

    def __init__(self, child: ChildProcess, lines: asyncio.StreamReader, channel: asyncio.StreamWriter) -> None:
        self.child = child
        self.retired = False
        self.ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._channel = channel
        self._numbers = itertools.count()
        self._unfinished: dict[int, asyncio.Future[End]] = {}
        self._wanted: set[int] = set()
        self.listening = asyncio.create_task(self._listen(lines))

    def start(self, arguments: Json) -> Running:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        self._unfinished[number] = ended = loop.create_future()
        self._wanted.add(number)
        self._channel.write(json.dumps(arguments | {"id": number}).encode() + b"\n")

        def stop() -> None:
            """Its next model call fails, which ends any function that does not hang."""
            self._wanted.discard(number)
            if not ended.done():
                timer = loop.call_later(UNWIND_SECONDS, self._retire)
                ended.add_done_callback(lambda _: timer.cancel())
            if self.retired:
                self._retire()

        return Running(ended, stop, lambda: self.child.stderr_tail)

    def _retire(self) -> None:
        self.retired = True
        if not self._wanted:
            self.child.stop()

    async def _listen(self, lines: asyncio.StreamReader) -> None:
        try:
            while (line := await lines.readline()).endswith(b"\n"):
                said = json.loads(line)
                if "ready" in said:
                    self.ready.set_result(True)
                else:
                    crash = f"raised: {tail_of(said['error'])}" if "error" in said else ""
                    end = End(said.get("said", ""), crash, Raised(*said.get("raised", ())))
                    self._unfinished.pop(said["id"]).set_result(end)
        except (ConnectionError, ValueError):
            self.child.stop()
        finally:
            self.retired = True
            self._channel.close()
        status = await asyncio.shield(self.child.ended)
        if not self.ready.done():
            self.ready.set_result(False)
        for ended in self._unfinished.values():
            ended.set_result(End("", f"ended its process with status {status}"))


class Function(_Processes):
    def __init__(self, reference: Any) -> None:
        super().__init__()
        self._reference = reference
        source, _, self._name = str(reference).rpartition(":")
        if not source or not self._name.isidentifier():
            raise ValueError(f"function must be file.py:name or module:name, not {reference!r}.")
        self._source = str(Path(source).expanduser().resolve()) if source.endswith(".py") else source
        if source.endswith(".py") and not Path(self._source).is_file():
            raise ValueError(f"function: there is no file {self._source}.")
        self._hosts: list[_Host] = []
        self._starting = asyncio.Lock()

    async def prepare(self) -> None:
        await self._host()

    async def start(self, task: Json, key: str, seed: int) -> Running:
        host = await self._host()
        return host.start({"task": task, "base_url": self.variables["OPENAI_BASE_URL"], "api_key": key, "seed": seed})

    async def close(self) -> None:
        await super().close()
        await asyncio.gather(*(host.listening for host in self._hosts))

    async def _host(self) -> _Host:
        async with self._starting:
            if not self._hosts or self._hosts[-1].retired:
                self._hosts = [*(host for host in self._hosts if not host.listening.done()), await self._new_host()]
        host = self._hosts[-1]
        if not await asyncio.shield(host.ready):
            raise UsageError(f"envs.agent.function: {self._reference} cannot be loaded. {host.child.stderr_tail}")
        return host

    async def _new_host(self) -> _Host:
        ours, theirs = socket.socketpair()
        with theirs:
            lines, channel = await asyncio.open_connection(sock=ours, limit=2**26)
            command = [sys.executable, "-P", _HOST, str(theirs.fileno()), self._source, self._name]
            # A client that is made on import needs some key, and the endpoint tells it which to use.
            given = dict.fromkeys(KEY_VARIABLES, "use-the-api_key-argument") | {"PYTHONPATH": os.pathsep.join(sys.path)}
            try:
                return _Host(await self._spawn(command, given, theirs.fileno()), lines, channel)
            except BaseException:
                channel.close()
                raise
