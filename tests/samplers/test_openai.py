import asyncio
import subprocess
import sys

import pytest

from agentr.chat.messages import Message, tool_schema
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow, RequestFault, UsageError
from agentr.samplers.base import Completion, Request
from agentr.samplers.openai import OpenAISampler
from tests.samplers.fake_server import FakeServer, chat, closing, refuse


def sample(server, overrides=None, adapter=None, **changes):
    async def main():
        async with server:
            settings = load_settings(overrides={"model": "m", "server": server.url, **(overrides or {})}).actor
            async with closing(OpenAISampler(settings)) as sampler:
                await sampler.use(adapter)
                await sampler.release()
                return await sampler.sample(
                    Request([Message("system", "Rules"), Message("user", "Go")], 5, 9, **changes)
                )

    return asyncio.run(main())


def test_a_request_and_its_reply():
    server = FakeServer()
    assert sample(server, temperature=0.5) == Completion("Action: look", False, 7, 3)
    messages = [{"role": "system", "content": "Rules"}, {"role": "user", "content": "Go"}]
    fields = {"max_tokens": 9, "temperature": 0.5, "top_p": 1, "seed": 5}
    assert server.bodies == [{"model": "m", "messages": messages, **fields}]
    sample(server, {"sampling.template.enable_thinking": False})
    assert server.bodies[-1]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("reply", "text", "cut_short"),
    [
        ({"choices": [{"message": {"content": "bare"}}]}, "bare", False),
        (chat(None), "", False),
        (chat("half", "length"), "half", True),
        (chat("half \ud83d"), "half ?", False),
        (chat([{"type": "text", "text": "a"}, {"type": "other"}, {"type": "text", "text": "b"}]), "ab", False),
        (chat("<a>x</a> more", "length"), "<a>x</a>", False),
        (chat("<a>x</a>!", reasoning_content="<a>y</a>?"), "<a>x</a>", False),
        (chat(None, "length", reasoning="Action: jump"), "", True),
    ],
)
def test_reply_shapes(reply, text, cut_short):
    completion = sample(FakeServer(reply), stop=("</a>",))
    assert (completion.text, completion.cut_short) == (text, cut_short)
    message = reply["choices"][0]["message"]
    assert completion.reasoning == message.get("reasoning_content", message.get("reasoning", ""))


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refuse(400, "This model's maximum context length is 512 tokens."), ContextOverflow),
        (refuse(400, "the request exceeds the available context size"), ContextOverflow),
        (refuse(400, "prompt is too long: 9 tokens > 8 maximum"), ContextOverflow),
        (refuse(400, "Invalid model name passed"), BackendError),
        (refuse(400, "temperature is out of range"), RequestFault),
        (chat(None, "content_filter"), RequestFault),
    ],
)
def test_refusals(reply, kind):
    server = FakeServer(reply)
    with pytest.raises(kind):
        sample(server)
    assert len(server.bodies) == 1


def test_it_adapts_to_what_the_server_takes():
    server = FakeServer(
        refuse(400, "Use 'max_completion_tokens'."), refuse(400, "System role not supported"), chat("ok")
    )
    assert sample(server).text == "ok"
    body = server.bodies[-1]
    assert body["max_completion_tokens"] == 9 and "max_tokens" not in body
    assert body["messages"] == [{"role": "user", "content": "Rules\n\nGo"}]


def test_what_it_cannot_do_is_refused(tmp_path):
    for changes in ({"adapter": tmp_path}, {"logprobs": True}):
        with pytest.raises(UsageError, match="vllm-server"):
            sample(FakeServer(), **changes)
    with pytest.raises(UsageError, match="--server"):
        OpenAISampler(load_settings(overrides={"model": "m"}).actor)


def test_it_imports_no_model_library():
    code = "import sys, agentr.samplers.openai; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def two_requests(server, max_tokens=9):
    async def main():
        async with (
            server,
            closing(OpenAISampler(load_settings(overrides={"model": "m", "server": server.url}).actor)) as one,
        ):
            return [await one.sample(Request([Message("user", "Go")], 5, max_tokens, 0.0)) for _ in range(2)]

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("temperature", "Unsupported value: 'temperature' does not support 0 with this model."),
        ("top_p", "Unsupported parameter: 'top_p' is not supported with this model."),
        ("top_p", "`temperature` and `top_p` cannot both be specified for this model."),
        ("seed", 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'),
    ],
)
def test_a_field_that_the_model_does_not_take_is_dropped_with_one_warning(field, refusal, caplog):
    server = FakeServer(refuse(400, refusal), chat("ok"))
    assert [reply.text for reply in two_requests(server)] == ["ok", "ok"]
    assert [server.bodies[0].keys() - body.keys() for body in server.bodies[1:]] == [{field}, {field}]
    assert caplog.text.count(f"{field} is no longer sent") == 1


def test_a_field_that_a_refusal_only_quotes_is_sent_again(caplog):
    quoting = refuse(400, "Unsupported image in {'seed': 5}")
    server = FakeServer(quoting, quoting, chat("ok"))

    async def main():
        async with (
            server,
            closing(OpenAISampler(load_settings(overrides={"model": "m", "server": server.url}).actor)) as one,
        ):
            with pytest.raises(RequestFault):
                await one.sample(Request([Message("user", "Go")], 5, 9))
            await one.sample(Request([Message("user", "Go")], 5, 9))

    asyncio.run(main())
    assert server.bodies[-1]["seed"] == 5 and "no longer sent" not in caplog.text


def test_a_flagged_prompt_fails_its_task_and_not_the_run():
    with pytest.raises(RequestFault, match="flagged"):
        sample(FakeServer(refuse(403, "This model requires moderation, and your input was flagged.")))


