"""An OpenEnv server as an environment: one WebSocket an instance. Its HTTP /reset and /step keep no state.

An action that fails the server's validation is refused, with the reason. Any other error is a fault.
"""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import aiohttp
import orjson

from agentr.envs.adapters.options import (
    INSTRUCTIONS,
    MAX_INSTANCES,
    MAX_REPLY_BYTES,
    Ids,
    Splits,
    checked_url,
    seed_task,
)
from agentr.envs.options import number_range, whole
from agentr.errors import EnvironmentFault, UsageError
from agentr.types import Step

_CLOSE_SECONDS = 5
_BOOKKEEPING = ("metadata", "reward", "done")  # on every action or observation; metadata often holds ids and times


class _Socket:
    """It reads all the time: aiohttp answers pings only while it reads, and the server drops a silent client."""

    def __init__(self, socket: "aiohttp.ClientWebSocketResponse[Any]") -> None:
        self._socket = socket
        self._replies: asyncio.Queue[str | None] = asyncio.Queue()
        self._reader = asyncio.create_task(self._read())

    @property
    def ended(self) -> bool:
        return self._reader.done()

    async def ask(self, message: dict[str, Any]) -> str | None:
        """The reply, or None if the server hung up."""
        with suppress(aiohttp.ClientError, ConnectionError):  # a server that hung up may have said why
            await self._socket.send_str(json.dumps(message))
        if self.ended and self._replies.empty():
            return None
        return await self._replies.get()

    async def close(self) -> None:
        try:
            # The server hangs up once it has freed the session. Until then it would turn the next one away.
            with suppress(aiohttp.ClientError, ConnectionError):
                await self._socket.send_str('{"type": "close"}')
                await asyncio.wait([self._reader], timeout=_CLOSE_SECONDS)
        finally:
            self._reader.cancel()

    async def _read(self) -> None:
        try:
            with suppress(aiohttp.ClientError, ConnectionError):
                while (message := await self._socket.receive()).type is aiohttp.WSMsgType.TEXT:
                    self._replies.put_nowait(message.data)
        finally:
            self._replies.put_nowait(None)


