"""Loopback servers that play the vault by each request's seed, and fail as they are told to."""

import asyncio
import random
import re
from collections import Counter

from aiohttp import web

from agentr.chat.messages import Message
from agentr.samplers.base import Request
from tests.samplers.fake_server import FakeServer, chat, error
from tests.support import vault_player

FAULTS = ("429", "500", "dropped", "slow", "malformed")
_MALFORMED = ('{"choices": [{"message": {"content": "Action: for', "<html>", '{"choices": []}', "", "null")


def turns_of(prompt):
    return [Message(*turn) for turn in re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", prompt, re.DOTALL)]


class Player(FakeServer):
    """A chat server. `faulty` is the share of requests that fail; after `lifetime` requests it dies."""

    def __init__(self, *, faulty=0.0, lifetime=None, seed=0):
        super().__init__()
        self.faulty, self.lifetime, self.rng = faulty, lifetime, random.Random(seed)
        self.counts = Counter()
        self.tasks = Counter()  # answers, by first observation
        self.quota = None  # like `tasks`: a task's further requests wait until this is None again

    def routes(self):
        return [web.post("/v1/chat/completions", self.unreliable(self.answer))]

    def unreliable(self, handler):
        async def handle(request):
            await request.read()
            self.counts["requests"] += 1
            if self.counts["requests"] == self.lifetime:
                self._dying = asyncio.create_task(self.stop())
            if self.rng.random() >= self.faulty:
                return await handler(request)
            self.counts[fault := self.rng.choice(FAULTS)] += 1
            if fault == "malformed":
                return web.Response(text=self.rng.choice(_MALFORMED))
            while fault == "slow" and request.transport:  # until the client gives up
                await asyncio.sleep(0.02)
            if fault == "dropped" and request.transport:
                request.transport.abort()
            return error(429, headers={"Retry-After": "0.01"}) if fault == "429" else error(500)

        return handle

    async def __aexit__(self, *_):
        await self.stop()
        self.quota = None
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def play(self, messages, seed):
        self.counts["answered"] += 1
        self.tasks[messages[1].content if len(messages) > 1 else ""] += 1
        return vault_player(Request(messages, seed, 1))

    async def answer(self, request):
        body = await request.json()
        task = body["messages"][1]["content"]
        while self.quota and self.tasks[task] >= self.quota[task]:
            await asyncio.sleep(0.02)
        return web.json_response(chat(self.play([Message(**message) for message in body["messages"]], body["seed"])))


class TokenPlayer(Player):
    """`vllm serve` for a model of tests/tiny.py. Each adapter, known by its iteration, plays differently."""

    def __init__(self, model, **faults):
        from tests import tiny

        super().__init__(**faults)
        self.model, self.tokenizer, self.adapters = model, tiny.tokenizer(), {}

    def routes(self):
        posts = {"completions": self.complete, "load_lora_adapter": self.load, "unload_lora_adapter": self.unload}
        routes = [web.post(f"/v1/{route}", self.unreliable(handler)) for route, handler in posts.items()]
        return [*routes, web.get("/v1/models", self.unreliable(self.models))]

    async def models(self, _):
        return web.json_response({"data": [{"id": name} for name in (self.model, *self.adapters)]})

    async def load(self, request):
        body = await request.json()
        if not body["lora_name"] or body["lora_name"] in self.adapters:
            return error(400, "has already been loaded" if body["lora_name"] else "must be provided")
        self.adapters[body["lora_name"]] = 1 + int(re.search(r"iter-(\d+)", body["lora_path"])[1])
        return web.Response(text="Success")

    async def unload(self, request):
        return web.Response(text="Success") if self.adapters.pop((await request.json())["lora_name"], 0) else error(404)

    async def complete(self, request):
        body = await request.json()
        if body["model"] not in (self.model, *self.adapters):
            return error(404, f"The model `{body['model']}` does not exist.")
        version = self.adapters.get(body["model"], 0)
        if body.get("ignore_eos"):  # a probe
            ids = [version]
        else:
            reply = self.play(turns_of(self.tokenizer.decode(body["prompt"])), body["seed"] + version)
            ids = [*self.tokenizer.encode(reply), self.tokenizer.eos_token_id]
        choice = {"token_ids": ids, "finish_reason": "stop", "logprobs": {"token_logprobs": [-0.5] * len(ids)}}
        return web.json_response({"choices": [choice]})
