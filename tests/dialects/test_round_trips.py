"""What one side of a dialect writes, its other side and the importers read back."""

from collections import Counter

import pytest

from agentr.chat.messages import (
    Call,
    Conversation,
    Message,
    call_id,
    tool_schema,
    without_system_role,
    without_user_after_tool,
)
from agentr.chat.rules import Rules
from agentr.config import load_settings
from agentr.dialects import DIALECTS
from agentr.dialects.anthropic import AnthropicMessages
from agentr.dialects.base import ModelReply, ModelRequest, Refusal
from agentr.dialects.openai_chat import OpenAIChat, read_reply, write_message, write_request
from agentr.dialects.openai_responses import OpenAIResponses
from agentr.importers.messages import read_messages

ASK = Message("user", "Tea?")
CALL = Call("price", {"item": "thé", "cups": [1, None]}, call_id(1))
CALLING = Message("assistant", "Let me see.", reasoning="Look it up.", tool_calls=(CALL,))
RESULT = Message("tool", "3", tool_call_id=CALL.id)
PROMPT = Conversation((ASK, CALLING, RESULT), (tool_schema("price", "A price.", {"type": "object"}),))


@pytest.mark.parametrize(("choice", "tool"), [("auto", ""), ("none", ""), ("required", ""), ("required", "price")])
def test_the_endpoint_reads_the_request_that_the_sampler_writes(choice, tool):
    request = ModelRequest(PROMPT, Rules(tool_choice=choice, tool=tool, max_tokens=7))
    assert OpenAIChat().read_request(write_request(request)) == request


@pytest.mark.parametrize("reply", [ModelReply(CALLING, False, 5, 2), ModelReply(Message("assistant", "Th"), True)])
def test_the_sampler_reads_the_reply_that_the_endpoint_writes(reply):
    assert read_reply(OpenAIChat().write_reply({}, reply, 1)) == reply


def test_a_response_is_continued_by_its_id_and_only_in_its_own_episode():
    dialect = OpenAIResponses()
    first = dialect.write_reply({"input": ASK.content}, ModelReply(CALLING), 1)
    result = {"type": "function_call_output", "call_id": CALL.id, "output": "3"}
    following = {"previous_response_id": first["id"], "input": [result]}
    assert dialect.read_request(following).prompt.messages == PROMPT.messages
    with pytest.raises(Refusal, match="names no response"):
        OpenAIResponses().read_request(following)


def test_a_thread_keeps_its_system_prompt_tools_and_messages():
    dialect, tools = (
        AnthropicMessages(),
        [{"name": "price", "description": "A price.", "input_schema": {"type": "object"}}],
    )
    opening = {"system": "Rules", "tools": tools, "messages": [ASK.as_chat()], "thinking": {"type": "adaptive"}}
    first = dialect.write_reply(opening | {"thread": {"type": "create"}}, ModelReply(CALLING), 1)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": CALL.id, "content": "3"}]}
    following = {"thread": {"type": "continue", "previous_message_id": first["id"]}, "messages": [result]}
    assert dialect.read_request(following).prompt == Conversation(
        (Message("system", "Rules"), *PROMPT.messages), PROMPT.tools
    )
    with pytest.raises(Refusal, match="names no reply"):
        AnthropicMessages().read_request(following)


def test_the_importers_read_what_each_dialect_writes():
    def imported(items):
        return [entry.message for entry in read_messages(items, "messages", notes)]

    notes = Counter()
    assert imported(list(map(write_message, PROMPT.messages))) == list(PROMPT.messages)
    thought, text, call = imported(OpenAIResponses().write_reply({"input": "x"}, ModelReply(CALLING), 1)["output"])
    assert (thought.reasoning, text.content, call.tool_calls) == (CALLING.reasoning, CALLING.content, (CALL,))
    assert not notes
    imported([{"type": "reasoning", "summary": [], "encrypted_content": "abc"}])
    assert notes == {"cut: reasoning that the provider encrypted": 1}


@pytest.mark.parametrize("route", DIALECTS)
def test_a_request_without_messages_is_refused_in_the_dialects_own_form(route):
    dialect = DIALECTS[route]()
    with pytest.raises(Refusal, match="is empty") as caught:
        dialect.read_request({})
    assert dialect.write_error(caught.value)["error"]["message"] == str(caught.value)


def test_roles_that_a_model_lacks_are_folded_and_no_reply_is_changed():
    rules, reply = Message("system", "Rules"), Message("assistant", "Hi.")
    assert without_system_role([rules, ASK, reply]) == [Message("user", "Rules\n\nTea?"), reply]
    assert without_system_role([rules, reply, ASK]) == [Message("user", "Rules"), reply, ASK]
    assert without_user_after_tool([CALLING, RESULT, ASK]) == [CALLING, RESULT._replace(content="3\n\nTea?")]


def test_verbatim_is_read_as_the_text_protocol():
    assert load_settings(overrides={"sampling.tools": "Verbatim"}).sampling.tools == "text"
