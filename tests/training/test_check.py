"""What `agentr check` finds out about the model, the trainer and the machine."""

import itertools
import math
import os
from pathlib import Path

import pytest
import torch

from agentr.model import gpu
from agentr.samplers.base import Generated
from agentr.samplers.local.sampler import TransformersSampler
from agentr.training.scoring import Scorer
from tests import tiny
from tests.commands.test_commands import forbid_models
from tests.support import VAULT, agentr, sets

QUICK = sets(search__simulations=1, search__rollouts=1, search__width=1, search__depth=1, sampling__max_tokens=4)
QUICK += sets(engine__cache_gb=0.01, engine__dtype="float32", warm_start__demonstrations=1)


def check(model, *more):
    found = agentr("check", "--env", VAULT, "--model", model, "--tasks", 1, "--json", *QUICK, *more).json
    problems = {each["check"]: f"{each['problem']} {each['remedy']}" for each in found["problems"]}
    return problems, dict(line.split(": ", 1) for line in found["passed"])


@pytest.mark.parametrize("rank", [64, "full"])
def test_a_sound_model_is_trained_and_sampled_through_its_adapter(rank, tiny_model):
    problems, passed = check(tiny_model, *sets(train__rank=rank))
    assert not problems and "384 tokens" in passed["training"] and "by 0.000 a token" in passed["adapter"]


def test_a_backend_that_ignores_the_adapter_is_a_problem(tiny_model, monkeypatch):
    use = TransformersSampler.use
    monkeypatch.setattr(TransformersSampler, "use", lambda self, adapter: use(self, None))
    assert "exactly as it did before" in check(tiny_model)[0]["adapter"]


def test_rounding_does_not_hide_an_ignored_adapter(tiny_model, monkeypatch):
    use, generate, calls = TransformersSampler.use, TransformersSampler.generate, itertools.count()

    async def rounded(*arguments):
        generated, noise = await generate(*arguments), 1e-4 * (next(calls) % 2)
        return Generated(generated.ids, [each - noise for each in generated.logprobs])

    monkeypatch.setattr(TransformersSampler, "use", lambda self, adapter: use(self, None))
    monkeypatch.setattr(TransformersSampler, "generate", rounded)
    assert "exactly as it did before" in check(tiny_model)[0]["adapter"]


def test_a_backend_that_runs_another_policy_is_a_problem(tiny_model, monkeypatch):
    generate = TransformersSampler.generate

    async def surer(*arguments):
        generated = await generate(*arguments)
        return Generated(generated.ids, [each / 2 for each in generated.logprobs])

    monkeypatch.setattr(TransformersSampler, "generate", surer)
    assert "differ from the trainer's" in check(tiny_model)[0]["adapter"]


@pytest.mark.parametrize(
    ("fails", "error", "told"),
    [
        (lambda length: length < 128, ValueError("no valid choices"), "ValueError: no valid choices"),
        (lambda length: length > 128, torch.OutOfMemoryError("no room"), "train.max_length"),
    ],
)
def test_a_batch_that_fails_only_when_short_or_long_is_found(fails, error, told, scripted, tiny_model, monkeypatch):
    def forward(scorer, sequences, reading, real=Scorer.forward):
        if fails(len(sequences[0].ids)):
            raise error
        return real(scorer, sequences, reading)

    monkeypatch.setattr(Scorer, "forward", forward)
    assert told in check(tiny_model)[0]["training"]
    assert not check(tiny_model, "--no-train")[0]


def test_a_step_that_is_not_finite_is_a_problem(scripted, tmp_path):
    model = tiny.model()
    model.model.norm.weight.data.fill_(math.inf)
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert "a loss of nan" in check(tmp_path)[0]["training"]


def test_a_model_that_is_cut_off_while_it_thinks_is_named(tiny_model, monkeypatch):
    async def think(self, prompt, request, max_tokens):
        return Generated(self.text.template.tokenizer.encode("<think>" + "hm, " * 99)[:max_tokens])

    monkeypatch.setattr(TransformersSampler, "generate", think)
    problems, _ = check(tiny_model, "--no-train", *sets(warm_start__demonstrations=0, sampling__max_tokens=20))
    assert "cut off at 20 tokens" in problems["thinking"] and "enable_thinking=false" in problems["thinking"]


@pytest.mark.parametrize(
    ("share", "more", "told"),
    [
        (0.9, [], "Sampling needs"),
        (0.9, sets(engine__vllm__tensor_parallel_size=2), "train.load_in_4bit=true"),
        (3.9, sets(train__rank="full"), "Give train.rank a number"),
    ],
)
def test_a_model_that_cannot_fit_is_found_before_it_loads(share, more, told, tiny_model, monkeypatch):
    size = (Path(tiny_model) / "model.safetensors").stat().st_size
    monkeypatch.setattr("agentr.commands.check.hardware.free_bytes", lambda device: 0.98 * share * size)
    forbid_models(monkeypatch)
    assert told in check(tiny_model, *more)[0]["memory"]


@pytest.mark.parametrize(("build", "told"), [("13.0", "needs driver 580"), (None, "has no CUDA")])
def test_a_gpu_that_cuda_cannot_start_is_named(build, told, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10G, 535.104.05'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    problem = check(tiny_model)[0]["GPU"]
    assert told in problem and "NVIDIA A10G" in problem and "engine.device=cpu" in problem
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.idle_gpu() is None