def test_a_servers_overflow_names_the_server_as_the_limit():
    with pytest.raises(ContextOverflow, match=r"512 tokens.*That limit is the server's"):
        sample(FakeServer(refuse(400, "This model's maximum context length is 512 tokens.")))


@pytest.mark.parametrize(
    "cut",
    [
        chat(None, "length", reasoning_content="Hm."),
        chat("<think>Hm.", "length"),
        chat("", "length") | {"usage": {"completion_tokens": 3, "completion_tokens_details": {"reasoning_tokens": 3}}},
    ],
)
def test_reasoning_that_uses_up_the_default_limit_raises_it(cut, caplog):
    server = FakeServer(cut, chat("Action: look"))
    first, second = two_requests(server, 256)
    assert (first.text, first.completion_tokens, second.completion_tokens) == ("Action: look", 6, 3)
    assert [body["max_tokens"] for body in server.bodies] == [256, 4096, 4096]
    assert caplog.text.count("may take 4096 tokens") == 1
    server = FakeServer(cut)
    assert all(reply.cut_short for reply in two_requests(server, 300)) and len(server.bodies) == 2
    assert caplog.text.count("enable_thinking=false") == 2


@pytest.mark.parametrize(
    "content",
    [
        "<|channel>thought\nAction: jump\n<channel|>Action: wait",
        "[THINK]Action: jump[/THINK]Action: wait",
        "<|channel|>analysis<|message|>Action: jump<|end|><|start|>assistant<|channel|>final<|message|>Action: wait",
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "Action: jump"}]},
            {"type": "text", "text": "Action: wait"},
        ],
    ],
)
def test_reasoning_that_the_server_left_in_the_content_is_taken_out(content):
    completion = sample(FakeServer(chat(content)))
    assert (completion.reasoning, completion.text) == ("Action: jump", "Action: wait")


def test_a_mark_that_is_only_a_label_of_the_reply_stays_in_it():
    assert sample(FakeServer(chat("[THINK] Up.\nAction: go up"))).text == "[THINK] Up.\nAction: go up"


def test_a_raised_limit_that_the_servers_context_cannot_hold_is_halved():
    too_long = refuse(400, "This model's maximum context length is 2048 tokens.")
    server = FakeServer(chat(None, "length", reasoning="Hm."), too_long, too_long, chat("Action: look"))
    assert two_requests(server, 256)[0].text == "Action: look"
    assert [body["max_tokens"] for body in server.bodies[:4]] == [256, 4096, 2048, 1024]


def converse(server, *requests, **settings):
    """Send each request in turn. A context overflow is returned in its reply's place."""

    async def main():
        async with server:
            spec = load_settings(overrides={"model": "m", "server": server.url, **settings}).actor
            async with closing(OpenAISampler(spec)) as sampler:
                results = []
                for request in requests:
                    results += await asyncio.gather(sampler.sample(request), return_exceptions=True)
                return results

    return asyncio.run(main())


GO = [Message("user", "Go")]


def test_a_model_that_reasons_is_scored_at_the_servers_own_temperature_unless_one_was_chosen():
    scored, chosen = Request(GO, 5, 9, 0.0, scored=True), Request(GO, 5, 9, 0.0)
    plain, reasoning = FakeServer(), FakeServer(chat("greedy", reasoning="Hm."), chat("sampled", reasoning="Hm."))
    converse(plain, scored, scored)
    assert [body["temperature"] for body in plain.bodies] == [0, 0]
    first, *_ = converse(reasoning, scored, scored, chosen)
    assert (first.text, first.completion_tokens) == ("sampled", 6)
    assert [(body.get("temperature"), body["seed"]) for body in reasoning.bodies] == [(0, 5), *[(None, 5)] * 2, (0, 5)]


def test_a_limit_that_is_reported_as_an_error_is_a_reply_cut_short():
    reached = refuse(400, "Could not finish the message because max_tokens or model output limit was reached.")
    assert converse(FakeServer(reached), Request(GO, 5, 9))[0].cut_short
    server = FakeServer(reached, chat("Action: look"))
    assert converse(server, Request(GO, 5, 256))[0].text == "Action: look"
    assert [body["max_tokens"] for body in server.bodies] == [256, 4096]


def test_llama_cpp_without_jinja_gets_calls_as_text():
    server = FakeServer(refuse(500, "tools param requires --jinja flag"), chat("fine"))
    (reply,) = converse(server, Request(GO, 5, 9, tools=(tool_schema("look", "Look.", {}),)))
    assert reply.protocol == "text" and len(server.bodies) == 2


def from_ollama(prompt_tokens):
    return chat("Action: look") | {"system_fingerprint": "fp_ollama", "usage": {"prompt_tokens": prompt_tokens}}


def test_ollama_gets_the_thinking_switch_and_reasoning_under_its_own_names():
    server, earlier = FakeServer(from_ollama(50)), [*GO, Message("assistant", "a", reasoning="Hm."), *GO]
    converse(server, Request(earlier, 5, 9), **{"sampling.template.enable_thinking": False})
    assert [body.get("reasoning_effort") for body in server.bodies] == [None, "none"]
    assert server.bodies[1]["messages"][1] == {"role": "assistant", "content": "a", "reasoning": "Hm."}


@pytest.mark.parametrize(("tokens", "dropped"), [(4300, False), (4050, True), (90, True)])
def test_a_prompt_from_which_ollama_dropped_messages_is_an_overflow(tokens, dropped):
    longer = [*GO, Message("assistant", "Action: look"), Message("user", "word " * 200)]
    _, second = converse(FakeServer(from_ollama(4000), from_ollama(tokens)), Request(GO, 5, 9), Request(longer, 5, 9))
    assert isinstance(second, ContextOverflow) == dropped
