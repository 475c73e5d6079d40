import asyncio
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from agentr.chat.rules import Rules
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow, RequestFault
from agentr.samplers import http
from agentr.samplers.vllm.server import VllmServerSampler
from tests.samplers.fake_server import closing, error
from tests.samplers.fake_vllm import BOS, END, TODAY, FakeVllmServer, ask, make_adapter, make_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def run(model, monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.001)

    def run(steps, *servers):
        async def main():
            async with AsyncExitStack() as stack:
                urls = [(await stack.enter_async_context(server)).url for server in servers]
                async with closing(
                    VllmServerSampler(load_settings(None, {"model": model, "server": urls}).actor, TODAY)
                ) as s:
                    return await steps(s)

        return asyncio.run(main())

    return run


async def replies(sampler, count=24):
    completions = await asyncio.gather(*(sampler.sample(ask(group=str(group))) for group in range(count)))
    return {completion.text for completion in completions}


def test_a_schema_reaches_the_server_as_structured_output(run, model):
    server = FakeVllmServer(model)
    run(lambda sampler: sampler.sample(ask(rules=Rules(response_format='{"type": "json_object"}'))), server)
    assert server.bodies[-1]["structured_outputs"] == {"json": {"type": "object"}}


def test_every_sampling_field_is_sent_with_token_ids(run, model):
    server = FakeVllmServer(model)
    completion = run(lambda sampler: sampler.sample(ask(top_p=0.9, stop=("</a>",), logprobs=True)), server)
    assert (completion.text, completion.token_ids, completion.logprobs) == ("base", (0, END), (-0.5, -0.5))
    [body] = server.bodies
    assert body["prompt"].count(BOS) == 1
    sent = {"seed": 5, "max_tokens": 4, "temperature": 1, "top_p": 0.9, "stop": ["</a>"], "stop_token_ids": [END]}
    assert body.items() >= (sent | {"top_k": 0, "min_p": 0, "repetition_penalty": 1}).items()


def test_every_replica_follows_an_overwritten_folder_through_a_resume(run, model, tmp_path):
    servers = [FakeVllmServer(model), FakeVllmServer(model)]

    async def steps(sampler):
        for word in ("one", "two"):
            await sampler.use(make_adapter(tmp_path, word))
            assert await replies(sampler) == {word}
            await sampler.release()
        async with closing(VllmServerSampler(sampler.spec, TODAY)) as resumed:
            for word in ("two", "three"):
                await resumed.use(make_adapter(tmp_path, word))
                assert await replies(resumed) == {word}
                assert [len(server.adapters) for server in servers] == [1, 1]
            await resumed.use(None)
            assert await replies(resumed) == {"base"}

    run(steps, *servers)
    assert all(server.sampled and server.load_calls == 3 and not server.adapters for server in servers)


def test_replicas_that_die_restart_or_come_late(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(http, "DOWN_SECONDS", 0)
    steady, flaky = FakeVllmServer(model), FakeVllmServer(model)

    async def steps(sampler):
        await flaky.stop()
        await sampler.use(make_adapter(tmp_path, "one"))
        assert await replies(sampler) == {"one"}
        await flaky.__aenter__()
        assert await replies(sampler) == {"one"} and flaky.sampled
        await steady.stop()
        flaky.adapters.clear()
        assert await replies(sampler) == {"one"} and flaky.load_calls >= 2
        await flaky.stop()
        with pytest.raises(BackendError, match="Cannot connect"):
            await sampler.sample(ask())

    run(steps, steady, flaky)


@pytest.mark.parametrize(
    ("server", "adapter", "message"),
    [
        ({"loads": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"),
        ({}, {"rank": 24}, "--max-lora-rank 32"),
        ({}, {"prefix": "language_model"}, "changes nothing"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_never_sampled(run, model, tmp_path, server, adapter, message):
    server = FakeVllmServer(model, **server)

    async def steps(sampler):
        await sampler.use(make_adapter(tmp_path, "one", **adapter))
        await replies(sampler)

    with pytest.raises(BackendError, match=message):
        run(steps, server)
    assert not server.sampled and not server.adapters and server.load_calls <= 1


@pytest.mark.parametrize("answer", [lambda: error(500, "busy"), web.Response], ids=["a passing 500", "a false 200"])
def test_a_load_that_did_not_happen_is_made_again(run, model, tmp_path, answer):
    class Unsteady(FakeVllmServer):
        faults = 3

        async def load(self, request):
            self.faults -= 1
            return answer() if self.faults >= 0 else await super().load(request)

    async def steps(sampler):
        await sampler.use(make_adapter(tmp_path, "one"))
        return await replies(sampler)

    assert run(steps, Unsteady(model)) == {"one"}


def test_a_shard_leaves_the_adapter_to_its_fellows(run, model, tmp_path):
    server = FakeVllmServer(model)

    async def steps(sampler):
        settings = load_settings(overrides={"model": model, "server": server.url, "cluster.shard": "0/2"}).actor
        async with closing(VllmServerSampler(settings, TODAY)) as shard:
            await shard.use(make_adapter(tmp_path, "one"))
            assert await replies(shard) == {"one"}

    run(steps, server)
    assert len(server.adapters) == 1


def test_check(run, model):
    run(lambda sampler: sampler.check(adapters=True), FakeVllmServer(model))
    run(lambda sampler: sampler.check(adapters=False), FakeVllmServer(model, loads=False))
    with pytest.raises(BackendError, match="--enable-lora"):
        run(lambda sampler: sampler.check(adapters=True), FakeVllmServer(model, loads=False))
    with pytest.raises(BackendError, match="but: other"):
        run(lambda sampler: sampler.check(), FakeVllmServer(model), FakeVllmServer("other"))
    dead = FakeVllmServer(model)

    async def steps(sampler):
        await dead.stop()
        await sampler.check()

    with pytest.raises(BackendError, match="Cannot connect"):
        run(steps, FakeVllmServer(model), dead)


def test_the_smallest_window_holds(run, model):
    servers = [FakeVllmServer(model), FakeVllmServer(model, window=32)]

    async def steps(sampler):
        with pytest.raises(ContextOverflow, match="32 tokens; the context holds 32"):
            await sampler.sample(ask("word " * 30))
        await sampler.sample(ask("word " * 28))

    run(steps, *servers)
    assert [body["max_tokens"] for server in servers for body in server.sampled] == [2]


@pytest.mark.parametrize(
    ("choice", "kind", "message"),
    [
        ({"token_ids": None}, BackendError, "no token ids"),
        ({"prompt_token_ids": [BOS, BOS]}, BackendError, "changed the prompt"),
        ({"token_ids": ["a", -1]}, RequestFault, "malformed"),
        ({"logprobs": {"token_logprobs": [-1.0]}}, RequestFault, "malformed"),
        ({"finish_reason": "abort"}, RequestFault, "malformed"),
    ],
)
def test_replies_are_checked(run, model, choice, kind, message):
    with pytest.raises(kind, match=message):
        run(lambda sampler: sampler.sample(ask(logprobs=True)), FakeVllmServer(model, **choice))


def test_raw_logprobs_are_refused_at_another_temperature(run, model):
    request = ask(temperature=0.6, logprobs=True)
    assert run(lambda sampler: sampler.sample(request), FakeVllmServer(model, processed=True)).logprobs
    with pytest.raises(BackendError, match="--logprobs-mode"):
        run(lambda sampler: sampler.sample(request), FakeVllmServer(model))
