import asyncio
import time
import traceback
from contextlib import AsyncExitStack
from email.utils import formatdate

import pytest
from aiohttp import web

from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow, RequestFault, UsageError
from agentr.samplers import http
from agentr.samplers.http import Servers
from tests.samplers.fake_server import FakeServer, chat, closing, refuse

KEY = "test-key-1234"


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("SERVER_KEY", KEY)


def post(client, group=""):
    def read(reply):
        return reply["choices"][0]["message"]["content"]

    return client.call(lambda url: client.fetch(url, "/chat/completions", {"group": group}, read), group)


def run(steps, *servers, **engine):
    engine = {"api_key_env": "SERVER_KEY"} | engine

    async def main():
        async with AsyncExitStack() as stack:
            urls = [(await stack.enter_async_context(server)).url for server in servers]
            async with closing(Servers(load_settings(overrides={"server": urls, "engine": engine}).actor)) as client:
                return await steps(client)

    return asyncio.run(main())


async def hang():
    await asyncio.sleep(5)


async def page():
    return web.Response(text="<html>")


@pytest.mark.parametrize("fault", [refuse(429), refuse(500), refuse(503), "drop", hang, page, {"choices": []}, None])
def test_passing_faults_are_retried(fault):
    server = FakeServer(fault, fault, chat("fine"))
    assert run(post, server, timeout=0.4 if fault is hang else 30) == "fine" and len(server.bodies) == 3


@pytest.mark.parametrize(
    ("status", "kind"), [(400, RequestFault), (422, RequestFault), *((s, BackendError) for s in (307, 401, 403, 404))]
)
def test_refusals_are_not_retried_and_never_show_the_key(status, kind):
    server = FakeServer(refuse(status, f"you sent {KEY}", {"Location": "/v1/chat/completions"}))
    with pytest.raises(kind, match=str(status)) as caught:
        run(post, server)
    assert [headers["Authorization"] for headers in server.headers] == [f"Bearer {KEY}"]
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_the_key_comes_from_the_named_variable(monkeypatch):
    server = FakeServer()
    run(post, server, api_key_env="AGENTR_TEST_KEY")
    monkeypatch.setenv("AGENTR_TEST_KEY", "other\r\n")
    run(post, server, api_key_env="AGENTR_TEST_KEY")
    assert [headers.get("Authorization") for headers in server.headers] == [None, "Bearer other"]
    monkeypatch.setenv("AGENTR_TEST_KEY", "two\nlines")
    with pytest.raises(UsageError, match="line break"):
        run(post, server, api_key_env="AGENTR_TEST_KEY")


def saying(status, **error):
    async def respond():
        return web.json_response({"error": error}, status=status)

    return respond


TOO_LONG = {"message": "Provider returned error", "code": 400, "metadata": {"raw": '{"error": "prompt is too long"}'}}


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (refuse(500, "Context size has been exceeded."), ContextOverflow),
        (refuse(500, "tools param requires --jinja flag"), RequestFault),
        (saying(400, **TOO_LONG), ContextOverflow),
        (saying(200, **TOO_LONG), ContextOverflow),
        (refuse(400, "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens)."), ContextOverflow),
        (refuse(400, "Could not finish: max_tokens or model output limit was reached."), http.LimitReached),
        (saying(429, message="You exceeded your current quota.", code="insufficient_quota"), BackendError),
    ],
)
def test_an_error_that_no_retry_mends_is_known_by_its_words(answer, kind):
    server = FakeServer(answer)
    with pytest.raises(kind) as caught:
        run(post, server)
    assert type(caught.value) is kind and len(server.bodies) == 1


def test_a_rate_limit_on_tokens_is_no_overflow():
    assert run(post, FakeServer(refuse(429, "Too many tokens, please wait."), chat("fine"))) == "fine"


def test_retry_after_is_obeyed():
    began = time.monotonic()
    run(post, FakeServer(refuse(429, "slow down", {"Retry-After": "0.3"}), chat("fine")), timeout=0.2, retries=20)
    assert time.monotonic() - began >= 0.3
    assert 50 < http._retry_after(formatdate(time.time() + 60, usegmt=True)) <= 60
    assert http._retry_after("soon") == 0


