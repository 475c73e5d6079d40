"""HTTP to one AgentGym server, and the record of which of its handles this process holds."""

import http.client
import threading
from collections import defaultdict
from contextlib import closing
from typing import Any

import orjson

from agentr.envs.adapters.options import MAX_REPLY_BYTES, checked_url
from agentr.errors import EnvironmentFault


class ServerError(EnvironmentFault):
    """The server answered with an error, so it is no longer working on the request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class NoAnswer(EnvironmentFault):
    """The request may or may not have been carried out, and may still be running."""


class Handles:
    """What all instances that use one server must agree on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.resetting = threading.Lock()
        # A restarted server counts from 0 again, so a number may be given out while an instance still holds it.
        self.holders: dict[int, object] = {}
        self.spare: list[int] = []  # handles that the server has no way to close

    def held_by(self, handle: int, holder: object) -> bool:
        return self.holders.get(handle) is holder

    def take_spare(self, holder: object) -> int | None:
        with self.lock:
            if not self.spare:
                return None
            handle = self.spare.pop()
            self.holders[handle] = holder
            return handle

    def claim(self, handle: int, holder: object) -> None:
        with self.lock:
            self.holders[handle] = holder
            if handle in self.spare:
                self.spare.remove(handle)

    def release(self, handle: int, holder: object, *, reusable: bool) -> None:
        with self.lock:
            if self.held_by(handle, holder):
                del self.holders[handle]
                if reusable:
                    self.spare.append(handle)


_HANDLES: defaultdict[str, Handles] = defaultdict(Handles)
_HANDLES_LOCK = threading.Lock()


class Server:
    """Each request has its own connection, as the servers drop one after an error, and none is sent twice."""

    def __init__(self, url: str, timeout: float) -> None:
        self._address = checked_url(url, ("http", "https"))
        self._timeout = timeout
        self.url = self._address.geturl()
        with _HANDLES_LOCK:
            self.handles = _HANDLES[self.url]

    def get(self, path: str) -> Any:
        return self._request("GET", path, None)

    def post(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return self._request("POST", path, body)

    def _request(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        place = f"{method} {self.url}{path}"
        connect = http.client.HTTPSConnection if self._address.scheme == "https" else http.client.HTTPConnection
        payload, headers = None, {}
        if body is not None:
            payload, headers = orjson.dumps(body), {"Content-Type": "application/json"}
        try:
            with closing(connect(self._address.netloc, timeout=self._timeout)) as connection:
                connection.request(method, self._address.path + path, payload, headers)
                with connection.getresponse() as response:
                    status, content = response.status, response.read(MAX_REPLY_BYTES + 1)
        except TimeoutError:
            raise NoAnswer(
                f"{place} gave no answer in {self._timeout:g} s. If it is only slow, raise envs.agentgym.timeout."
            ) from None
        except (OSError, http.client.HTTPException) as error:
            raise NoAnswer(f"{place} failed: {str(error)[:200]}. Check that the AgentGym server runs there.") from None
        if len(content) > MAX_REPLY_BYTES:
            raise ServerError(f"{place} gave more than {MAX_REPLY_BYTES:,} bytes.", status)
        shown = content[:200].decode(errors="replace")
        if status != 200:
            raise ServerError(f"{place} gave HTTP {status}: {shown!r}. See the server's log.", status)
        try:
            reply = orjson.loads(content)
        except orjson.JSONDecodeError:
            raise ServerError(f"{place} gave {shown!r}, not JSON. Is it an AgentGym server?", status) from None
        if isinstance(reply, dict) and "error" in reply:
            raise ServerError(f"{place} gave the error {str(reply['error'])[:300]!r}.", status)
        return reply
