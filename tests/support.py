"""Stand-ins for a model, and shortcuts that many tests use."""

import asyncio
import json
import random
import re
import threading
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from agentr.chat.verdicts import QUESTION
from agentr.cli.main import main
from agentr.concurrency import PriorityGate
from agentr.config import Sampling, Search
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import EnvSpec
from agentr.rollout import Actor
from agentr.samplers.base import Completion
from agentr.search.grow import grow_tree
from agentr.search.tree import Tree
from agentr.types import Ending

ROOT = Path(__file__).parents[1]
VAULT = f"{ROOT}/envs/vault.py:Vault"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Scripted:
    """A sampler whose replies are `policy(request)`. With `jitter`, they come back in a random order."""

    def __init__(self, policy, jitter=False):
        self.policy, self.jitter = policy, jitter
        self.requests, self.adapters = [], []
        self.adapter, self.in_flight, self.peak = None, 0, 0

    async def use(self, adapter):
        self.adapter = adapter

    async def sample(self, request):
        self.requests.append(request)
        self.adapters.append(self.adapter)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            for _ in range(random.SystemRandom().randrange(6) if self.jitter else 0):
                await asyncio.sleep(0)
            reply = self.policy(request)
        finally:
            self.in_flight -= 1
        return reply if isinstance(reply, Completion) else Completion(reply, completion_tokens=5)

    async def release(self):
        self.adapter = "released"

    async def close(self):
        await self.release()


def choosing(*actions):
    return lambda request: f"Action: {random.Random(request.seed).choice(actions)}"


def vault_player(request):
    """Right about two times in three, and a fair judge."""
    last = request.messages[-1].content
    if last.endswith(QUESTION):
        wrong = last.startswith(("You cannot", "Nothing", "The lock"))
        return "That got me nowhere.\nJudgement: Bad" if wrong else "It helps.\nJudgement: Good"
    if not (note := re.search(r"the (\w+) key is in the (\w+)", " ".join(m.content for m in request.messages[:2]))):
        return "Action: look"
    key, place = note.groups()
    seen = " ".join(message.content for message in request.messages[2:])
    right = "unlock" if "Taken." in seen else f"take {key} key" if "You find" in seen else f"search {place}"
    return choosing(*[right] * 6, "unlock", "dance", "force")(request)


def pool_of(cls, *, max_instances=None, timeout=5, **options):
    return EnvPool(EnvSpec(cls.__name__.lower(), cls, options), max_instances=max_instances, timeout=timeout)


def actor_of(sampler, concurrency=64, **sampling):
    return Actor(sampler, PriorityGate(concurrency), Sampling(**sampling))


def search(cls, sampler, *, task="t", seed=0, concurrency=64, max_instances=None, **settings):
    async def run():
        async with pool_of(cls, max_instances=max_instances) as pool:
            start = await Episode.start(pool, task, 0)
            return await grow_tree(
                actor_of(sampler, concurrency, max_tokens=5), start, Search(**{"adaptive": False} | settings), seed
            )

    return asyncio.run(run())


async def tree_of(pool, *episodes, visits=1):
    """A tree of really played episodes, each given as its actions and ended by the environment or the turn cap."""
    start = await Episode.start(pool, "t", 0)
    tree = Tree(pool.name, "t", 0, start.opening, pool.traits.reflection_action)
    for actions in episodes:
        episode, node = start.at([]), tree.root
        for action in actions:
            turn = await episode.act(action)
            node = next((child for child in node.children if child.turn == turn), None) or tree.add(node, turn)
        node.ending = Ending.DONE if episode.done else Ending.TURNS
        node.record(visits)
    return tree, start


def agentr(*arguments, input=None):
    """Run a command in this process. With --json, the result has `.json`."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], input, catch_exceptions=False)
    lines = result.stdout.splitlines()
    result.json = json.loads(lines[0]) if "--json" in arguments and len(lines) == 1 else None
    return result


def sets(**settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key.replace('__', '.')}={value}")]


def rows_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@contextmanager
def in_background(server):
    """Enter an async context manager on an event loop of its own."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