def test_a_long_wait_is_announced_once_for_all_the_requests_that_share_it(caplog):
    server = FakeServer(refuse(429, "slow down", {"Retry-After": "300"}))

    async def steps(client):
        requests = [asyncio.create_task(post(client)) for _ in range(3)]
        while len(server.bodies) < 3 or not caplog.records:
            assert not (await asyncio.wait(requests, timeout=0.05))[0]
        for request in requests:
            request.cancel()

    run(lambda client: asyncio.wait_for(steps(client), 60), server)
    assert caplog.text.count("HTTP 429: slow down. Waiting 300 s") == 1 and "--concurrency" in caplog.text


def test_one_bad_request_fails_alone_but_a_server_that_fails_all_stops_the_run():
    server = FakeServer(refuse(500))

    async def steps(client):
        for group, kind in (("a", RequestFault), ("a", RequestFault), ("b", RequestFault), ("c", BackendError)):
            with pytest.raises(kind, match="HTTP 500"):
                await post(client, group)

    run(steps, server, retries=2)
    assert len(server.bodies) == 12


def test_a_server_never_reached_is_not_waited_for():
    server, attempts = FakeServer(), []

    async def steps(client):
        await server.stop()
        await client.call(lambda url: attempts.append(url) or client.send(url, "/models"))

    with pytest.raises(BackendError, match="Cannot connect"):
        run(steps, server)
    assert len(attempts) == 2


def test_groups_stay_on_one_replica_until_it_dies(caplog):
    servers = [FakeServer(chat(str(index))) for index in range(3)]

    async def steps(client):
        def homes():
            return asyncio.gather(*(post(client, f"tree-{tree}") for tree in range(60)))

        before = await homes()
        assert set(before) == {"0", "1", "2"} and await homes() == before
        await servers[0].stop()
        after = await homes()
        assert "0" not in after and all(old in ("0", new) for old, new in zip(before, after, strict=True))
        for server in servers:
            await server.stop()
        await client.close()
        with pytest.raises(BackendError, match="Cannot connect"):
            await post(client)

    run(steps, *servers, retries=0)
    assert caplog.text.count(servers[0].url) == 1


@pytest.mark.parametrize("fault", [refuse(429), refuse(500), "drop", page])
def test_a_passing_fault_does_not_move_a_group_but_a_lasting_one_does(fault):
    servers = [FakeServer(chat("0")), FakeServer(chat("1"))]

    async def steps(client):
        home = await post(client, "tree")
        servers[int(home)].script = [fault, fault, chat(home)]
        assert await post(client, "tree") == home and not servers[1 - int(home)].bodies
        servers[int(home)].script = [fault]
        assert {await post(client, "tree") for _ in range(5)} == {str(1 - int(home))}
        assert len(servers[int(home)].bodies) == 1 + 3 + 3

    run(steps, *servers)


def test_an_unlucky_request_gets_more_retries_while_others_succeed():
    server = FakeServer(*[refuse(500)] * 4, chat("fine"))

    async def steps(client):
        async def attempt(url):
            await client.call(lambda url: asyncio.sleep(0))
            return await client.send(url, "/chat/completions", {})

        return await client.call(attempt)

    assert b"fine" in run(steps, server, retries=2)


def test_a_request_under_way_when_the_server_dies_does_not_blame_its_task():
    server = FakeServer(chat("the last reply"))

    async def steps(client):
        dead = asyncio.Event()

        async def attempt(url):
            await dead.wait()
            return await client.send(url, "/chat/completions", {})

        under_way = asyncio.create_task(client.call(attempt))
        await post(client)
        await server.stop()
        dead.set()
        await under_way

    with pytest.raises(BackendError, match=r"Cannot connect.*same command resumes"):
        run(steps, server, retries=2)


def test_a_request_that_a_working_server_keeps_refusing_fails_alone():
    async def steps(client):
        async def attempt(url):
            await client.call(lambda url: asyncio.sleep(0))
            return await client.send(url, "/chat/completions", {})

        await client.call(attempt)

    with pytest.raises(RequestFault, match=r"failed 5 times.*502"):
        run(steps, FakeServer(refuse(502)), retries=2)


def test_connections_are_not_capped():
    barrier = asyncio.Barrier(150)

    async def together():
        await barrier.wait()
        return web.json_response(chat("fine"))

    done = run(
        lambda client: asyncio.gather(*(post(client) for _ in range(150))), FakeServer(together), timeout=10, retries=0
    )
    assert done == ["fine"] * 150


def test_a_huge_reply_is_refused(monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 1000)
    with pytest.raises(RequestFault, match="more than 1,000 bytes"):
        run(post, FakeServer(chat("x" * 2000)))
