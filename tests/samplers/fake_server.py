"""Servers on the loopback address, for the backends that speak HTTP."""

from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def closing(sampler):
    try:
        yield sampler
    finally:
        await sampler.close()


class FakeServer:
    """Answers POST /v1/chat/completions alone, with `script`'s items in turn; the last one repeats.

    An item is a JSON value, a function that makes a response, or "drop".
    """

    def __init__(self, *script):
        self.script = list(script) or [chat("Action: look")]
        self.bodies, self.headers = [], []
        self.port = 0

    def routes(self):
        return [web.post("/v1/chat/completions", self.answer)]

    async def answer(self, request):
        self.bodies.append(await request.json())
        self.headers.append(request.headers)
        item = self.script.pop(0) if len(self.script) > 1 else self.script[0]
        if item == "drop":
            request.transport.abort()
            return web.Response()
        return await item() if callable(item) else web.json_response(item)

    async def __aenter__(self):
        app = web.Application()
        app.add_routes(self.routes())
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/v1"
        return self

    async def stop(self):
        if self._runner.server is not None:
            await self._runner.cleanup()

    async def __aexit__(self, *_):
        await self.stop()


def chat(content, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}


def error(status, message="no", headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def refuse(*details):
    async def respond():
        return error(*details)

    return respond
