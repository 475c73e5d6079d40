import asyncio
import os
import sys
import threading

import pytest
import torch

from agentr.chat.rules import Rules
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow, UsageError
from agentr.samplers.vllm import engine as vllm_engine
from agentr.samplers.vllm.engine import VllmSampler
from tests.samplers import fake_vllm
from tests.samplers.fake_server import closing
from tests.samplers.fake_vllm import BOS, END, TODAY, ask, make_adapter, make_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


@pytest.fixture
def engines(monkeypatch):
    return fake_vllm.install(monkeypatch)


@pytest.fixture
def run(model):
    def run(steps, overrides=None):
        async def main():
            settings = load_settings(overrides={"model": model, **(overrides or {})})
            async with closing(VllmSampler(settings, TODAY)) as sampler:
                return await steps(sampler)

        return asyncio.run(main())

    return run


async def reply(sampler, adapter=None):
    await sampler.use(adapter)
    return (await sampler.sample(ask())).text


def test_each_round_samples_its_own_adapter_from_one_overwritten_folder(run, engines, tmp_path):
    def rounds(*words):
        async def steps(sampler):
            for word in words:
                assert await reply(sampler, make_adapter(tmp_path, word)) == word
                await sampler.release()
                assert engines[-1].asleep and len(engines[-1].weights) == 1
            assert await reply(sampler) == "base"

        return steps

    run(rounds("one", "two"))
    run(rounds("two", "three", "one"))  # a resume
    assert [(engine.sleeps, engine.gone) for engine in engines] == [([1, 1], True), ([1, 1, 1], True)]


def test_many_first_requests_start_one_engine_and_may_be_cancelled(run, engines):
    async def steps(sampler):
        await sampler.use(None)
        await sampler.release()
        assert not engines
        first, *rest = [asyncio.create_task(sampler.sample(ask())) for _ in range(50)]
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*rest)

    assert {completion.text for completion in run(steps)} == {"base"} and len(engines) == 1


def test_a_failed_start_is_tried_once(run, engines):
    async def steps(sampler):
        return await asyncio.gather(*(sampler.sample(ask()) for _ in range(20)), return_exceptions=True)

    failures = run(steps, {"engine.gpu_memory": 1})
    assert all(isinstance(f, BackendError) and "engine.gpu_memory" in str(f) for f in failures) and len(engines) == 1


def test_what_the_engine_is_given(run, engines):
    request = ask(temperature=0.6, top_p=0.9, stop=("</a>",), logprobs=True)
    completion = run(lambda sampler: sampler.sample(request), {"engine.vllm.tensor_parallel_size": 2})
    assert (completion.token_ids, completion.logprobs) == ((0, END), (-0.5, -0.5))
    [(prompt, params)] = engines[0].requests
    assert prompt.count(BOS) == 1
    sent = {"seed": 5, "max_tokens": 4, "temperature": 0.6, "top_p": 0.9, "stop": ["</a>"], "stop_token_ids": [END]}
    assert params.items() >= (sent | {"detokenize": True}).items()
    given = {"logprobs_mode": "processed_logprobs", "load_format": "safetensors", "tensor_parallel_size": 2}
    assert engines[0].arguments.items() >= (given | {"enable_prefix_caching": True, "max_model_len": 512}).items()


def test_a_schema_reaches_the_engine_as_structured_output(run, engines):
    run(lambda sampler: sampler.sample(ask(rules=Rules(response_format='{"type": "json_object"}'))))
    assert engines[0].requests[-1][1]["structured_outputs"] == {"json": {"type": "object"}}


def test_the_rank_is_rounded_up_and_a_wider_adapter_restarts_the_engine(run, engines, tmp_path):
    async def steps(sampler):
        assert await reply(sampler, make_adapter(tmp_path, "one", rank=8)) == "one"
        await sampler.release()
        assert await reply(sampler, make_adapter(tmp_path, "two", rank=40)) == "two"
        assert await reply(sampler, make_adapter(tmp_path, "one", rank_pattern={"q_proj": 100})) == "one"

    run(steps, {"train.rank": 24})
    assert [engine.arguments["max_lora_rank"] for engine in engines] == [32, 64, 128]


def test_an_adapter_without_effect_stops_the_run_unless_it_is_untrained(run, engines, tmp_path):
    assert run(lambda sampler: reply(sampler, make_adapter(tmp_path, "base"))) == "base"
    with pytest.raises(BackendError, match="changes nothing"):
        run(lambda sampler: reply(sampler, make_adapter(tmp_path, "one", prefix="language_model")))


def test_bad_adapters_are_refused_before_the_engine_starts(run, engines, tmp_path):
    with pytest.raises(UsageError, match="DoRA"):
        run(lambda sampler: reply(sampler, make_adapter(tmp_path / "dora", "one", use_dora=True)))
    with pytest.raises(UsageError, match="up to 512"):
        run(lambda sampler: reply(sampler, make_adapter(tmp_path / "wide", "one", rank=600)))
    (make_adapter(tmp_path, "one") / "adapter_model.safetensors").write_bytes(b"torn")
    with pytest.raises(UsageError, match="Cannot read"):
        run(lambda sampler: reply(sampler, tmp_path))
    assert not engines


