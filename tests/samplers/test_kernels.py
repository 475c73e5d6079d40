"""The CPU's kernels against PyTorch, at sizes that leave every kind of remainder."""

import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import agentr
from agentr.config import Engine
from agentr.cpu import lean, projections
from agentr.cpu.kernels import tiles
from agentr.cpu.kernels.attention import SpanAttention
from agentr.cpu.kernels.attention_gradients import SpanLayout
from agentr.cpu.kernels.linear import Panels
from agentr.errors import UsageError
from agentr.model.attention import Segment
from agentr.model.blocks import BlockAttention, BlockLayout
from agentr.samplers.local.sampler import load_engine
from tests import tiny
from tests.samplers.test_local import (
    ask,
    assert_plain,
    branching_prompts,
    engine_for,
    finish,
    job,
    sample,
    with_kernels,
)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(0, 8, 32), (1, 1, 1), (7, 33, 50), (13, 64, 96), (140, 70, 448)]
)
def test_a_product_equals_pytorchs(rows, inputs, outputs, int8):
    torch.manual_seed(0)
    weight = torch.randint(-127, 128, (outputs, inputs)).float()
    weight[:, 0] = 127  # so that 8 bits hold the weights exactly
    weight *= torch.rand(outputs, 1) / 100
    bias, given = torch.randn(outputs), torch.randn(1, rows, inputs)
    got = Panels(weight, bias, int8)(given)
    torch.testing.assert_close(got, given @ weight.T + bias, atol=5e-3 if int8 else 1e-4, rtol=0)


def test_8_bit_sums_cannot_overflow_and_hide_no_nan():
    given = torch.ones(3, 20_000)
    given[1], given[2, 5] = 0, torch.nan
    got = Panels(torch.ones(1, 20_000), None, True)(given)[:, 0]
    assert got.tolist() == pytest.approx([20_000, 0, torch.nan], rel=2e-3, nan_ok=True)


def test_silu_holds_at_extremes():
    given = torch.tensor([-1e4, -60.0, 0.0, 60.0, 1e4]).repeat(16)
    got = projections.Swiglu().forward(given, torch.ones_like(given))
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
    keys, values = (SpanAttention.new_table(part, 6000).normal_() for part in fresh[1:])
    got = iter(SpanAttention(segments, slots).attend(fresh, keys, values, 0.3, window))
    assert torch.equal(keys[:, slots].transpose(0, 1), fresh[1])
    ends = [path[: end + 1] for path, queries in segments for end in range(len(path) - queries, len(path))]
    for query, path in zip(fresh[0].float(), ends, strict=True):
        seen = path[-(window or 0) :]
        weights = (query.view(2, group, size) @ keys[:, seen].float().mT * 0.3).softmax(-1)
        expected = (weights @ values[:, seen].float()).flatten(0, 1)
        torch.testing.assert_close(next(got).float(), expected, atol=2e-5 if dtype == torch.float32 else 0.02, rtol=0)


def test_attentions_gradients_equal_pytorchs():
    torch.manual_seed(0)
    segments = [Segment(np.arange(150), 150), Segment(np.r_[0:110, 150:153], 3)]
    parts = [torch.randn(1, heads, 153, 40, requires_grad=True) for heads in (6, 2, 2)]
    upstream = torch.randn(1, 153, 6, 40)
    got, expected = (
        torch.autograd.grad(layout(segments, torch.device("cpu")).attend(*parts, 0.3, 120), parts, upstream)
        for layout in (SpanLayout, BlockLayout)
    )
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


def run_python(code, folder=Path(__file__).parents[2], **variables):
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.skipif(tiles.WIDTH == 16, reason="without AVX-512, the other tests ran the narrow kernels")
def test_the_kernels_are_right_when_compiled_for_avx2():
    code = """
import torch
from tests.samplers import test_kernels as tests
assert tests.tiles.WIDTH == 16
for int8 in (False, True):
    tests.test_a_product_equals_pytorchs(7, 33, 50, int8)
    tests.test_a_product_equals_pytorchs(140, 70, 448, int8)
for seed in range(12):
    tests.test_attention_on_a_random_tree_equals_that_of_each_path(seed, torch.float32)
tests.test_attentions_gradients_equal_pytorchs()
"""
    run_python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


