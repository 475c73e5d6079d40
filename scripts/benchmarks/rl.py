"""Whole GRPO steps, by `agentr rl` and by TRL's GRPOTrainer, on the same model, prompts, groups and adapter shape."""

import asyncio
import tempfile
import time
import zlib
from datetime import date
from itertools import pairwise
from typing import Any

from agentr.chat.grammar import DEFAULT_GRAMMAR
from agentr.commands.runs import searching_run
from agentr.config import Settings, load_settings
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.model.source import load_text
from agentr.types import Task

GROUPS, GROUP_SIZE, MAX_TOKENS = 2, 8, 32


class FirstTurn:
    """TextCraft's easy prompts with one reply each, since TRL's trainer plays one turn."""

    blocking = False
    max_turns = 1

    def __init__(self) -> None:
        self._game = TextCraft(level="easy")
        self.instructions = self._game.instructions

    def tasks(self, split: str) -> list[str]:
        return self._game.tasks(split)

    def reset(self, task: str, seed: int) -> str:
        self._seed = seed
        return self._game.reset(task, 0)

    def step(self, action: str) -> tuple[str, float, bool]:
        return "", self.out_of_turns(), True

    def out_of_turns(self) -> float:
        """Rewards differ in every group, so no rollout is spared its backward pass for lack of an advantage."""
        return noise(self._seed)


def noise(value: object) -> float:
    return zlib.crc32(repr(value).encode()) / 2**32


def overrides(model: str, steps: int) -> dict[str, Any]:
    rl = {"steps": steps, "groups": GROUPS, "group_size": GROUP_SIZE, "validate_every": 0, "probe_every": 0}
    given = {"model": model, "env": "benchmarks.rl:FirstTurn", "train.batch_tokens": 1024}
    sampling = {"sampling.max_tokens": MAX_TOKENS, "sampling.temperature": 1.0}
    return given | sampling | {f"rl.{name}": value for name, value in rl.items()}


def _ours(settings: Settings) -> tuple[list[float], list[float]]:
    from agentr.online_rl.learner import learn

    ends, lengths = [], []

    def note(step: int, stage: str, figures: Any) -> None:
        assert figures["rollouts"] == GROUPS * GROUP_SIZE and figures["grad_norm"] > 0
        ends.append(time.perf_counter())
        lengths.append(figures["reply_tokens"])

    async def steps() -> None:
        async with searching_run(settings, evaluates=False) as (own, run, actor, pools):
            run.on_metrics = note
            await learn(actor, pools, own.rl, run, [])

    asyncio.run(steps())
    return ends, lengths


def _trl(settings: Settings) -> tuple[list[float], list[float]]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from agentr.model.memory import reuse_freed_memory
    from agentr.seeds import shuffled
    from agentr.training.trainable import load_trainable

    reuse_freed_memory()  # it is a setting of the process, so both sides get it
    ends, lengths, env, model = [], [], FirstTurn(), load_trainable(settings.actor, None, 0)

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths.append(sum(map(len, completion_ids)) / len(completion_ids))
        return list(map(noise, completion_ids))

    tasks = shuffled([Task("firstturn", id) for id in env.tasks("train")], settings.seed, "rl tasks", 0)
    openings = [DEFAULT_GRAMMAR.opening(env.instructions, env.reset(task.id, 0)) for task in tasks]
    prompts = [[{"role": each.role, "content": each.content} for each in opening.messages] for opening in openings]
    config = GRPOConfig(
        settings.out,
        max_steps=settings.rl.steps,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=GROUP_SIZE,  # one group a pass, so that no prompt is padded in the update
        gradient_accumulation_steps=GROUPS,
        max_completion_length=MAX_TOKENS,
        learning_rate=settings.rl.learning_rate,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        bf16=model.dtype == torch.bfloat16,
        use_cpu=model.device.type == "cpu",
        save_strategy="no",
        report_to=[],
    )
    tokenizer = load_text(settings.actor, date.today()).template.tokenizer
    rows = Dataset.from_list([{"prompt": prompt} for prompt in prompts])
    GRPOTrainer(model, reward, config, rows, processing_class=tokenizer, callbacks=[Clock()]).train()
    return ends, lengths


def steps(model: str, trainer: str, repeats: int) -> dict[str, list[float]]:
    """Episodes a second, from the end of each step to that of the next. The first step only warms up."""
    with tempfile.TemporaryDirectory() as folder:
        settings = load_settings(overrides=overrides(model, repeats + 1) | {"out": folder})
        ends, lengths = {"ours": _ours, "trl": _trl}[trainer](settings)
    rates = [GROUPS * GROUP_SIZE / (end - start) for start, end in pairwise(ends)]
    return {"rates": rates, "reply_tokens": lengths[1:]}
