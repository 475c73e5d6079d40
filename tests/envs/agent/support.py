"""A task file for one of the programs, and a model that is right about half of the time."""

import json
import random
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from agentr.chat.messages import Call
from agentr.config import load_settings
from agentr.envs.episode import Episode
from agentr.runtime.environments import open_environments
from agentr.samplers.base import Completion
from tests.support import sets

PROGRAMS = Path(__file__).with_name("programs.py")
SEARCH = sets(search__simulations=3, search__rollouts=2, search__depth=4, splice__judge="value", splice__max_pairs=2)
SEARCH += sets(search__adaptive="false")


def options_for(folder, agent, kind="function", tasks=1, **task):
    common = {"agent": agent, "notes": str(folder / "notes.jsonl"), **task}
    rows = [{"id": f"{split}-{n}", "split": split, **common} for split in ("train", "test") for n in range(tasks)]
    (folder / "tasks.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    program = f"{PROGRAMS}:{agent}" if kind == "function" else [sys.executable, str(PROGRAMS)]
    return {"tasks": str(folder / "tasks.jsonl"), kind: program}


def flags_for(options):
    return ["--env", "agent", *sets(**{f"envs__agent__{key}": json.dumps(value) for key, value in options.items()})]


@asynccontextmanager
async def playing(options, **settings):
    async with open_environments(
        load_settings(overrides={"env": "agent", "envs": {"agent": options}} | settings).environments
    ) as pools:
        yield await Episode.start(pools["agent"], "train-0", 0)


def shopper(request):
    """Looks up tea or something that is not there. It answers once it has the price."""
    if any(message.role == "tool" and message.content.startswith("3") for message in request.messages):
        return "3"
    return Completion("", calls=(Call("price", {"item": random.Random(request.seed).choice(["tea", "moon"])}),))
