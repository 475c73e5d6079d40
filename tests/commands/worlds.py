"""Environments that fail, hang or start processes."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.worlds import Lamp


class Broken(Lamp):
    def tasks(self, split):
        return [f"{split}-{number}" for number in range(200)]

    def step(self, action):
        time.sleep(0.002)
        raise RuntimeError("the server fell over")


class Fatal(Lamp):
    def step(self, action):
        os._exit(1)


class Oddly(Lamp):
    ids = ("../../escape", "/etc/escape", "..", "a/b", "a\\b", "A/B", "nul\0", ".hidden", "語" * 300, "")

    def tasks(self, split):
        return list(self.ids) if split == "train" else ["test"]


class Hanging(Lamp):
    """One task never gets its first observation, in the manner `how`."""

    def __init__(self, how, pids=None):
        self.how, self.pids = how, pids

    def reset(self, task, seed):
        return getattr(self, self.how)() if task == "train-1" else super().reset(task, seed)

    def sleeping(self):
        while True:
            with suppress(Exception):
                time.sleep(600)

    def in_a_child(self):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (Path(self.pids) / str(child.pid)).touch()
        child.wait()

    async def deaf(self):
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(600)

    async def in_a_thread(self):
        await asyncio.to_thread(time.sleep, 600)

    async def on_the_loop(self):
        time.sleep(600)


class HangingInThread(Hanging):
    blocking = True
