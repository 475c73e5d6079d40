"""Shared by the tests of environments that live in another process."""

import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env

ROOT = Path(__file__).resolve().parents[3]


def recorded(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.is_file():
        pytest.skip(f"the recorded data {name} is not beside this checkout")
    text = path.read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()] if name.endswith(".jsonl") else json.loads(text)


def in_pool(name, options, scenario, **limits):
    async def run():
        async with EnvPool(load_env(name, options), **limits) as pool:
            return await scenario(pool)

    return asyncio.run(run())


async def played(pool, task, actions):
    episode = await Episode.start(pool, task, 0)
    for action in actions:
        await episode.act(action)
    episode.close()
    return episode


def play(name, options, task, actions, **limits):
    return in_pool(name, options, lambda pool: played(pool, task, actions), **limits)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def outlives_its_parent(program):
    """Run a program that prints its child's pid and then waits. SIGKILL it, and watch that child."""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, cwd=ROOT) as parent:
        try:
            child = int(parent.stdout.readline())
            assert is_running(child)
        finally:
            parent.kill()
    deadline = time.monotonic() + 20
    while is_running(child):
        if time.monotonic() > deadline:
            os.kill(child, 9)
            return True
        time.sleep(0.05)
    return False
