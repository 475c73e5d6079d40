"""Calls for models other than the actor, such as a simulated user. They are passed on once, and then replayed."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from agentr.envs.agent.requests import Json, Refusal
from agentr.seeds import digest

_KEYS = {"server", "model", "api_key_env"}


class Other(NamedTuple):
    server: str
    model: str  # its name at that server
    api_key_env: str


class Answered(NamedTuple):
    """One call and its answer, as a turn's record holds them."""

    model: str
    request: str  # a digest
    content_type: str
    body: str


def read_others(table: Any) -> dict[str, Other]:
    if not isinstance(table, Mapping):
        raise ValueError('others must be a table from a model\'s name to its server: user = "http://HOST:PORT/v1".')
    others = {}
    for name, value in _entries(table):
        fields = value if isinstance(value, Mapping) else {"server": value}
        if not fields.keys() <= _KEYS or not all(isinstance(field, str) for field in fields.values()):
            raise ValueError(f"others.{name} must be a URL, or a table with server, and perhaps model and api_key_env.")
        url = urlsplit(fields["server"])
        if url.scheme not in ("http", "https") or not url.hostname or url.username or url.query:
            raise ValueError(f"others.{name} needs a base URL such as http://HOST:PORT/v1, with no user or query.")
        key = fields.get("api_key_env", "OPENAI_API_KEY")
        others[name] = Other(fields["server"].rstrip("/"), fields.get("model", name), key)
    return others


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """`--set` splits a name such as gpt-4.1 at its dot, so nested tables are joined again."""
    for name, value in table.items():
        if isinstance(value, Mapping) and value and "server" not in value:
            yield from _entries(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value or ""


class Forwarder:
    """All of an environment's episodes share its connections."""

    def __init__(self, others: Mapping[str, Other]) -> None:
        self.others = others
        self._client: aiohttp.ClientSession | None = None

    async def forward(self, route: str, body: Json) -> Answered:
        """The program's own client retries, so a failure keeps its status."""
        name = body["model"]
        other = self.others[name]
        self._client = self._client or aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), trust_env=True)
        key = os.environ.get(other.api_key_env, "").strip()
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        sent = body | {"model": other.model}
        try:
            async with self._client.post(
                other.server + route, json=sent, headers=headers, allow_redirects=False
            ) as reply:
                text = (await reply.read()).decode(errors="replace")
        except (aiohttp.ClientError, ValueError) as error:
            raise Refusal(
                f"The server of envs.agent.others.{name} failed: {type(error).__name__}.", status=502
            ) from None
        if reply.status != 200:
            # The words that refuse a key may quote a part of it.
            said = f"Check the key in {other.api_key_env}." if reply.status in (401, 403) else text[:500]
            said = said.replace(key, "<key>") if key else said
            message = f"The server of envs.agent.others.{name} answered HTTP {reply.status}. {said}"
            raise Refusal(message, status=reply.status if reply.status >= 400 else 502)
        return Answered(name, request_digest(route, body), reply.content_type, text)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def request_digest(route: str, body: Json) -> str:
    return digest(route, json.dumps(body, sort_keys=True))


def take_recorded(record: list[Answered], route: str, body: Json) -> Answered | None:
    """The answer to this very request, or else the model's next one: a replayed prompt may hold another clock."""
    request = request_digest(route, body)
    same_model = [answer for answer in record if answer.model == body["model"]]
    found = min(same_model, key=lambda answer: answer.request != request, default=None)
    if found is not None:
        record.remove(found)
    return found
