import asyncio
import subprocess
import sys

import pytest

from agentr.chat.messages import Message
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow, RequestFault, UsageError
from agentr.samplers.base import Completion, Request
from agentr.samplers.openai import OpenAISampler
from tests.samplers.fake_server import FakeServer, chat, closing, refuse


def sample(server, overrides=None, adapter=None, **changes):
    async def main():
        async with server:
            settings = load_settings(overrides={"model": "m", "server": server.url, **(overrides or {})})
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
        OpenAISampler(load_settings(overrides={"model": "m"}))


def test_it_imports_no_model_library():
    code = "import sys, agentr.samplers.openai; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
