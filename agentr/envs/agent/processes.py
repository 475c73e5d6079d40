"""A process that cannot outlive its owner, with the end of what it has written."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from agentr.files import sanitize
from agentr.processes import supervised

MAX_LINE_BYTES = 1_000_000
_SHOWN_CHARACTERS = 1500
KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY")  # each is given the episode's key
_OTHER_CREDENTIALS = ("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN")  # a client would send these in its place


class ChildProcess(asyncio.SubprocessProtocol):
    """Make one with `start`. `ended` gives its status once all its descendants have gone too."""

    def __init__(self) -> None:
        self.ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._tails = {1: bytearray(), 2: bytearray()}

    @classmethod
    async def start(
        cls, command: Sequence[str], variables: Mapping[str, str], folder: Path, descriptors: Sequence[int] = ()
    ) -> Self:
        # Its own session keeps Ctrl-C from it, so an interrupted episode is never taken for a crash.
        _, process = await asyncio.get_running_loop().subprocess_exec(
            cls,
            *supervised(command),
            stdin=subprocess.DEVNULL,
            env=variables,
            cwd=folder,
            start_new_session=True,
            pass_fds=descriptors,
        )
        return process

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.SubprocessTransport = transport

    def pipe_data_received(self, descriptor: int, data: bytes) -> None:
        tail = self._tails[descriptor]
        tail += data
        del tail[:-MAX_LINE_BYTES]

    def process_exited(self) -> None:
        # Off Linux, a descendant that has left the process group may still hold the pipes.
        asyncio.get_running_loop().call_later(2.0, self._transport.close)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport.close()
        self.ended.set_result(self._transport.get_returncode() or 0)

    def stop(self) -> None:
        if self._transport.get_returncode() is None:
            with suppress(ProcessLookupError):  # the transport's terminate() could reap it behind asyncio's back
                os.kill(self._transport.get_pid(), signal.SIGTERM)

    @property
    def last_line(self) -> str:
        lines = self._tails[1].decode(errors="replace").strip().split("\n")
        return lines[-1].strip().lstrip("\ufeff")

    @property
    def stderr(self) -> str:
        return self._tails[2].decode(errors="replace")

    @property
    def stderr_tail(self) -> str:
        said = tail_of(self.stderr)
        return f"Its standard error ends: {said}" if said else "It wrote nothing to standard error."


def tail_of(text: str) -> str:
    text = sanitize(text).strip()
    return text if len(text) <= _SHOWN_CHARACTERS else f"...{text[-_SHOWN_CHARACTERS:]}"


def program_variables(withheld: Sequence[str], url: str) -> dict[str, str]:
    """Return our own variables, without the keys of providers or those in `withheld`, under whatever name."""
    withheld = [*withheld, *KEY_VARIABLES, *_OTHER_CREDENTIALS]
    keys = [key for name in withheld if len(key := os.environ.get(name, "").strip()) >= 8]  # not a stand-in like EMPTY
    variables = {
        name: value for name, value in os.environ.items() if name not in withheld and value.strip() not in keys
    }
    direct = ",".join(filter(None, (variables.get("no_proxy") or variables.get("NO_PROXY"), "127.0.0.1")))
    if direct.startswith("*,"):
        direct = "*"
    defaults = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # it would upload every episode, under a key that is not OpenAI's
    ours = {"OPENAI_BASE_URL": url, "OPENAI_API_BASE": url, "NO_PROXY": direct, "no_proxy": direct}
    ours |= dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "AZURE_OPENAI_ENDPOINT"), url.removesuffix("/v1"))
    return defaults | variables | ours
