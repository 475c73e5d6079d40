"""Sharing one GPU between vLLM and the trainer, as far as a fake engine can show it; and doing without either."""

import asyncio
import gc
import multiprocessing
import os
import re
import sys
import time
import weakref
from types import SimpleNamespace as Namespace

import psutil
import pytest

from agentr.config import QUICKSTART, load_settings
from agentr.samplers import backends
from agentr.samplers.base import Request
from agentr.samplers.local.sampler import TransformersSampler
from agentr.samplers.vllm.engine import VllmSampler
from agentr.training import factory
from tests import tiny
from tests.commands.players import turns_of
from tests.commands.support import SEARCH, survivors
from tests.samplers import fake_vllm
from tests.samplers.fake_server import closing
from tests.support import ROOT, VAULT, Scripted, agentr, sets, vault_player

SMALL = [*SEARCH, *sets(train__epochs=1, train__rank=2, eval__tasks=1), "--tasks", 2]


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


class PlayingEngine(fake_vllm.FakeEngine):
    async def add_lora(self, lora):
        self.weights[lora.lora_int_id] = lora.lora_int_id

    async def generate(self, prompt, params, request_id, *, lora_request):
        assert not (self.asleep or self.gone)
        tokenizer = self.tokenizer
        if params.get("ignore_eos"):
            ids = [399 if self.damaged else self.weights[lora_request.lora_int_id] if lora_request else 0]
        else:
            reply = vault_player(Request(turns_of(tokenizer.decode(prompt["prompt_token_ids"])), params["seed"], 1))
            ids = [*tokenizer.encode(reply), tokenizer.eos_token_id]
        scores = [{token: Namespace(logprob=-0.5)} for token in ids]
        yield Namespace(outputs=[Namespace(token_ids=ids, logprobs=scores, finish_reason="stop")])


@pytest.fixture
def engines(monkeypatch):
    monkeypatch.setattr(PlayingEngine, "tokenizer", tiny.tokenizer(), raising=False)
    monkeypatch.setattr(fake_vllm, "FakeEngine", PlayingEngine)
    monkeypatch.setattr(backends, "find_spec", lambda name: True)
    return fake_vllm.install(monkeypatch)


def self_train(run, model, *more):
    return agentr("self-train", "--env", VAULT, "--model", model, "--backend", "vllm", "--out", run, *SMALL, *more)


def test_weights_that_sleep_has_lost_stop_the_run_before_a_sample_is_drawn(engines, tmp_path, tiny_model, monkeypatch):
    sleep = PlayingEngine.sleep  # level 2 discards the weights, where level 1 keeps them in host memory
    monkeypatch.setattr(PlayingEngine, "sleep", lambda self, level: sleep(self, 2))
    result = self_train(tmp_path, tiny_model, "--iters", 1)
    assert result.exit_code == 1 and "after sleeping" in result.stderr and engines[0].gone
    assert (tmp_path / "iter-01/adapter").exists() and not (tmp_path / "iter-01/eval.json").exists()
    assert self_train(tmp_path, tiny_model, "--iters", 2, *sets(engine__vllm__enable_sleep_mode="false")).exit_code == 0


@pytest.mark.parametrize("sleeps", ["true", "false"])
def test_each_training_and_each_search_finds_the_card_free(sleeps, engines, tmp_path, tiny_model, monkeypatch):
    weights, at_training, at_sampling = [], [], set()
    load, generate = factory.load_trainable, PlayingEngine.generate

    def held():
        return sum(not (each.asleep or each.gone) for each in engines), sum(each() is not None for each in weights)

    def loading(*arguments, **named):
        at_training.append(held())
        model = load(*arguments, **named)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    def generating(*arguments, **named):
        at_sampling.add(held())
        return generate(*arguments, **named)

    monkeypatch.setattr(factory, "load_trainable", loading)
    monkeypatch.setattr(PlayingEngine, "generate", generating)
    result = self_train(tmp_path, tiny_model, "--iters", 3, *sets(engine__vllm__enable_sleep_mode=sleeps))
    assert result.exit_code == 0 and at_training == [(0, 0)] * 3 and at_sampling == {(1, 0)}
    assert [engine.sleeps for engine in engines] == ([[1, 1, 1]] if sleeps == "true" else [[]] * 4)


@pytest.mark.parametrize("starting", [True, False])
def test_ctrl_c_leaves_no_child_of_the_engine(starting, engines, tiny_model, monkeypatch):
    children, begin = [], PlayingEngine.__init__

    def start(self, arguments):
        core = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,), name="EngineCore")
        core.start()
        children.append(psutil.Process(core.pid))
        if starting:
            core.join()
        begin(self, arguments)

    async def never(self, *arguments, **named):
        children.append(None)
        yield await asyncio.Event().wait()

    async def command():
        async with closing(VllmSampler(load_settings(overrides={"model": tiny_model}), fake_vllm.TODAY)) as sampler:
            await sampler.sample(fake_vllm.ask())

    async def interrupted():
        task = asyncio.create_task(command())
        while len(children) < 2 - starting and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    monkeypatch.setattr(PlayingEngine, "__init__", start)
    monkeypatch.setattr(PlayingEngine, "generate", never)
    asyncio.run(interrupted())
    assert not survivors(children[:1])


def test_the_main_job_needs_neither_vllm_nor_cuda(tmp_path, tiny_model, monkeypatch):
    def make_sampler(settings, today, real=backends.make_sampler):
        assert isinstance(real(settings, today), TransformersSampler)
        return Scripted(vault_player)  # a tiny model would solve nothing

    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", make_sampler)
    make_sampler(load_settings(QUICKSTART), fake_vllm.TODAY)
    monkeypatch.chdir(tmp_path)
    for command in (
        ("self-train", "--env", f"{ROOT}/envs/vault.py:Vault", "--model", tiny_model, *SMALL, "--iters", 1),
        ("export", "runs/vault", "--format", "trl", "--to", "vault-data"),
    ):
        result = agentr(*command)
        assert result.exit_code == 0, result.stderr


def test_a_recipe_for_a_gpu_gives_its_peak_or_says_that_it_has_none():
    recipes = [
        path for path in (ROOT / "configs").glob("*.toml") if path.stem.startswith("paper") or "gpu" in path.stem
    ]
    silent = [path.name for path in recipes if not re.search(r"peak of \d|not been run", path.read_text())]
    assert recipes and not silent


@pytest.mark.parametrize("how", ["release", "use"])
def test_the_local_engine_has_let_go_of_its_weights_when_it_gives_memory_back(how, tiny_model, monkeypatch):
    """The trainer loads at once, before the event loop turns again."""
    weights, alive = [], []

    def free_memory():
        gc.collect()
        alive.append(sum(each() is not None for each in weights))

    async def main():
        spec = load_settings(overrides={"model": tiny_model, "engine.kernels": "off"}).actor
        async with closing(TransformersSampler(spec, fake_vllm.TODAY)) as sampler:
            await sampler.sample(fake_vllm.ask())
            weights.extend(map(weakref.ref, sampler.engine.model.parameters()))
            await (sampler.release() if how == "release" else sampler.use(None))

    monkeypatch.setattr("agentr.samplers.local.sampler.free_memory", free_memory)
    asyncio.run(main())
    assert weights and alive == [0]
