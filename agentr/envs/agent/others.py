"""Calls for models other than the actor, such as a simulated user. They are passed on once, and then replayed."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import aiohttp
from pydantic import ValidationError

from agentr.chat.usage import CHARACTERS_IN_A_TOKEN
from agentr.config import Engine, ModelSpec
from agentr.config.keys import how_to_give_a_key, key_for
from agentr.dialects.anthropic import AnthropicMessages, write_headers
from agentr.dialects.base import Json, Refusal
from agentr.dialects.openai_common import write_key
from agentr.seeds import digest

_KEYS = {"server", "model", "api_key_env"}
_COUNT = re.compile(r'"(prompt|completion|input|output)_tokens": ?(\d{1,12})')  # in a whole reply or in a stream


class RecordedAnswer(NamedTuple):
    """One call and its answer, as a turn's record holds them."""

    model: str
    request: str  # a digest
    content_type: str
    body: str


def read_others(table: Any) -> dict[str, ModelSpec]:
    if not isinstance(table, Mapping):
        raise ValueError('others must be a table from a model\'s name to its server: user = "http://HOST:PORT/v1".')
    others = {}
    for name, fields in _entries(table):
        if not fields.keys() <= _KEYS or not all(isinstance(field, str) for field in fields.values()):
            raise ValueError(f"others.{name} must be a URL, or a table with server, and perhaps model and api_key_env.")
        model, engine = fields.get("model", name), Engine(api_key_env=fields.get("api_key_env"))
        try:
            others[name] = ModelSpec(model=model, backend="openai", server=[fields["server"]], engine=engine)
        except ValidationError:
            problem = f"others.{name} needs a base URL such as http://HOST:PORT/v1, with no user or query."
            raise ValueError(problem) from None
    return others


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Mapping[str, Any]]]:
    """Yield each model's name and fields. `--set` splits a name such as gpt-4.1 at its dot, so those are joined."""
    for name, value in table.items():
        if not (value and isinstance(value, Mapping)):
            yield f"{prefix}{name}", {"server": value or ""}
        elif "server" in value:
            yield f"{prefix}{name}", value
        else:
            yield from _entries(value, f"{prefix}{name}.")


class Forwarder:
    """All of an environment's episodes share its connections."""

    def __init__(self, others: Mapping[str, ModelSpec]) -> None:
        self.others = others
        self._client: aiohttp.ClientSession | None = None

    async def forward(self, route: str, body: Json) -> RecordedAnswer:
        """Pass a call on, once. The program's own client retries, so a failure keeps its status."""
        name = body["model"]
        spec, server = self.others[name], f"The server of envs.agent.others.{name}"
        self._client = self._client or aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), trust_env=True)
        key = key_for(spec.server[0], spec.engine.api_key_env)
        url, sent = spec.server[0] + route, body | {"model": spec.model}
        headers = write_headers(key) if route.startswith(AnthropicMessages.route) else write_key(key)
        try:
            async with self._client.post(url, json=sent, headers=headers, allow_redirects=False) as reply:
                text = (await reply.read()).decode(errors="replace")
        except (aiohttp.ClientError, ValueError) as error:
            raise Refusal(f"{server} failed: {type(error).__name__}.", status=502) from None
        if reply.status != 200:
            if reply.status in (401, 403):  # the words that refuse a key may quote a part of it
                setting = f"envs.agent.others.{name}.api_key_env"
                text = f"It wants a key. {how_to_give_a_key(spec.server[0], spec.engine.api_key_env, setting)}"
            elif key:
                text = text.replace(key, "<key>")
            status = reply.status if reply.status >= 400 else 502
            raise Refusal(f"{server} answered HTTP {reply.status}. {text[:500]}", status=status)
        return RecordedAnswer(name, request_digest(route, body), reply.content_type, text)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()


def tokens_in(body: Json, answer: RecordedAnswer) -> int:
    """Read the tokens that a call used, or estimate them from its text if the server reports none."""
    counts = {kind: int(count) for kind, count in _COUNT.findall(answer.body)}  # a stream's last counts are its totals
    return sum(counts.values()) or (len(json.dumps(body)) + len(answer.body)) // CHARACTERS_IN_A_TOKEN


def request_digest(route: str, body: Json) -> str:
    return digest(route, json.dumps(body, sort_keys=True))


def take_recorded(record: list[RecordedAnswer], route: str, body: Json) -> RecordedAnswer | None:
    """Take the answer to this very request, or else the model's next: a replayed prompt may hold another clock."""
    request = request_digest(route, body)
    same_model = [answer for answer in record if answer.model == body["model"]]
    found = min(same_model, key=lambda answer: answer.request != request, default=None)
    if found is not None:
        record.remove(found)
    return found
