"""What `--env agent` itself costs: a search of a function, with an instant model."""

import json
import tempfile
import time
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

TURNS = 6
TOOL = {"name": "look", "parameters": {"type": "object", "properties": {"place": {"type": "integer"}}}}
TOOLS = [{"type": "function", "function": TOOL}]


def _play(ask: Any) -> float:
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Find the key."}]
    for _ in range(TURNS):
        reply = ask(model="actor", messages=messages, tools=TOOLS)
        call = reply["tool_calls"][0]
        messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": "Nothing here."}]
    return float(json.loads(call["function"]["arguments"])["place"] == 0)


def on_http(task: dict[str, Any], base_url: str, api_key: str) -> float:
    """The standard library's client, which costs next to nothing."""
    url = urlsplit(base_url)
    connection = HTTPConnection(url.netloc)

    def ask(**body: Any) -> Any:
        headers = {"Authorization": f"Bearer {api_key}"}
        connection.request("POST", f"{url.path}/chat/completions", json.dumps(body).encode(), headers)
        return json.load(connection.getresponse())["choices"][0]["message"]

    try:
        return _play(ask)
    finally:
        connection.close()


def on_openai(task: dict[str, Any], base_url: str, api_key: str) -> float:
    from openai import OpenAI

    with OpenAI(base_url=base_url, api_key=api_key) as client:
        return _play(lambda **body: client.chat.completions.create(**body).choices[0].message.to_dict())


def rates(client: str, tasks: int) -> dict[str, float]:
    """Over the whole of `build-trees`: the calls that were answered, and those of them that were no replay."""
    import agentr  # here, since the program's own process imports this file too
    from agentr.chat.messages import Call
    from agentr.commands import build_trees  # noqa: F401  (so that importing is not timed)
    from agentr.samplers.base import Completion, Request
    from benchmarks.overhead import Instant

    class Looking(Instant):
        async def sample(self, request: Request) -> Completion:
            return Completion("", calls=(Call("look", {"place": request.seed % 3}),))

    with (
        tempfile.TemporaryDirectory() as folder,
        patch("agentr.samplers.backends.make_sampler", return_value=Looking()),
    ):
        listed = Path(folder) / "tasks.jsonl"
        listed.write_text("".join(f'{{"id": {number}, "split": "train"}}\n' for number in range(tasks)))
        given = {"envs": {"agent": {"tasks": str(listed), "function": f"{__file__}:on_{client}"}}, "concurrency": 16}
        search = {"adaptive": False, "simulations": 4, "rollouts": 2, "depth": TURNS}
        started = time.perf_counter()
        result = agentr.build_trees(env="agent", model="instant", search=search, out=Path(folder) / "run", **given)
        seconds = time.perf_counter() - started
    return {"calls": result["env_steps"] / seconds, "turns": (result["nodes"] - result["trees"]) / seconds}
