"""Run one command on an instant scripted model, and write down how often that was asked.

python -m benchmarks.scripted COUNT_FILE cli ARGUMENT...
python -m benchmarks.scripted COUNT_FILE api FUNCTION KEYWORDS_AS_JSON
"""

import json
import sys
from pathlib import Path

import agentr
from agentr.chat.messages import Call
from agentr.samplers import backends
from agentr.samplers.base import Completion, Request
from benchmarks import walker


class Scripted:
    calls = 0

    async def sample(self, request: Request) -> Completion:
        self.calls += 1
        turn = sum(message.role == "assistant" for message in request.messages)
        if request.tools:
            way = walker.choose(turn, request.seed)
            return Completion("", calls=(Call("walk", {"way": way}),)) if way else Completion("I am there.")
        from benchmarks.crafter import choose

        return Completion(
            f"Thought: I will try this.\nAction: {choose(request.messages[1].content, turn, request.seed)}"
        )

    async def use(self, adapter: Path | None = None) -> None:
        """There is nothing to load or to free."""

    release = close = use


def main(count_file: str, way: str, *arguments: str) -> None:
    model = Scripted()
    backends.make_sampler = lambda *_: model
    try:
        if way == "api":
            getattr(agentr, arguments[0])(**json.loads(arguments[1]))
        else:
            from agentr.cli.main import main

            main(arguments)
    finally:
        Path(count_file).write_text(str(model.calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
