"""The CPU's kernels against PyTorch, at sizes that leave every kind of remainder."""

import random

import numpy as np
import pytest
import torch

import agentr
from agentr.errors import UsageError
from agentr.model import lean
from agentr.model.attention import Segment
from agentr.model.fused import fuse
from agentr.model.kernels.attention import SpanAttention
from agentr.model.kernels.linear import ADD, MULTIPLY, SILU, Panels
from agentr.model.prepacked import prepack
from agentr.model.probe import enable_tree_attention
from agentr.samplers.local import cache, tree_engine
from agentr.samplers.local.tree_engine import TreeEngine
from tests import tiny
from tests.samplers.test_local import ask, assert_plain, branching_prompts, engine_for, finish, job, sample


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(0, 8, 32), (1, 1, 1), (7, 33, 50), (13, 64, 96), (140, 70, 448)]
)
def test_a_product_equals_pytorchs(rows, inputs, outputs, int8):
    torch.manual_seed(0)
    weight = torch.randint(-127, 128, (outputs, inputs)).float()
    weight[:, 0] = 127  # so that 8 bits hold the weights exactly
    weight *= torch.rand(outputs, 1) / 100
    bias, given, other = torch.randn(outputs), torch.randn(1, rows, inputs), torch.randn(1, rows, outputs)
    panels, expected = Panels(weight, bias, int8), given @ weight.T + bias
    for how, right in ((ADD, other + expected), (MULTIPLY, other * expected), (SILU, expected * expected.sigmoid())):
        got = panels.apply(given, how, None if how == SILU else other.clone())
        torch.testing.assert_close(got, right, atol=5e-3 if int8 else 1e-4, rtol=0)


def test_8_bit_sums_cannot_overflow_and_hide_no_nan():
    given = torch.ones(3, 20_000)
    given[1], given[2, 5] = 0, torch.nan
    got = Panels(torch.ones(1, 20_000), None, True).apply(given)[:, 0]
    assert got.tolist() == pytest.approx([20_000, 0, torch.nan], rel=2e-3, nan_ok=True)


def test_silu_holds_at_extremes():
    given = torch.tensor([[-1e4], [-60.0], [0.0], [60.0], [1e4]])
    got = Panels(torch.ones(1, 1), None, False).apply(given, SILU)
    torch.testing.assert_close(got, torch.nn.functional.silu(given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(12))
def test_attention_on_a_random_tree_equals_that_of_each_path(seed, dtype):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    group, size, width = rng.choice([1, 3, 8]), rng.choice([8, 40, 64]), rng.choice([8, 40, 64])
    window, free = rng.choice([None, None, 3, 110]), rng.sample(range(6000), 6000)
    paths, segments = [[]], []
    for _ in range(rng.choice([2, 20])):
        stem, queries = rng.choice(paths), rng.choice([1, 1, 1, 2, 13, 70])
        new = rng.choice([0, 5, 200]) + queries
        paths.append(stem[: rng.randint(len(stem) // 2, len(stem))] + [free.pop() for _ in range(new)])
        segments.append(Segment(np.array(paths[-1]), queries))
    segments.sort(key=lambda segment: segment.keys.tolist())
    slots = torch.from_numpy(np.concatenate([keys[-queries:] for keys, queries in segments]))
    fresh = [torch.randn(len(slots), *shape).to(dtype) for shape in ((2 * group, size), (2, size), (2, width))]
    keys, values = (SpanAttention.new_table(part.transpose(0, 1), 6000).normal_() for part in fresh[1:])
    got = iter(SpanAttention(segments, slots).attend(fresh, keys, values, 0.3, window))
    assert torch.equal(keys[:, slots].transpose(0, 1), fresh[1])
    ends = [path[: end + 1] for path, queries in segments for end in range(len(path) - queries, len(path))]
    for query, path in zip(fresh[0].float(), ends, strict=True):
        seen = path[-(window or 0) :]
        weights = (query.view(2, group, size) @ keys[:, seen].float().mT * 0.3).softmax(-1)
        expected = (weights @ values[:, seen].float()).flatten(0, 1)
        torch.testing.assert_close(next(got).float(), expected, atol=2e-5 if dtype == torch.float32 else 0.02, rtol=0)


def _lean_model(kind, monkeypatch):
    windowed = {"use_sliding_window": True, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    extra = windowed if "qwen" in kind else tiny.ARCHITECTURES[kind]
    monkeypatch.setitem(tiny.ARCHITECTURES, kind, extra | {"head_dim": 32, "intermediate_size": 64})


def _is_lean(model):
    return all(getattr(layer.forward, "func", None) is lean.lean_pass for layer in model.model.layers)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_lean_pass_equals_the_plain_model(kind, monkeypatch):
    _lean_model(kind, monkeypatch)
    engine = engine_for(kind)
    assert _is_lean(engine.model)
    prompts = [*branching_prompts(8), list(range(400)) * 2]
    assert_plain(kind, finish(engine, [job(prompt, temperature=0.7) for prompt in prompts], joining=4))


@pytest.mark.parametrize(("dtype", "int8"), [(torch.bfloat16, False), (torch.float32, True)])
def test_the_lean_pass_stays_close_with_fewer_bits(dtype, int8, monkeypatch):
    _lean_model("qwen3", monkeypatch)
    model, plain = (tiny.model("qwen3", initializer_range=0.05).requires_grad_(False) for _ in range(2))
    prepack(model.to(dtype), int8=int8)
    fuse(model)
    for layer in model.model.layers:  # also on a processor for which oneDNN has no bfloat16
        monkeypatch.setattr(layer, "forward", lean.lean_pass.__get__(layer))
    assert enable_tree_attention(model, cache.Uncached) is None
    for done in finish(TreeEngine(model, 1e7), [job(prompt, temperature=1.0) for prompt in branching_prompts(6)]):
        expected = plain(torch.tensor([done.prompt + done.ids])).logits[0, len(done.prompt) - 1 : -1].log_softmax(-1)
        assert 1e-5 < np.abs(done.logprobs - expected[range(6), done.ids].numpy()).max() < 0.03


def test_the_gpus_layout_is_right_on_a_cpu(monkeypatch):
    monkeypatch.setattr(tree_engine, "cached_layout", cache._GpuLayout)
    assert_plain("mistral", finish(engine_for("mistral"), [job(prompt) for prompt in branching_prompts(9)], joining=3))


def test_int8_reaches_the_sampler(tiny_model):
    request = ask(temperature=0.0, logprobs=True)
    (exact,), (rounded,) = (
        sample(tiny_model, request, engine={"int8": on, "dtype": "float32"}) for on in (False, True)
    )
    assert 1e-5 < abs(exact.logprobs[0] - rounded.logprobs[0]) < 0.2


def test_int8_is_refused_where_it_would_do_nothing_or_harm(tiny_model, tmp_path):
    given = {"model": tiny_model, "env": "textcraft", "engine": {"int8": True}, "out": tmp_path}
    with pytest.raises(UsageError, match=r"engine\.int8"):
        agentr.rl(**given)
    with pytest.raises(UsageError, match=r"engine\.int8"):
        agentr.build_trees(**given, backend="openai", server="http://127.0.0.1:9/v1")
