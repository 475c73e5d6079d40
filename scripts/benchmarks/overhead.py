"""Our own cost, with the model taken away: an instant sampler, or a server that only waits."""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import orjson

import agentr
from agentr.chat.verdicts import QUESTION
from agentr.commands.runs import searching_run
from agentr.config import load_settings
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.samplers.base import Completion, Request
from agentr.stages.search import TreeBuilder
from agentr.stages.splice import splice
from benchmarks.generation import PAPER
from benchmarks.training import peak_megabytes

LATENCY = 0.2
CONCURRENCY = 256


@cache
def _actions(first_observation: str) -> list[str]:
    env = TextCraft()
    env.reset(first_observation.rpartition("Goal: craft ")[2].rstrip("."), 0)
    return [*env.demonstration(), "inventory", "get 1 moon", "get 2 moon", *env.wrong_actions()[:2]]


def reply(first_observation: str, last: str, seed: int) -> str:
    if last.endswith(QUESTION):
        return f"Judgement: {'Bad' if last.startswith('Could not') else 'Good'}"
    actions = _actions(first_observation)
    return f"Thought: I will try this.\nAction: {actions[seed % len(actions)]}"


class Instant:
    def __init__(self) -> None:
        self.judged: Counter[int] = Counter()

    async def sample(self, request: Request) -> Completion:
        if request.temperature == 0:
            self.judged[hash((request.group, *request.messages))] += 1
        return Completion(reply(request.messages[1].content, request.messages[-1].content, request.seed))

    async def use(self, adapter: Path | None = None) -> None:
        """There is nothing to load or to free."""

    release = close = use


def stage(folder: Path, name: str, tasks: int, search: dict[str, int]) -> dict[str, float]:
    """Time `search` or `splice` on one core."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    given = {"env": "benchmarks.crafter:Endless", "envs.endless.depth": [1, 2], "model": "instant", "concurrency": 64}
    settings = load_settings(overrides=given | {"tasks": tasks, "search": search, "out": folder} | PAPER)

    async def run() -> dict[str, Any]:
        async with searching_run(settings, evaluates=False) as (own, run, actor, pools):
            started, used = time.perf_counter(), time.process_time()
            if name == "search":
                builder = TreeBuilder(await pools.train_tasks(1), own.search_spec, run.iteration(1))
                result = await builder.build_all(actor, pools)
            else:
                result = await splice(actor, run.iteration(1), pools, own.splice_spec)
            times = {"seconds": time.perf_counter() - started, "processor_seconds": time.process_time() - used}
        measured = {**times, "megabytes": peak_megabytes(), "nodes_judged": len(sampler.judged)}
        return result.as_json() | measured

    sampler = Instant()
    with patch("agentr.samplers.backends.make_sampler", return_value=sampler):
        return asyncio.run(run())


class _Waiting(asyncio.Protocol):
    """Just enough HTTP for one client. A web framework would need a core of its own, and answer late."""

    def connection_made(self, transport: Any) -> None:
        self.transport, self.received = transport, b""

    def data_received(self, data: bytes) -> None:
        loop = asyncio.get_running_loop()
        due = loop.time() + LATENCY
        self.received += data
        head, complete, content = self.received.partition(b"\r\n\r\n")
        if complete and len(content) >= int(re.search(rb"(?i)content-length: (\d+)", head)[1]):
            self.received, body = b"", orjson.loads(content)
            text = reply(body["messages"][1]["content"], "", body["seed"])
            answer = orjson.dumps({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})
            response = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
            loop.call_at(due, self.transport.write, response % (len(answer), answer))


async def _serve() -> None:
    TextCraft()  # a server has loaded before it listens
    server = await asyncio.get_running_loop().create_server(_Waiting, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until the benchmark closes the pipe, or dies


def engine_busy() -> float:
    """The whole of `build-trees`, start and tail included, as a share of the ideal request rate."""
    command, home = [sys.executable, "-m", __name__], Path(__file__).parents[1]
    with (
        subprocess.Popen(command, cwd=home, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        tempfile.TemporaryDirectory() as folder,
    ):
        url = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        search = {"adaptive": False, "simulations": 2, "rollouts": 2, "depth": 6}
        given = {"env": "textcraft", "tasks": 256, "model": "slow", "backend": "openai", "server": url}
        started = time.perf_counter()
        calls = agentr.build_trees(**given, concurrency=CONCURRENCY, search=search, out=folder)["model_calls"]
        return calls / (time.perf_counter() - started) / (CONCURRENCY / LATENCY)


if __name__ == "__main__":
    asyncio.run(_serve())