@pytest.mark.parametrize("key", ["nonsense", "model", "trust_remote_code", "max_lora_rank"])
def test_bad_engine_arguments(run, engines, key):
    with pytest.raises(UsageError, match=key):
        run(reply, {f"engine.vllm.{key}": "x"})
    assert not engines


@pytest.mark.parametrize(("fault", "message"), [("damaged", "after sleeping"), ("errored", "died")])
def test_a_broken_engine_stops_the_run(run, engines, fault, message):
    async def steps(sampler):
        await reply(sampler)
        if fault == "damaged":
            await sampler.release()
        setattr(engines[0], fault, True)
        await sampler.sample(ask())

    with pytest.raises(BackendError, match=message):
        run(steps)
    assert engines[0].gone


def test_without_sleep_the_engine_goes(run, engines, tmp_path):
    async def steps(sampler):
        await reply(sampler, make_adapter(tmp_path, "one"))
        await sampler.release()
        assert engines[0].gone
        return (await sampler.sample(ask())).text

    assert run(steps, {"engine.vllm.enable_sleep_mode": False}) == "one"


def test_a_shorter_window_is_respected(run, engines):
    with pytest.raises(ContextOverflow, match="holds 32"):
        run(lambda sampler: sampler.sample(ask("word " * 30)), {"engine.vllm.max_model_len": 32})


def test_a_cpu_merges_and_closing_waits_for_an_interrupted_merge(run, monkeypatch, tmp_path):
    engines, folders, go = fake_vllm.install(monkeypatch, cpu=True), [], threading.Event()

    def merge(model, engine, adapter, folder):
        folders.append(folder)
        go.wait(10)
        folder.mkdir(exist_ok=True)

    async def steps(sampler):
        go.set()
        for word in ("one", "one", "two"):
            await reply(sampler, make_adapter(tmp_path, word))
        go.clear()
        request = asyncio.create_task(reply(sampler, make_adapter(tmp_path, "three")))
        while len(folders) < 3:
            await asyncio.sleep(0.01)
        request.cancel()
        asyncio.get_running_loop().call_later(0.3, go.set)

    monkeypatch.setattr(vllm_engine, "save_merged", merge)
    run(steps)
    assert [engine.arguments["model"] for engine in engines] == list(map(str, folders[:2]))
    assert all(engine.gone for engine in engines) and not any(folder.exists() for folder in folders)


def test_a_missing_vllm_is_explained(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.platforms", None)
    with pytest.raises(UsageError, match="`vllm` extra"):
        run(reply)


def test_the_engine_runs_as_many_sequences_as_are_in_flight_in_the_trainers_format(run, engines):
    run(reply)
    run(reply, {"concurrency": 5000, "engine.vllm.max_num_batched_tokens": 2048})
    sizes = [(engine.arguments["max_num_seqs"], engine.arguments["max_num_batched_tokens"]) for engine in engines]
    assert sizes == [(256, 8192), (1024, 2048)]
    assert engines[0].arguments["config_format"] == engines[0].arguments["tokenizer_mode"] == "hf"


@pytest.mark.parametrize(("cpu", "merged_in", "served_in"), [(True, "auto", "float32"), (False, "bfloat16", "auto")])
def test_weights_that_were_widened_for_a_merge_are_served_so(run, monkeypatch, tmp_path, cpu, merged_in, served_in):
    engines, asked = fake_vllm.install(monkeypatch, cpu=cpu), []

    def merge(model, engine, adapter, folder):
        asked.append(engine.dtype)
        return torch.float32 if engine.dtype == "auto" else torch.bfloat16

    monkeypatch.setattr(vllm_engine, "save_merged", merge)
    monkeypatch.setattr(vllm_engine, "choose_dtype", lambda engine, device: torch.bfloat16)
    run(lambda sampler: reply(sampler, make_adapter(tmp_path, "one")), {"engine.vllm.enable_lora": False})
    assert (asked, engines[0].arguments["dtype"]) == ([merged_in], served_in)


@pytest.mark.parametrize(("host_gib", "sleeps"), [(64, True), (16, False)])
def test_the_engine_sleeps_only_if_the_host_can_hold_its_weights(host_gib, sleeps, tmp_path, monkeypatch, caplog):
    engines = fake_vllm.install(monkeypatch, host_gib=host_gib)  # the fake's configuration is that of a 7B model

    async def main():
        spec = load_settings(overrides={"model": fake_vllm.make_model(tmp_path)}).actor
        async with closing(VllmSampler(spec, fake_vllm.TODAY)) as sampler:
            await sampler.sample(fake_vllm.ask())
            await sampler.release()
            assert (engines[0].asleep, engines[0].gone) == (sleeps, not sleeps)

    with caplog.at_level("INFO", "agentr"):
        asyncio.run(main())
    assert "cache holds 12,345 tokens" in caplog.text and "compilation_config" not in engines[0].arguments


def test_a_recurrent_model_needs_no_state_block_for_each_sequence(tmp_path, monkeypatch):
    engines = fake_vllm.install(monkeypatch)
    model = fake_vllm.make_model(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen3_5_text"}')

    async def main():
        async with closing(VllmSampler(load_settings(overrides={"model": model}).actor, fake_vllm.TODAY)) as sampler:
            await sampler.sample(fake_vllm.ask())

    asyncio.run(main())
    assert engines[0].arguments["compilation_config"] == {"cudagraph_mode": "PIECEWISE"}
