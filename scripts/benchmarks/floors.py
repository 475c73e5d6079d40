"""The least that a command's work needs, as a plain program with none of Agent-R's machinery.

python -m benchmarks.floors < FLOOR.json

A floor starts Python, parses its inputs once with orjson, lets the agent or the environment take some steps alone, one
episode after another, and encodes and writes what the command wrote. It validates nothing, replays nothing and syncs no
file. It prints the seconds that it spent on reading the command's output, which are taken off.
"""

import os
import sys
import time
from collections.abc import Iterator
from itertools import count, cycle, islice, repeat
from pathlib import Path
from random import Random
from typing import Any

import orjson

from benchmarks import walker

_ROWS = 1024
_seeds = map(Random(0).getrandbits, repeat(31))


def values(path: str) -> Iterator[Any]:
    with Path(path).open("rb") as stream:
        yield from map(orjson.loads, stream if path.endswith(".jsonl") else [stream.read()])


def builtin(steps: int, turns: int) -> None:
    from benchmarks.crafter import Endless, choose

    env = Endless(depth=[1, 2])
    tasks = cycle(env.tasks("train"))
    while steps > 0:
        first = env.reset(next(tasks), 0)
        for turn in range(turns):
            steps -= 1
            if env.step(choose(first, turn, next(_seeds))).done:
                break


def _way(turn: int, turns: int) -> str | None:
    return walker.choose(turn, next(_seeds)) if turn < turns - 1 else None


def _answer_calls(server: Any, turns: int) -> None:
    """Be the model's server, with just enough HTTP."""
    while True:
        with server.accept()[0] as connection, connection.makefile("rb") as stream:
            while head := list(iter(lambda stream=stream: stream.readline().strip(), b"")):
                length = next(int(line[15:]) for line in head if line.startswith(b"Content-Length:"))
                way = _way(len(orjson.loads(stream.read(length))["messages"]) // 2, turns)
                call = {"id": "1", "function": {"name": "walk", "arguments": f'{{"way": "{way}"}}'}}
                message = {"role": "assistant", **({"tool_calls": [call]} if way else {"content": "I am there."})}
                body = orjson.dumps({"choices": [{"message": message}]})
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def _served(turns: int) -> str:
    import socket
    import threading

    server = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=_answer_calls, args=(server, turns), daemon=True).start()
    return f"http://127.0.0.1:{server.getsockname()[1]}/v1"


def function(steps: int, turns: int) -> None:
    url = _served(turns)
    for _ in range(0, steps, turns):
        walker.play({"prompt": walker.PROMPT}, url, "key")


def command(steps: int, turns: int) -> None:
    import subprocess

    task = orjson.dumps({"prompt": walker.PROMPT}).decode()
    variables = os.environ | {"AGENTR_TASK": task, "OPENAI_BASE_URL": _served(turns), "OPENAI_API_KEY": "key"}
    for _ in range(0, steps, turns):
        subprocess.run([sys.executable, walker.__file__], env=variables, capture_output=True, check=True)


def mcp(steps: int, turns: int) -> None:
    """One session of the `mcp` package's own client."""
    import asyncio

    from mcp import ClientSession, StdioServerParameters, stdio_client

    async def call_tools() -> None:
        server = StdioServerParameters(command=sys.executable, args=[walker.__file__, "mcp"])
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()
            for step in range(steps):
                if way := _way(step % turns, turns):
                    await session.call_tool("walk", {"way": way})

    asyncio.run(call_tools())


def tokenise(rows: Iterator[Any], model: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(model)
    for row in rows:
        tokenizer.decode(tokenizer.encode("\n".join(message["content"] or "" for message in row["messages"])).ids)


def compress(paths: list[str]) -> None:
    import zlib

    packer = zlib.compressobj(1)
    for path in paths:
        for value in values(path):
            packer.compress(orjson.dumps(value))


def multiply(weights: list[str], dtype: str, body: int, head: int) -> None:
    """Put `body` tokens through each layer's matrices, and `head` tokens through the one that gives the logits."""
    import torch
    from safetensors.torch import load_file

    kind = getattr(torch, dtype.removeprefix("torch."))
    matrices = {name: each.to(kind) for path in weights for name, each in load_file(path).items() if each.ndim == 2}
    logits = matrices.pop("lm_head.weight", matrices.pop("model.embed_tokens.weight"))
    inputs = {each.shape[1]: torch.ones(_ROWS, each.shape[1], dtype=kind) for each in matrices.values()}
    for tokens, layers in ((body, matrices.values()), (head, [logits])):
        for done in range(0, tokens, _ROWS):
            for each in layers:
                torch.nn.functional.linear(inputs[each.shape[1]][: tokens - done], each)


def write_again(paths: list[str], to: str) -> float:
    """Encode and write what the files hold, and return the seconds that reading them took."""
    reading, names = 0.0, (f"{to}/{number}" for number in count())
    for path in paths:
        started = time.process_time()
        if path.endswith(".parquet"):
            from pyarrow import Table, parquet

            started = time.process_time()
            table = parquet.read_table(path)
            rows = table.to_pylist()
            reading += time.process_time() - started
            parquet.write_table(Table.from_pylist(rows, table.schema), next(names))
            continue
        rows = values(path)
        with Path(next(names)).open("wb") as stream:
            while batch := list(islice(rows, 100)):
                reading += time.process_time() - started
                stream.writelines(map(orjson.dumps, batch))
                started = time.process_time()
    return reading


def main(floor: dict[str, Any]) -> None:
    for path in floor.get("reads", ()):
        rows = islice(values(path), floor.get("rows"))
        if "tokenizer" in floor:
            tokenise(rows, floor["tokenizer"])
        for _ in rows:
            pass
    compress(floor.get("compresses", []))
    if "weights" in floor:
        multiply(floor["weights"], floor["dtype"], floor["body"], floor["head"])
    if "player" in floor:
        players = {player.__name__: player for player in (builtin, function, command, mcp)}
        players[floor["player"]](floor["steps"], floor["turns"])
    print(write_again(floor.get("writes", []), floor["to"]))


if __name__ == "__main__":
    main(orjson.loads(sys.stdin.read()))