class OpenEnv:
    """An OpenEnv server.

    Args:
        url: This is its address (`http`, `https`, `ws` or `wss`), without credentials.
        sessions: So many sessions may be open at once. The server's `max_concurrent_envs` must allow them.
        action_field: This field gets the action: by default the only one, or the only required one. With none, the
            actor writes a JSON object, and the first observation lists the fields.
        observation_field: This field is shown, in place of all but `metadata`. Set it if another field changes between
            replays.
        instructions: This is the system prompt, by default just the form of a reply. Describe the task here if the
            server does not.
        reward_range: These are the lowest and the highest sum of rewards.
        train: These are the training ids, as ranges such as `"0-99,120"` or as a file.
        test: These are the test ids, likewise.
    """

    blocking = False

    def __init__(
        self,
        url: str,
        sessions: int = 1,
        action_field: str | None = None,
        observation_field: str | None = None,
        instructions: str = INSTRUCTIONS,
        reward_range: Sequence[float] = (0.0, 1.0),
        train: Ids | None = None,
        test: Ids | None = None,
    ) -> None:
        address = checked_url(url, ("http", "https", "ws", "wss"))
        scheme = address.scheme.replace("ws", "http")
        self._url = address._replace(scheme=scheme, path=address.path.removesuffix("/ws")).geturl()
        self._action_field = action_field
        self._observation_field = observation_field
        self._splits = Splits(train, test)
        self.max_instances = whole("sessions", sessions, 1, MAX_INSTANCES)
        self.reward_range = number_range("reward_range", reward_range)
        self.instructions = instructions
        self._fields: dict[str, Any] | None = None  # the JSON schema of each field of an action
        self._client: aiohttp.ClientSession | None = None
        self._socket: _Socket | None = None

    async def tasks(self, split: str) -> list[str]:
        await self._read_schema()  # so that a wrong address or field shows before a model loads
        return self._splits.tasks(split)

    def resolve_task(self, task: str) -> str:
        return seed_task(task)

    async def reset(self, task: str, seed: int) -> str:
        """OpenEnv has one seed for the layout and the noise. The task is that seed, so `seed` is not used."""
        fields = await self._read_schema()
        if self._socket is None or self._socket.ended:
            try:
                opened = await self._session().ws_connect(f"{self._url}/ws", max_msg_size=MAX_REPLY_BYTES)
            except aiohttp.ClientError as error:
                raise self._unreachable(error) from None
            self._socket = _Socket(opened)
        text = self._step_from(await self._exchange("reset", {"seed": int(seed_task(task))})).observation
        if self._action_field is not None:
            return text
        return f"{text}\n\nWrite each action as a JSON object on one line, with these fields: {_compact(fields)}"

    async def step(self, action: str) -> Step:
        fields = self._action_from(action)
        if fields is None:
            return Step("The action must be one JSON object.", 0.0, False, valid=False)
        reply = await self._exchange("step", fields)
        match reply:
            case {"type": "error", "data": {"code": "VALIDATION_ERROR", "errors": [*errors]}} if _blames_action(
                errors, [*fields, *(self._fields or ())]
            ):
                reasons = "; ".join(f"{error['loc'][0]}: {error.get('msg')}" for error in errors)
                return Step(f"Invalid action. {reasons}", 0.0, False, valid=False)
        return self._step_from(reply)

    async def close(self) -> None:
        socket, client, self._socket, self._client = self._socket, self._client, None, None
        try:
            if socket is not None:
                await socket.close()
        finally:
            if client is not None:
                await client.close()

    def _session(self) -> aiohttp.ClientSession:
        if self._client is None:
            self._client = aiohttp.ClientSession()
        return self._client

    async def _read_schema(self) -> dict[str, Any]:
        if self._fields is not None:
            return self._fields
        try:
            async with self._session().get(f"{self._url}/schema", allow_redirects=False) as response:
                content = bytearray()
                while len(content) <= MAX_REPLY_BYTES and (chunk := await response.content.readany()):
                    content += chunk
        except aiohttp.ClientError as error:
            raise self._unreachable(error) from None
        match _parsed(bytes(content)):
            case {"action": dict(schema)} if response.status == 200:
                fields = {name: kind for name, kind in schema.get("properties", {}).items() if name != "metadata"}
            case _:
                raise EnvironmentFault(
                    f"{self._url}/schema gave HTTP {response.status} and no action schema. Is it an OpenEnv server?"
                )
        if self._action_field is None:
            candidates = schema.get("required") or list(fields)
            if len(candidates) == 1:
                self._action_field = candidates[0]
        elif self._action_field not in fields:
            raise UsageError(f"action_field is {self._action_field!r}. Choose from the server's: {', '.join(fields)}.")
        self._fields = fields
        return fields

    def _action_from(self, action: str) -> dict[str, Any] | None:
        value = _parsed(action)
        if self._action_field is None:
            return value if isinstance(value, dict) else None
        kind = (self._fields or {}).get(self._action_field, {})
        is_text = any(choice.get("type") == "string" for choice in kind.get("anyOf", [kind]))
        if is_text or value is None:
            value = action
        return {self._action_field: value}

    async def _exchange(self, kind: str, data: dict[str, Any]) -> Any:
        if self._socket is None:
            raise EnvironmentFault("The OpenEnv client has no episode. Call reset() first.")
        reply = await self._socket.ask({"type": kind, "data": data})
        if reply is None:
            raise EnvironmentFault(f"{self._url} closed the connection during {kind}. See the server's log.")
        return _parsed(reply)

    def _step_from(self, reply: Any) -> Step:
        match reply:
            case {"type": "observation", "data": {"observation": dict(observation)} as data}:
                reward = data.get("reward")
                return Step(self._text(observation), 0.0 if reward is None else reward, bool(data.get("done")))
            case {"type": "error", "data": {"code": "CAPACITY_REACHED"} as data}:
                raise EnvironmentFault(
                    f"{self._url} is full (it allows {data.get('max_sessions')} sessions). "
                    "Lower envs.openenv.sessions, or raise the server's max_concurrent_envs."
                )
            case {"type": "error", "data": dict(data)}:
                raise EnvironmentFault(f"{self._url} gave {data.get('code')}: {str(data.get('message'))[:300]!r}")
        raise EnvironmentFault(f"{self._url} gave neither an observation nor an error: {str(reply)[:200]}")

    def _text(self, observation: dict[str, Any]) -> str:
        if self._observation_field is not None:
            if self._observation_field not in observation:
                raise UsageError(
                    f"observation_field is {self._observation_field!r}. "
                    f"Choose from the server's: {', '.join(observation)}."
                )
            return _compact(observation[self._observation_field])
        shown = {name: _compact(value) for name, value in observation.items() if name not in _BOOKKEEPING}
        if len(shown) == 1:
            return next(iter(shown.values()))
        return "\n".join(f"{name}: {value}" for name, value in shown.items())

    def _unreachable(self, error: Exception) -> EnvironmentFault:
        return EnvironmentFault(f"Cannot reach {self._url}: {error}. Check that the OpenEnv server runs there.")


def _blames_action(errors: list[Any], action_fields: list[str]) -> bool:
    """The server gives the same code when the environment builds a bad observation, and that is a fault."""
    places = [isinstance(error, dict) and error.get("loc") for error in errors]
    return bool(places) and all(place and place[0] in action_fields for place in places)


def _parsed(text: str | bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        return None


def _compact(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()
