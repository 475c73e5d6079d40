"""Search with a real model on standard TextCraft, and the same requests made in other ways."""

import asyncio
import json
import random
import shutil
import time
from datetime import date
from pathlib import Path
from typing import Any

from agentr.chat.messages import Conversation, Message
from agentr.commands.runs import searching_run
from agentr.config import Settings, load_settings
from agentr.model.source import load_text
from agentr.samplers.base import Completion, Request
from agentr.stages.search import TreeBuilder
from agentr.stages.warm_start import warm_start
from agentr.types import Task

MAX_TOKENS = 40
PAPER = {"search.adaptive": False, "splice.judge": "actor"}  # the work that the published figures name


def settings_for(work: Path, tasks: int = 4, **changes: Any) -> Settings:
    """The paper's width, rollouts and temperature. Each repeat is an iteration, with tasks of its own."""
    search = {"simulations": 1, "depth": 5, "new_tasks": True}
    base = {"model": str(work / "actor"), "env": "textcraft", "envs.textcraft.depth": [1, 2], "tasks": tasks}
    sampling = {"max_tokens": MAX_TOKENS, "context": 4096}
    return load_settings(overrides=base | {"search": search, "sampling": sampling} | PAPER | changes)


def prepare(work: Path, model: str) -> None:
    """A warm-started actor with merged weights, so that every contestant runs the very same model."""
    from agentr.files import staged
    from agentr.model.loading import save_merged

    train = {"learning_rate": 1e-3, "gradient_checkpointing": False, "batch_tokens": 1536}
    warm = {"demonstrations": 24, "batch_rows": 4}
    settings = settings_for(work, model=model, out=work / "warm", warm_start=warm, train=train)

    async def run() -> Path:
        async with searching_run(settings, evaluates=False) as (own, run, actor, pools):
            await warm_start(actor, pools, own.warm_start_spec, run.iteration(0))
            return run.iteration(0).adapter

    adapter = asyncio.run(run())
    with staged(work / "actor") as folder:
        save_merged(model, settings.engine, adapter, folder)


def search(work: Path, backend: str, tasks: int, repeats: int, name: str = "", **changes: Any) -> list[float]:
    """Samples a second of `build-trees`, once the model is loaded."""
    out = work / (name or backend)
    shutil.rmtree(out, ignore_errors=True)
    settings = settings_for(work, tasks, backend=backend, out=out, **changes)

    async def run() -> list[float]:
        rates = []
        async with searching_run(settings, evaluates=False) as (own, run, actor, pools):
            policy = await actor.load()
            await policy.actor(Task("", "")).complete(Conversation((Message("user", "Hello."),)), 0, 8, 1.0)
            sample, requests = policy.sampler.sample, []

            async def recording(request: Request) -> Completion:
                requests.append([(message.role, message.content) for message in request.messages])
                return await sample(request)

            policy.sampler.sample = recording
            for repeat in range(repeats):
                started = time.perf_counter()
                chosen = await pools.train_tasks(repeat + 1)
                result = await TreeBuilder(chosen, own.search_spec, run.iteration(repeat + 1)).build_all(actor, pools)
                rates.append(result.model_calls / (time.perf_counter() - started))
                (out / f"requests-{repeat}.json").write_text(json.dumps(requests))
                requests.clear()
        return rates

    return asyncio.run(run())


def _plain_model(work: Path, repeat: int) -> tuple[Any, list[list[int]], dict[str, Any]]:
    from agentr.model.loading import load_merged

    settings = settings_for(work)
    text = load_text(settings.actor, date.today())
    requests = json.loads((work / "transformers" / f"requests-{repeat}.json").read_text())
    prompts = [
        text.template.prompt(Conversation(tuple(Message(*message) for message in messages))) for messages in requests
    ]
    options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "max_new_tokens": MAX_TOKENS}
    options |= {"eos_token_id": sorted(text.stop_ids), "pad_token_id": min(text.stop_ids)}
    return load_merged(settings.require_model(), settings.engine, None), prompts, options


def sequential(work: Path, samples: int, repeats: int) -> list[float]:
    """Samples a second with one `generate` call each, on a random share of the search's own requests."""
    import torch

    rates = []
    for repeat in range(repeats):
        model, prompts, options = _plain_model(work, repeat)
        drawn = random.Random(repeat).sample(prompts, min(samples, len(prompts)))
        chosen = [torch.tensor([prompt], device=model.device) for prompt in drawn]
        model.generate(chosen[0][:, :50], **options | {"max_new_tokens": 2})
        started = time.perf_counter()
        for ids in chosen:
            model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        rates.append(len(chosen) / (time.perf_counter() - started))
    return rates


def continuous(work: Path, samples: int) -> float:
    """Samples a second of transformers' own continuous batching, given a stretch of those requests all at once."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    model, prompts, options = _plain_model(work, 0)
    limits = ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=512) if model.device.type == "cpu" else None
    started = time.perf_counter()
    outputs = model.generate_batch(prompts[:samples], GenerationConfig(**options), limits)
    return sum(bool(output.generated_tokens) for output in outputs.values()) / (time.perf_counter() - started)
