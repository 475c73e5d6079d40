"""Replies under a JSON schema or a forced call, from a random model and through each family's chat template."""

import asyncio
import json
from dataclasses import replace

import pytest
from jsonschema import validate

from agentr.chat.messages import Call, Conversation, Message, tool_schema
from agentr.chat.rules import Rules
from agentr.chat.template import ChatTemplate
from agentr.config import load_settings
from agentr.errors import RequestFault
from agentr.model.source import ModelText
from agentr.samplers.base import Generated, Request
from agentr.samplers.tokens import TokenSampler
from tests.families.models import template_text, tokenizer_for
from tests.families.test_replies import DAY, WRITES
from tests.samplers.test_local import sample
from tests.support import actor_of

COLOUR = {"enum": ["red", "green"]}
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/colour"}, "ripe": {"type": "boolean"}},
    "required": ["colour", "ripe"],
    "additionalProperties": False,
    "$defs": {"colour": COLOUR},
}
TOOLS = (tool_schema("pick", "Pick it.", SCHEMA), tool_schema("leave", "Leave it.", SCHEMA))
VALUE = {"colour": "red", "ripe": True}


def typed(schema):
    return Rules(response_format=json.dumps({"type": "json_schema", "json_schema": {"schema": schema}}))


def ask(rules, **fields):
    return Request([Message("user", "An apple.")], **{"seed": 0, "max_tokens": 200, "rules": rules} | fields)


def test_a_random_model_keeps_its_schema_and_leaves_its_neighbours_draws_alone(tiny_model):
    free = [ask(None, seed=seed, max_tokens=8) for seed in range(4)]
    objects = [ask(typed(SCHEMA), seed=seed) for seed in range(12)]
    replies = sample(tiny_model, *free, *objects, ask(typed(COLOUR), temperature=0.0))
    assert replies[:4] == sample(tiny_model, *free)
    for reply in replies[4:-1]:
        validate(json.loads(reply.text), SCHEMA)
        assert not reply.cut_short and reply.completion_tokens
    assert len({reply.text for reply in replies[4:-1]}) > 1 and json.loads(replies[-1].text) in COLOUR["enum"]


def test_a_random_model_makes_the_call_that_is_forced(tiny_model):
    required = Rules(tool_choice="required")
    requests = [ask(rules, tools=TOOLS, stop=("e",)) for rules in (required, required._replace(tool="leave"))]
    either, named = sample(tiny_model, *requests, **{"sampling.context": 1024})
    assert either.calls[0].name in ("pick", "leave") and named.calls[0].name == "leave"
    validate(either.calls[0].arguments, SCHEMA)


def test_a_limit_cuts_a_value_short_and_a_bad_schema_fails_its_own_request(tiny_model):
    impossible = typed({"type": "integer", "minimum": 2, "maximum": 1})
    cut, failed = sample(tiny_model, ask(typed(SCHEMA), max_tokens=5), ask(impossible))
    assert cut.cut_short and cut.text.startswith("{") and isinstance(failed, RequestFault)


def test_a_call_without_a_limit_is_sampled_past_the_default_one_to_the_end_of_the_context(tiny_model):
    endless = typed({"type": "string", "minLength": 5000})
    (reply,) = sample(tiny_model, ask(endless, max_tokens=400), **{"sampling.context": 400})
    assert reply.cut_short and reply.prompt_tokens + reply.completion_tokens == 400


class Writer(TokenSampler):
    """Writes `draft` when it is free, and under a schema the first value that it is sure to allow."""

    def __init__(self, family, draft):
        super().__init__(load_settings(overrides={"model": "m"}), DAY)
        template = ChatTemplate(tokenizer_for(template_text(family), WRITES[family][0]), DAY, {"enable_thinking": True})
        self.text = ModelText(template, 10_000, frozenset(template.stop_ids))
        self.draft, self.prompts = draft, []

    async def generate(self, prompt, request, max_tokens):
        template = self.text.template
        self.prompts.append(template.spelled(prompt))
        text = self.draft
        if request.schema:
            text = json.dumps(request.schema.get("enum", [VALUE])[0]) + template.terminator
        return Generated(template.tokenizer.encode(text, add_special_tokens=False)[:max_tokens])


@pytest.mark.parametrize("family", WRITES)
def test_reasoning_is_kept_and_only_the_answer_is_decoded_again(family):
    _, reasoning, _, answer = WRITES[family]
    writer = Writer(family, reasoning.format("Hm") + answer.format("Red."))
    reply = asyncio.run(writer.sample(ask(typed(SCHEMA))))
    assert (json.loads(reply.text), reply.reasoning) == (VALUE, "Hm" if reasoning else "")
    (row,) = writer.text.template.rows(ask(None).conversation.followed_by(reply.message._replace(loss=True)))
    assert writer.text.template.spelled(row.ids).startswith(writer.prompts[-1] + reply.text)
    forced = asyncio.run(writer.sample(ask(Rules(tool_choice="required"), tools=TOOLS)))
    assert (forced.text, forced.calls) == ("", (Call("pick", VALUE),))


@pytest.mark.parametrize(("arguments", "requests"), [(VALUE, 1), ({"colour": "blue"}, 2)])
def test_a_strict_call_is_decoded_again_only_if_it_breaks_its_schema(arguments, requests):
    call = json.dumps({"name": "leave", "arguments": arguments})
    writer = Writer("qwen3", f"<tool_call>\n{call}\n</tool_call><|im_end|>")
    reply = asyncio.run(writer.sample(ask(Rules(strict=("leave",)), tools=TOOLS)))
    assert len(writer.prompts) == requests
    assert reply.calls == (Call("leave", VALUE),) or json.dumps(VALUE) in reply.text


def test_a_calls_thinking_switch_shapes_its_prompt_in_sampling_and_in_training():
    writer = Writer("qwen3", "Red.<|im_end|>")
    asked = Message("user", "An apple.", template='{"enable_thinking": false}')
    asyncio.run(writer.sample(replace(ask(Rules()), messages=[asked])))
    assert writer.prompts[0].endswith("<think>\n\n</think>\n\n")
    template = writer.text.template
    (row,) = template.rows(Conversation((asked, Message("assistant", "Red.", loss=True))))
    assert template.spelled(row.ids[: row.trained.index(True)]) == writer.prompts[0]


def test_reasoning_does_not_raise_a_calls_own_limit():
    writer = Writer("qwen3", "<think>\n" + "z" * 1000)
    reply = asyncio.run(writer.sample(ask(Rules(max_tokens=256), max_tokens=256)))
    assert reply.cut_short and reply.completion_tokens == 256


@pytest.mark.parametrize(("setting", "tokens"), [({}, 4096), ({"max_tokens": 256}, 256)])
def test_reasoning_raises_only_a_limit_that_nobody_set(setting, tokens):
    actor = actor_of(Writer("qwen3", "<think>\n" + "z" * 5000), **setting)
    assert asyncio.run(actor.propose(ask(None).conversation, 0)).truncated
    assert actor.counts["completion_tokens"] == tokens


def test_for_rl_a_mended_reply_has_the_ids_and_log_probabilities_of_the_free_one(tiny_model):
    fields = {"logprobs": True, "max_tokens": 60}
    free, mended = sample(tiny_model, ask(None, **fields), ask(typed(SCHEMA), **fields))
    validate(json.loads(mended.text), SCHEMA)
    assert mended.mended and not mended.cut_short and mended.prompt_ids == free.prompt_ids
    assert mended.token_ids == free.token_ids and mended.logprobs == pytest.approx(free.logprobs, abs=1e-4)
