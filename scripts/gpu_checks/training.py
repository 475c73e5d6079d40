"""Packed training against plain transformers, FlexAttention against dense attention, and what fits in memory."""

import time
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig

from agentr.model.memory import free_memory
from agentr.training.checkpoints import load_state, save_state
from agentr.training.examples import Example, Tokens
from agentr.training.factory import open_trainer
from agentr.training.fitting import with_reference
from agentr.training.flex import FlexLayout
from agentr.training.objectives import Dpo, Sft
from agentr.training.packing import pack_tree
from agentr.training.plan import plan_memory
from agentr.training.trainer import Trainer
from gpu_checks import plain
from gpu_checks.shared import GIB, Rig, require

_FLOAT32_ERROR = 1e-3
_BFLOAT16_ERROR = 0.02  # of one attention layer


def tree_rows(length: int, count: int = 4, seed: int = 0) -> list[Tokens]:
    """Make rows that leave one path at different places in its second half. Their last quarters are trained."""
    rng = np.random.default_rng(seed)
    stem = rng.integers(2, 4000, length, dtype=np.int32)
    rows = []
    for fork in rng.integers(length // 2, length, count):
        ids = np.concatenate([stem[:fork], rng.integers(2, 4000, length - fork, dtype=np.int32)])
        rows.append(Tokens(ids, np.arange(length * 3 // 4, length)))
    return rows


def _examples(rows: Sequence[Tokens]) -> list[Example]:
    return [Example((row,)) for row in rows]


def _require_flex(rig: Rig, trainer: Trainer) -> None:
    require(trainer.scorer.packed, "The rows were not packed.")
    require(rig.cpu or trainer.scorer.flex, "FlexAttention was not used.")


def _compilations() -> int:
    """Count the graphs that were compiled. Past Dynamo's limit, FlexAttention would build the whole score matrix."""
    require(not counters["unimplemented"], f"Some code ran uncompiled: {list(counters['unimplemented'])}"[:300])
    return counters["stats"]["unique_graphs"]


def packed_training(rig: Rig, shape: str, dtype: str, *, packs: bool = True) -> str:
    """Scores and gradients of trees of many sizes equal those of separate rows, as far as the dtype allows."""
    model = rig.model(shape)
    adapter = plain.save_adapter(model, rig.work / f"adapter-{shape}-{dtype}", rig.device, seed=0, size=0.005)
    trees = [tree_rows(length) for length in rig.sized((12, 50, 128, 200, 700, 1500), tiny=(12, 50))]
    rows = [row for tree in trees for row in tree]

    def by_transformers(dtype: str) -> tuple[np.ndarray, list[Tensor]]:
        free_memory()
        reference, gradients = plain.load_plain(model, dtype, rig.device, adapter), []
        reference.gradient_checkpointing_enable()
        reference.train()
        for tree in trees:
            plain.backward(reference, tree)
            gradients.append(plain.take_gradient(reference))
        return plain.scores(reference, rows), gradients

    scores, gradients = [], []
    spec = rig.spec(shape, {"engine.dtype": dtype, "train.gradient_checkpointing": shape != "smollm2-135m"})
    with open_trainer(spec, adapter, 0) as trainer:
        if packs:
            _require_flex(rig, trainer)
        for tree in trees:
            scores += [each.logprobs for each in trainer.score(tree)]
            trainer.backward(_examples(tree), Sft())
            gradients.append(plain.take_gradient(trainer.adapted))
    exact_scores, exact_gradients = by_transformers("float32")
    gap = float(np.abs(np.concatenate(scores) - exact_scores).mean())
    error = max(map(plain.relative_error, gradients, exact_gradients))
    figures = f"gradients within {error:.1e} and scores within {gap:.1e} of float32's"
    allowed_gap = allowed_error = _FLOAT32_ERROR
    if dtype == "bfloat16":
        rounded_scores, rounded_gradients = by_transformers(dtype)
        rounded_gap = float(np.abs(rounded_scores - exact_scores).mean())
        rounded_error = max(map(plain.relative_error, rounded_gradients, exact_gradients))
        figures += f" (transformers: {rounded_error:.1e} and {rounded_gap:.1e})"
        allowed_gap, allowed_error = 2 * rounded_gap, 2 * rounded_error
    require(gap < allowed_gap and error < allowed_error, figures)
    return f"{figures}; {_compilations()} compilations"


def flex_attention(rig: Rig, shape: str) -> str:
    """One layer's output and gradients in bfloat16, against each row's dense attention in float32."""
    config = AutoConfig.from_pretrained(rig.model(shape))
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    windows = {None, getattr(config, "sliding_window", None)}
    lengths = rig.sized((5, 64, 129, 700, 3000, 8192), tiny=(5, 100))
    backwards = not rig.cpu  # a CPU has only the forward pass
    errors = []
    for length, window in product(lengths, windows):
        pack = pack_tree(tree_rows(length))
        sizes = [(1, len(pack.tokens), count, config.head_dim) for count in heads]
        parts = [torch.randn(size, dtype=torch.bfloat16, device=rig.device).transpose(1, 2) for size in sizes]
        exact = [part.float().requires_grad_(backwards) for part in parts]
        parts = [part.requires_grad_(backwards) for part in parts]
        scale = config.head_dim**-0.5
        found = FlexLayout(pack.segments, torch.device(rig.device)).attend(*parts, scale, window)
        expected = torch.cat([_dense(exact, keys, queries, window) for keys, queries in pack.segments], dim=1)
        errors.append(plain.relative_error(found.detach(), expected.detach()))
        if backwards:
            upstream = torch.randn_like(found)
            ours, theirs = torch.autograd.grad(found, parts, upstream), torch.autograd.grad(expected, exact, upstream)
            errors += map(plain.relative_error, ours, theirs)
    passes = rig.sized("outputs and gradients", tiny="outputs")
    figures = f"{passes} within {np.max(errors):.1e}, on trees of up to {len(pack.tokens):,} tokens"
    require(np.max(errors) < _BFLOAT16_ERROR, figures)
    return f"{figures}; {_compilations()} compilations"


def _dense(parts: Sequence[Tensor], path: np.ndarray, queries: int, window: int | None) -> Tensor:
    """Attend from the last tokens of one path to the whole of it."""
    group = parts[0].shape[1] // parts[1].shape[1]
    query = parts[0][:, :, path[-queries:]]
    key, value = (part[:, :, path].repeat_interleave(group, dim=1) for part in parts[1:])
    places = torch.arange(len(path), device=query.device)
    distance = places[-queries:, None] - places
    visible = (distance >= 0) & (distance < (window or len(path)))
    return scaled_dot_product_attention(query, key, value, visible).transpose(1, 2)


def peak_memory(rig: Rig, gib: int, *, in_4bit: bool = False) -> str:
    """Under default settings, Qwen3-8B learns from the longest rows, every token trained, in this much memory."""
    spec, length = rig.spec("qwen3-8b", {}), rig.sized(8192, tiny=64)
    rows = [Tokens(tree_rows(length, seed=seed)[0].ids, np.arange(1, length)) for seed in range(2)]
    rig.cap_memory(gib)
    if rig.cpu and in_4bit:  # a CPU has no cap to force the choice
        spec = rig.spec("qwen3-8b", {"train.load_in_4bit": True})
    losses, plan = [], plan_memory(spec, torch.device(rig.device))
    with open_trainer(spec, None, 0) as trainer:
        _require_flex(rig, trainer)
        require(getattr(trainer.scorer.model, "is_loaded_in_4bit", False) == in_4bit, "4 bits were wrongly chosen.")
        for _ in range(3):
            losses.append(trainer.backward(_examples(rows), Sft())["loss"])
            trainer.update(rig.sized(1e-4, tiny=1e-2))
        require(not trainer.count_left_out(_examples(rows)), "A row was left out.")
    figures = f"rows of {length:,} tokens, loss from {losses[0]:.2f} to {losses[-1]:.2f}"
    require(losses[-1] < losses[0], figures)
    if rig.cpu:
        return figures
    refused = torch.cuda.memory_stats()["num_ooms"]
    figures += f", peak {torch.cuda.max_memory_allocated() / GIB:.1f} of {gib} GiB"
    figures += f" (planned: {plan.needed / GIB:.1f}), {refused} passes redone"
    require(not refused and torch.cuda.max_memory_allocated() <= plan.needed, figures)
    return figures


def row_too_long(rig: Rig) -> str:
    """When memory really runs out, the row at fault is left out, and the others give their own gradient."""
    short, long = _examples(tree_rows(200)), _examples(tree_rows(8192, count=1, seed=1))
    with open_trainer(rig.spec("qwen3-8b-cut", {}), None, 0) as trainer:
        trainer.backward(short, Sft())
        expected = plain.take_gradient(trainer.adapted) * Sft().count(short) / Sft().count(short + long)
        free_memory()
        rig.cap_memory(torch.cuda.memory_reserved() / GIB + 1.5)
        trainer.backward(short + long, Sft())
        error = plain.relative_error(plain.take_gradient(trainer.adapted), expected)
        left_out = (trainer.count_left_out(long), trainer.count_left_out(short))
    figures = f"{left_out[0]} long and {left_out[1]} short rows left out, and the gradient within {error:.3f}"
    require(left_out == (1, 0) and error < 0.05, figures)
    return figures


def all_weights(rig: Rig) -> str:
    """DPO trains every weight, and a second trainer goes on from the stored state as the first does."""
    spec = rig.spec("smollm2-135m", {"train.rank": "full", "engine.dtype": "bfloat16"})
    pairs = [Example(tuple(tree_rows(rig.sized(300, tiny=20), count=2, seed=seed))) for seed in range(4)]
    state = rig.work / "all-weights.safetensors"

    def steps(trainer: Trainer, count: int) -> list[float]:
        rows, losses = with_reference(trainer, pairs), []
        for _ in range(count):
            losses.append(trainer.backward(rows, Dpo(0.01))["loss"])
            trainer.update(rig.sized(1e-5, tiny=1e-4))
        return losses

    with open_trainer(spec, None, 0) as trainer:
        first = steps(trainer, 2)[0]
        save_state(trainer, state, "checklist")
        before, unbroken = steps(trainer, 2)
    with open_trainer(spec, None, 0) as trainer:
        load_state(trainer, state, "checklist")
        resumed = steps(trainer, 2)[-1]
    figures = f"loss from {first:.3f} to {before:.3f}, then {unbroken:.3f}, and {resumed:.3f} after resuming"
    require(abs(first - np.log(2)) < 0.01 and abs(resumed - unbroken) < (before - unbroken) / 4, figures)
    return figures


def training_speed(rig: Rig) -> str:
    """Time a step on a tree of 32 rows, packed and by plain transformers. Both have run once before."""
    shape = "qwen3-8b"
    rows = tree_rows(rig.sized(1024, tiny=32), count=32)
    adapter = rig.work / "timed-adapter"
    with open_trainer(rig.spec(shape, {"engine.dtype": "bfloat16"}), None, 0) as trainer:
        trainer.save(adapter)
        trainer.backward(_examples(rows), Sft())
        trainer.adapted.zero_grad()
        started = time.perf_counter()
        trainer.backward(_examples(rows), Sft())
        ours = time.perf_counter() - started  # reading the loss has waited for the device
        gradient = plain.take_gradient(trainer.adapted)
    reference = plain.load_plain(rig.model(shape), "bfloat16", rig.device, adapter)
    plain.backward(reference, rows[:1])
    reference.zero_grad()
    started = time.perf_counter()
    with torch.autocast(rig.device, torch.bfloat16):
        plain.backward(reference, rows)
    theirs = time.perf_counter() - started
    error = plain.relative_error(gradient, plain.take_gradient(reference))
    figures = f"{ours:.2f} s against {theirs:.2f} s a row at a time, {theirs / ours:.1f}x; gradients within {error:.3f}"
    require(error < 0.2, figures)
    return figures
