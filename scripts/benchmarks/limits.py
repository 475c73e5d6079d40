"""Prefill and decoding of distinct prompts, against the time that this machine needs for their unavoidable work."""

import random
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from agentr.config import Engine
from agentr.model.loading import load_merged
from agentr.samplers.local.drawing import Job
from agentr.samplers.local.sampler import load_engine

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 64, 400, 64
PREFILL_ROWS = 1024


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
