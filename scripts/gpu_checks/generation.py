"""What a sampler says of its own tokens, against what plain transformers says of them."""

import asyncio
import random
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import numpy as np

from agentr.chat.messages import Message
from agentr.config import ModelSpec
from agentr.samplers.backends import make_sampler
from agentr.samplers.base import Completion, Request
from agentr.training.examples import Tokens
from gpu_checks import plain
from gpu_checks.shared import Rig, require

_WORDS = ["search", "take", "the", "key", "from", "a", "chest", "and", "craft", "one", "red", "item", "with", "it"]
_FLOAT32_GAP = 1e-3


def _requests(rig: Rig) -> list[Request]:
    """Make requests that share prefixes, as a tree's do. The longer ones pass Gemma's sliding window."""
    rng = random.Random(0)
    words = rng.choices(_WORDS, k=rig.sized(900, tiny=40))
    requests = []
    for seed in range(12):
        shared = words[: len(words) * (seed % 4 + 1) // 4]
        text = " ".join(shared + rng.choices(_WORDS, k=seed // 4 * 5))
        requests.append(Request([Message("user", text)], seed, rig.sized(24, tiny=6), logprobs=True))
    return requests


async def _sample(spec: ModelSpec, requests: list[Request], adapters: Sequence[Path | None]) -> list[list[Completion]]:
    """Sample through each adapter in turn. Before the last, the sampler gives up its memory as it does for training."""
    sampler = make_sampler(spec, date.today())
    replies = []
    try:
        for adapter in adapters:
            if len(replies) == len(adapters) - 1:
                await sampler.release()
            await sampler.use(adapter)
            replies.append(await asyncio.gather(*map(sampler.sample, requests)))
    finally:
        await sampler.close()
    return replies


def _rows(replies: Sequence[Completion]) -> list[Tokens]:
    rows = []
    for reply in replies:
        ids = np.array([*reply.prompt_ids, *reply.token_ids], dtype=np.int32)
        rows.append(Tokens(ids, np.arange(len(reply.prompt_ids), len(ids))))
    return rows


def _sampled(replies: Sequence[Completion]) -> np.ndarray:
    return np.concatenate([reply.logprobs for reply in replies])


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.abs(one - other).mean())


def generation(rig: Rig, shape: str, backend: str = "transformers") -> str:
    """In float32, the log-probabilities are the plain model's. In bfloat16, they are about as close as its own."""
    model, requests = rig.model(shape), _requests(rig)
    replies = {}
    for dtype in ("float32", "bfloat16"):
        spec = rig.spec(shape, {"engine.dtype": dtype, "backend": backend, "engine.vllm": {"enable_lora": False}})
        (replies[dtype],) = asyncio.run(_sample(spec, requests, [None]))
    rounded = plain.scores(plain.load_plain(model, "bfloat16", rig.device), _rows(replies["bfloat16"]))
    reference = plain.load_plain(model, "float32", rig.device)
    expected = {dtype: plain.scores(reference, _rows(each)) for dtype, each in replies.items()}
    gaps = {dtype: _gap(_sampled(each), expected[dtype]) for dtype, each in replies.items()}
    rounding = _gap(rounded, expected["bfloat16"])
    figures = (
        f"log-probabilities within {gaps['float32']:.1e} in float32, and {gaps['bfloat16']:.3f} in bfloat16 "
        f"(transformers: {rounding:.3f})"
    )
    require(gaps["float32"] < _FLOAT32_GAP and gaps["bfloat16"] < 2 * rounding, figures)
    return figures


def adapters(rig: Rig, backend: str = "transformers") -> str:
    """After each swap, the sampler is PEFT's model with that adapter, and is far from the one before."""
    shape = "smollm2-135m"
    model, folder = rig.model(shape), rig.work / f"adapters-{backend}"
    large = rig.sized(0.01, tiny=0.05)
    sizes = [large, large, 1e-4, large]  # a merge in bfloat16 would round the small one away, so it stays unmerged
    saved = [plain.save_adapter(model, folder / str(n), rig.device, seed=n, size=sizes[n]) for n in range(len(sizes))]
    turns = [None, *saved, saved[0]]
    spec = rig.spec(shape, {"engine.dtype": "bfloat16", "backend": backend})
    replies = asyncio.run(_sample(spec, _requests(rig), turns))
    references = {adapter: plain.load_plain(model, "float32", rig.device, adapter) for adapter in set(turns)}
    own, stale = [], []
    for before, adapter, sampled in zip(turns, turns[1:], replies[1:], strict=False):
        own.append(_gap(_sampled(sampled), plain.scores(references[adapter], _rows(sampled))))
        stale.append(_gap(_sampled(sampled), plain.scores(references[before], _rows(sampled))))
    figures = f"{len(own)} swaps, each within {max(own):.3f} of PEFT, and {min(stale):.3f} or more from the last"
    require(max(own) < min(stale) / 4, figures)
    return figures
