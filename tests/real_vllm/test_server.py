import asyncio
import json
import shutil
from urllib.request import Request, urlopen

import pytest

from agentr.chat.messages import Message
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow
from agentr.samplers.openai import OpenAISampler
from agentr.samplers.vllm.server import VllmServerSampler
from tests.real_vllm.models import TODAY, ask, assert_sampled_from, make_adapter, make_clerk, misname
from tests.real_vllm.serve import vllm_serve
from tests.samplers.fake_server import closing
from tests.samplers.strict_server import malformed
from tests.support import ROOT, agentr, rows_of, sets

LONG = [Message("user", "word " * 600)]


@pytest.fixture(scope="module")
def settings(small_model):
    flags = ("--logprobs-mode", "processed_logprobs", "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    flags += ("--override-generation-config", '{"repetition_penalty": 1}')  # a chat request cannot undo a penalty
    with vllm_serve(small_model, *flags, context=512) as url:
        yield load_settings(overrides={"model": small_model, "server": url}).actor


def test_adapters_load_resume_and_unload(settings, tmp_path):
    model, url = settings.model, settings.server[0]

    async def run():
        async with closing(VllmServerSampler(settings, TODAY)) as sampler:
            await sampler.check(adapters=True)
            folder = make_adapter(model, tmp_path / "adapter", seed=1)
            assert_sampled_from(model, None, await sampler.sample(ask()), rather_than=folder)
            await sampler.use(folder)
            assert_sampled_from(model, folder, await sampler.sample(ask()), rather_than=None)
            await sampler.release()

            old = shutil.copytree(folder, tmp_path / "old")
            await sampler.use(make_adapter(model, folder, seed=2))
            assert_sampled_from(model, folder, await sampler.sample(ask()), rather_than=old)
            assert len(await sampler._models(url)) == 2

            async with closing(VllmServerSampler(settings, TODAY)) as resumed:
                await resumed.use(folder)
                await resumed._load(url, resumed._adapter)  # "already loaded" is no failure
                assert_sampled_from(model, folder, await resumed.sample(ask()), rather_than=old)
            assert len(await sampler._models(url)) == 1
            assert_sampled_from(model, folder, await sampler.sample(ask()), rather_than=None)  # loads it again

    asyncio.run(run())


def test_bad_adapters_and_long_prompts(settings, tmp_path):
    async def run():
        async with closing(VllmServerSampler(settings, TODAY)) as sampler:
            with pytest.raises(ContextOverflow, match="holds 512"):
                await sampler.sample(ask(messages=LONG))
            await sampler.use(misname(make_adapter(settings.model, tmp_path / "misnamed", seed=1)))
            with pytest.raises(BackendError, match="changes nothing"):
                await sampler.sample(ask())
            await sampler.use(make_adapter(settings.model, tmp_path / "wide", seed=1, rank=24))
            with pytest.raises(BackendError, match="--max-lora-rank 32"):
                await sampler.sample(ask())

    asyncio.run(run())


def test_the_openai_backend(settings):
    greedy = {"temperature": 0.0, "logprobs": False}

    async def run():
        async with closing(OpenAISampler(settings)) as chat, closing(VllmServerSampler(settings, TODAY)) as ids:
            whole = await chat.sample(ask(**greedy))
            assert whole.text and whole.completion_tokens == 8 and whole.cut_short
            assert whole.prompt_tokens == (await ids.sample(ask(**greedy))).prompt_tokens  # one BOS on both
            stopped = await chat.sample(ask(stop=(whole.text[:3],), **greedy))
            assert (stopped.text, stopped.cut_short) == (whole.text[:3], False)
            with pytest.raises(ContextOverflow):
                await chat.sample(ask(messages=LONG, **greedy))
        async with closing(OpenAISampler(settings.model_copy(update={"model": "absent"}))) as chat:
            with pytest.raises(BackendError, match="--model"):
                await chat.sample(ask(**greedy))

    asyncio.run(run())


@pytest.fixture(scope="module")
def clerk(settings, tmp_path_factory):
    folder = make_clerk(settings.model, tmp_path_factory.mktemp("clerk"))
    body = json.dumps({"lora_name": "clerk", "lora_path": str(folder)}).encode()
    urlopen(Request(f"{settings.server[0]}/load_lora_adapter", body, {"Content-Type": "application/json"})).close()
    return folder


@pytest.mark.parametrize("backend", ["openai", "vllm-server"])
def test_native_calls_are_searched_spliced_and_exported(backend, settings, clerk, tmp_path):
    actor = ("--model", "clerk") if backend == "openai" else ("--model", settings.model, "--adapter", clerk)
    server = ("--backend", backend, "--server", settings.server[0], *actor)
    search = sets(search__simulations=1, search__width=8, search__rollouts=4, search__depth=2, sampling__max_tokens=80)
    search += sets(search__adaptive="false")
    depot, run = (
        ("--env", f"{ROOT}/tests/envs/tool_worlds.py:Depot", "--tasks", tmp_path / "tasks.txt"),
        tmp_path / "run",
    )
    depot[-1].write_text("rope tar\n")
    built = agentr("build-trees", *depot, *server, *search, "--out", run, "--json")
    assert built.json["solved_tasks"] == 1 and "are native" in built.stderr, built.output
    assert agentr("splice", run, "--judge", "end", "--json").json["revision"]
    assert agentr("export", run, "--format", "openai", "--to", tmp_path / "out").exit_code == 0
    rows = rows_of(tmp_path / "out/train.jsonl")
    assert rows and not any(map(malformed, rows))
    trained = [message["tool_calls"] for row in rows for message in row["messages"] if _is_trained_call(message)]
    asked = {tuple(json.loads(call["function"]["arguments"])["item"] for call in calls) for calls in trained}
    assert asked == {("rope", "tar")}


def _is_trained_call(message):
    return message.get("weight") and "tool_calls" in message
