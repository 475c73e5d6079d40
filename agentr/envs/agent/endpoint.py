"""The HTTP server that the programs call. It listens on the loopback address, and a call's key names its episode.

A client's retry gets the same reply, and is no new turn. Embeddings are served only for the models of `others`.
"""

import logging
import re
from collections.abc import Mapping, Sequence

from aiohttp import web

from agentr.config import ModelSpec
from agentr.dialects import DIALECTS
from agentr.dialects.anthropic import AnthropicMessages
from agentr.dialects.base import Refusal
from agentr.dialects.openai_chat import OpenAIChat
from agentr.envs.agent.calls import ENDED, ModelCalls
from agentr.envs.agent.others import Forwarder

log = logging.getLogger(__name__)
MAX_REQUEST_BYTES = 64_000_000
_REFUSALS_SHOWN = 3
# Anthropic's client adds /v1 to whatever base URL it is given, and Azure's adds /openai and perhaps a deployment.
_PATH = re.compile(r"(?:/v1|/openai|/deployments/(?P<deployment>[^/]+)|/(?=/))*(?P<route>.*)", re.DOTALL)


class Endpoint:
    def __init__(self, others: Mapping[str, ModelSpec]) -> None:
        self.url = ""
        self._forwarder = Forwarder(others)
        self._episodes: dict[str, ModelCalls] = {}
        self._shown: set[str] = set()
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()
        await self._forwarder.close()

    def admit(self, actor: Sequence[str]) -> ModelCalls:
        calls = ModelCalls(self._forwarder, actor)
        self._episodes[calls.key] = calls
        return calls

    def dismiss(self, calls: ModelCalls) -> None:
        self._episodes.pop(calls.key, None)
        calls.end()

    async def _handle(self, request: web.Request) -> web.Response:
        path = _PATH.fullmatch(request.path)
        assert path is not None
        route, deployment = path["route"], path["deployment"] or ""
        dialect = AnthropicMessages() if "anthropic-version" in request.headers else DIALECTS.get(route, OpenAIChat)()
        calls = self._episodes.get(dialect.read_key(request.headers))
        if calls is None:
            return web.json_response(dialect.write_error(Refusal(ENDED)), status=401)
        if (request.method, route) == ("GET", "/models"):
            names = ["actor", *self._forwarder.others]
            models = [{"id": name, "object": "model", "created": 0, "owned_by": "agentr"} for name in names]
            return web.json_response({"object": "list", "data": models})
        try:
            retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"  # the makers' clients send it
            body = await _body(request, route)
            payload = await calls.serve(route, body, deployment=deployment, marked_as_retry=retry)
        except Refusal as refusal:
            self._note(calls, refusal)
            return web.json_response(dialect.write_error(refusal), status=refusal.status)
        return web.Response(body=payload.body, content_type=payload.content_type, status=payload.status)

    def _note(self, calls: ModelCalls, refusal: Refusal) -> None:
        """Count and log a refusal, since a program may catch the error and say nothing."""
        if calls.key not in self._episodes:
            return
        calls.last_refusal = said = str(refusal)
        calls.counts["agent_calls_refused"] += 1
        if said not in self._shown and len(self._shown) < _REFUSALS_SHOWN:
            self._shown.add(said)
            log.warning("A call of the agent got HTTP %d: %s", refusal.status, said)


async def _body(request: web.Request, route: str) -> bytes:
    # The route is passed on to the servers of other models, so it must stay below their base URL.
    if request.method != "POST" or not route.replace("/", "").replace("_", "").isalnum():
        raise Refusal(f"Agent-R cannot honour {request.method} {request.path[:80]}.")
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise Refusal(f"A request may hold {MAX_REQUEST_BYTES:,} bytes.") from None