def test_an_edit_to_a_file_that_a_kernel_inlines_is_not_hidden_by_the_cache(tmp_path):
    kernels = tmp_path / "agentr/cpu/kernels"  # its parents have no __init__.py here, so that nothing else loads
    shutil.copytree(Path(tiles.__file__).parent, kernels, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "agentr/__init__.py").touch()
    code = """
import numpy as np
from agentr.cpu.kernels.rowwise import swiglu
output = np.empty(16, np.float32)
swiglu(1, np.full(16, 50, np.float32), np.full(16, 2, np.float32), output)
print(output[0], len(swiglu.stats.cache_hits))
"""
    assert [run_python(code, tmp_path).stdout for _ in range(2)] == ["100.0 0\n", "100.0 1\n"]
    vectors = kernels / "vectors.py"
    vectors.write_text(vectors.read_text() + "multiply = add\n")
    assert run_python(code, tmp_path).stdout == "52.0 0\n"


PLAIN_RUN = """
import logging, sys
from agentr.config import Engine, ModelSpec
from agentr.samplers.local.sampler import load_engine
from agentr.training.factory import open_trainer
from tests.samplers.test_local import finish, job
from tests.training.test_trainer import Example, Sft, random_tree

def run(kernels):
    spec = ModelSpec(model=MODEL, engine=Engine(kernels=kernels, dtype="float32"))
    engine = load_engine(MODEL, spec.engine, None)
    assert len(finish(engine, [job([1, 2, 3])])[0].ids) == 6
    with open_trainer(spec, None, 0) as trainer:
        assert trainer.scorer.packed and trainer.backward([Example((random_tree(0)[0],))], Sft())["loss"] > 0
        for module in (*engine.model.modules(), *trainer.adapted.modules()):
            assert "forward" not in vars(module) and not type(module).__module__.startswith("agentr")

run("off")
assert not [name for name in sys.modules if name.startswith(("numba", "llvmlite", "agentr.cpu."))]
print("now without numba", file=sys.stderr)
sys.modules["numba"] = None
run("auto")
"""


def test_off_never_imports_numba_and_auto_without_it_runs_plain_and_says_so_once(tiny_model):
    off, auto = run_python(f"MODEL = {tiny_model!r}\n{PLAIN_RUN}").stderr.split("now without numba")
    assert "numba" not in off and auto.count("numba cannot be imported") == 1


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
    engine = with_kernels(model.to(dtype), int8=int8)
    assert _is_lean(model)
    for done in finish(engine, [job(prompt, temperature=1.0) for prompt in branching_prompts(6)]):
        expected = plain(torch.tensor([done.prompt + done.ids])).logits[0, len(done.prompt) - 1 : -1].log_softmax(-1)
        assert 1e-5 < np.abs(done.logprobs - expected[range(6), done.ids].numpy()).max() < 0.03


def test_with_the_kernels_off_the_output_is_the_plain_models(tmp_path):
    tiny.model("mistral").save_pretrained(tmp_path)
    engine = load_engine(str(tmp_path), Engine(kernels="off", dtype="float32", cache_gb=0.01), None)
    assert engine.attention is BlockAttention  # as on a GPU
    assert_plain("mistral", finish(engine, [job(prompt) for prompt in branching_prompts(9)], joining=3))


def test_a_faulty_kernel_gives_way_to_plain_layers_and_the_cache_stays(tmp_path, monkeypatch, caplog):
    _lean_model("llama", monkeypatch)
    tiny.model().save_pretrained(tmp_path)
    monkeypatch.setattr(projections.Swiglu, "forward", lambda self, gate, up: gate * up)
    engine = load_engine(str(tmp_path), Engine(dtype="float32", cache_gb=0.01), None)
    assert engine.attention is BlockAttention and "runs in plain layers" in caplog.text
    assert_plain("llama", finish(engine, [job(prompt) for prompt in branching_prompts(4)]))


def test_int8_reaches_the_sampler(tiny_model):
    request = ask(temperature=0.0, logprobs=True)
    (exact,), (rounded,) = (
        sample(tiny_model, request, engine={"int8": on, "dtype": "float32"}) for on in (False, True)
    )
    assert 1e-5 < abs(exact.logprobs[0] - rounded.logprobs[0]) < 0.2


def test_int8_is_refused_where_it_would_do_nothing_or_harm(tiny_model, tmp_path):
    given = {"model": tiny_model, "env": "textcraft", "engine": {"int8": True}, "out": tmp_path}
    with pytest.raises(UsageError, match=r"engine\.kernels"):
        load_engine(tiny_model, Engine(int8=True, kernels="off"), None)
    with pytest.raises(UsageError, match=r"engine\.int8"):
        agentr.rl(**given)
    with pytest.raises(UsageError, match=r"engine\.int8"):
        agentr.build_trees(**given, backend="openai", server="http://127.0.0.1:9/v1")
