"""What online RL trains of a program that meets an overflow, or gets a reply that was decoded again."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest

from agentr.chat.replies import OVERFLOW
from agentr.config import load_settings
from agentr.errors import ContextOverflow
from agentr.online_rl.rollouts import GroupSampler
from agentr.runtime.environments import open_environments
from agentr.samplers.base import Completion
from agentr.types import Task
from tests.envs.agent.support import options_for
from tests.support import Scripted, actor_of, rows_of


def model(request):
    asked = request.messages[-1].content
    if asked == "long":
        raise ContextOverflow("It has 9,000 tokens.")
    return Completion("3", token_ids=(7,) * len(asked), mended=asked == "typed")


def group_for(folder, prompts, algorithm):
    requests = [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]
    rl = {"algorithm": algorithm, "group_size": 4, "format_penalty": 0.25}
    settings = load_settings(
        overrides={"env": "agent", "envs": {"agent": options_for(folder, "asks", requests=requests)}, "rl": rl}
    )
    policy, dropped = SimpleNamespace(actor=lambda task: actor_of(Scripted(model))), Counter()

    async def sample():
        async with open_environments(settings.environments) as pools:
            sampler = GroupSampler(policy, pools["agent"], Task("agent", "train-0"), settings.rl, 9, 0, dropped)
            return await sampler.sample()

    return asyncio.run(sample()), dropped


@pytest.mark.parametrize("algorithm", ["grpo", "tree-grpo"])
def test_a_program_goes_on_after_an_overflow_and_only_its_replies_are_trained(algorithm, tmp_path):
    group, dropped = group_for(tmp_path, ["long", "typed", "long", "go", "long"], algorithm)
    assert rows_of(tmp_path / "notes.jsonl")[0]["error"]["code"] == "context_length_exceeded"
    assert len(group) + dropped["context_overflow"] == 4 and len(group) > 1
    for rollout in group:
        assert [turn.action == OVERFLOW for turn in rollout.trajectory.turns] == [True, False, True, False, True]
        assert [len(sample.token_ids) for sample in rollout.samples] == [5, 2]
        assert rollout.earned.rewards == [-0.25, 1]


def test_a_rollout_without_any_reply_is_dropped(tmp_path):
    assert group_for(tmp_path, ["long"], "grpo") == ([], {"context_overflow": 4})
