"""What a rollout earns when the policy stalls."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from agentr.chat.replies import NOTHING, Reply
from agentr.config import load_settings
from agentr.online_rl.rollouts import GroupSampler
from agentr.types import Task
from tests.support import pool_of


class Toll:
    instructions = ""
    reward_range = (-3, 3)

    def tasks(self, split):
        return ["a"]

    def reset(self, task, seed):
        return "A gate."

    def step(self, action):
        return "A gate.", {"pay": 1.0, "walk": -0.5}.get(action, 0.0), action == "pay"

    def out_of_turns(self):
        return -2.0


class Reciter:
    def __init__(self, actions):
        self.actions = iter(actions)

    async def propose(self, messages, seed, grammar):
        self.sampled.append(SimpleNamespace(token_ids=[1], mended=False))
        return Reply("text", next(self.actions))


@pytest.mark.parametrize(
    ("reward", "actions", "expected"),
    [
        ("total", ["walk", "wait", "pay"], [-0.5, 0, 1]),
        ("total", ["wait", "wait", "wait"], [-0.1, -0.1, -2.1]),
        ("total", [None, NOTHING, "walk"], [-0.1, -0.1, -2.5]),
        ("total", ["wait", None, "pay"], [-0.1, -0.1, 1]),
        ("final", ["walk", "walk", "walk"], [0, 0, -2]),
        ("final", ["walk", "pay"], [0, 1]),
        ("outcome", ["walk", "walk", "walk"], [0, 0, 0.25]),
    ],
)
def test_stalling_dodges_neither_the_closing_reward_nor_the_format_penalty(reward, actions, expected):
    given = {"rl.reward": reward, "rl.format_penalty": 0.1, "rl.group_size": 2}

    async def sample():
        async with pool_of(Toll) as pool:
            settings = load_settings(overrides=given)
            policy = SimpleNamespace(actor=lambda task: Reciter(actions))
            return await GroupSampler(policy, pool, Task("toll", "a"), settings.rl, 3, 0, Counter()).sample()

    assert [rollout.earned.rewards for rollout in asyncio.run(sample())] == [pytest.approx(expected)] * 2
