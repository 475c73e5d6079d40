"""Prefill, decoding and training, against the time that this machine needs for their unavoidable work."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable
from datetime import date
from typing import Any

import torch
from torch import nn

from agentr.chat.messages import Conversation, Message
from agentr.config import Engine, load_settings
from agentr.envs.builtin.alfworld.env import ALFWorld
from agentr.model.loading import load_merged
from agentr.model.source import load_text
from agentr.samplers.local.drawing import Job
from agentr.samplers.local.sampler import load_engine
from agentr.training.examples import tokenise
from agentr.training.factory import open_trainer
from agentr.training.fitting import fit

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 64, 400, 64
PREFILL_ROWS = 1024
TRAINED_GAMES = 16


def _seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _fastest(work: Callable[[], Any], tries: int = 4) -> float:
    return min(_seconds(work) for _ in range(tries))


def _products(layers: list[nn.Linear], rows: int) -> float:
    """Seconds for each layer's matrix product, once, by the fastest of PyTorch, oneDNN and our own kernel."""
    like = layers[0].weight
    inputs = {size: like.new_empty(rows, size).normal_() for size in {layer.in_features for layer in layers}}

    def multiply(forms: list[Any]) -> None:
        for form, layer in zip(forms, layers, strict=True):
            form(inputs[layer.in_features])

    kinds = [layers]
    if like.is_cpu:
        from agentr.cpu.packed import PackedLinear, onednn_product

        kinds += [list(map(PackedLinear, layers)), [onednn_product(each.weight, each.bias) for each in layers]]
    return min(_fastest(lambda forms=forms: multiply(forms)) for forms in kinds)


def _limits(name: str) -> tuple[float, float]:
    """The least seconds for the prefill, and for the decoding."""
    model = load_merged(name, Engine(), None)
    head = model.get_output_embeddings()
    body = [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer is not head]
    prefill = _products(body, PREFILL_ROWS) * PROMPTS * PROMPT_TOKENS / PREFILL_ROWS + _products([head], PROMPTS)
    config = model.config
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache = head.weight.new_ones(PROMPTS * (PROMPT_TOKENS + NEW_TOKENS // 2), width)
    read = min(_fastest(cache.sum), _fastest(lambda: cache @ cache[0]))
    return prefill, (_products([*body, head], PROMPTS) + read) * (NEW_TOKENS - 1)


def _run(engine: Any, prompts: list[list[int]], new_tokens: int) -> None:
    engine.waiting.extend(
        Job(prompt, new_tokens, (1.0, 1.0, 0), seed, lambda _: False) for seed, prompt in enumerate(prompts)
    )
    while engine.busy:
        engine.step()


@torch.inference_mode()
def against_limits(model: str, seed: int) -> dict[str, float]:
    """The prefill yields each prompt's first new token, and the decoding the others."""
    prefill_limit, decode_limit = _limits(model)
    engine = load_engine(model, Engine(), None)
    engine.drafting = False  # the limit is that of one pass for each token
    draw, tokens = random.Random(seed), range(engine.model.config.vocab_size)
    warm_up, *prompts = (draw.choices(tokens, k=PROMPT_TOKENS) for _ in range(PROMPTS + 1))
    _run(engine, [warm_up], 2)
    before = engine.computed_tokens
    prefill = _seconds(lambda: _run(engine, prompts, 1))
    decode = _seconds(lambda: _run(engine, prompts, NEW_TOKENS))
    if engine.computed_tokens - before != PROMPTS * (PROMPT_TOKENS + NEW_TOKENS - 1):
        raise RuntimeError("The cache did not hold all prompts, so the two phases cannot be timed apart.")
    return {
        "prefill_vs_limit": prefill_limit / prefill,
        "decode_vs_limit": decode_limit / decode,
        "prefill_rate": PROMPTS * PROMPT_TOKENS / prefill,
        "decode_rate": PROMPTS * (NEW_TOKENS - 1) / decode,
    }


def _demonstration(game: ALFWorld, task: str) -> Conversation:
    first = game.reset(task, 0)
    messages = [Message("system", game.instructions), Message("user", first)]
    for action in game.demonstration():
        messages += [
            Message("assistant", f"Action: {action}", loss=True),
            Message("user", game.step(action).observation),
        ]
    return Conversation(tuple(messages[:-1]))


def training_against_limit(model: str, seed: int) -> dict[str, float]:
    """Steps of two ALFWorld demonstrations. A frozen layer needs two products, and each of LoRA's factors three."""
    settings = load_settings(overrides={"model": model, "train": {"rank": 32, "batch_rows": 2}})
    game = ALFWorld()
    rows = [_demonstration(game, task) for task in random.Random(seed).sample(game.tasks("train"), TRAINED_GAMES + 2)]
    examples = list(tokenise(rows, load_text(settings.actor, date.today()).template, 8192, Counter()))
    with torch.inference_mode():
        plain = load_merged(model, Engine(), None)
        head = plain.get_output_embeddings()
        body = [layer for layer in plain.modules() if isinstance(layer, nn.Linear) and layer is not head]
        frozen = sum(layer.weight.numel() for layer in body)
        for_each_weight = _products(body, PREFILL_ROWS) / PREFILL_ROWS / frozen
    with open_trainer(settings.actor, None, seed) as trainer:
        asyncio.run(fit(trainer, examples[:2], 1, seed))  # compiles the kernels
        before = trainer.scorer.computed_tokens
        seconds = _seconds(lambda: asyncio.run(fit(trainer, examples[2:], 1, seed)))
        tokens = trainer.scorer.computed_tokens - before
        adapter = sum(weight.numel() for weight in trainer.parameters.values())
    predicted = sum(example.trained_tokens for example in examples[2:])
    limit = for_each_weight * (tokens * (2 * frozen + 3 * adapter) + predicted * 2 * head.weight.numel())
    return {"train_vs_limit": limit / seconds, "train_rate": tokens / seconds}
