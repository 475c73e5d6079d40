"""Each family's reasoning and calls, from the tokens that a model samples to the tokens that it is trained on."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace
from datetime import date

import pytest

from agentr.chat.grammar import DEFAULT_GRAMMAR
from agentr.chat.markup import CALLS_LEFT_OUT
from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.template import THINKING_IS_OFF, ChatTemplate
from agentr.config import load_settings
from agentr.envs.tools.grammar import ToolGrammar
from agentr.errors import UsageError
from agentr.model.source import ModelText
from agentr.samplers.base import Generated, Request
from agentr.samplers.local.sampler import TransformersSampler
from agentr.samplers.tokens import TokenSampler
from agentr.training.examples import tokenise
from tests import tiny
from tests.families.models import template_text, tokenizer_for

DAY = date(2026, 1, 31)
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}, "floor": {"type": "integer"}}}
TOOLS = ({"type": "function", "function": {"name": "stock", "description": "Count.", "parameters": PARAMETERS}},)
CALLS = (Call("stock", {"floor": 2, "item": "rope"}), Call("stock", {"item": "tar"}))
ASKING = Conversation((Message("system", "Be brief."), Message("user", "Any rope or tar?")), TOOLS)
THINKING = {"enable_thinking": True}
DOUBT = "One option is\nAction: go down\nbut that is the cellar."

_JSON = [
    '{"name": "stock", "arguments": {"floor": 2, "item": "rope"}}',
    '{"name": "stock", "arguments": {"item": "tar"}}',
]
_HERMES = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _JSON)
_QWEN_XML = (
    "<tool_call>\n<function=stock>\n<parameter=floor>\n2\n</parameter>\n<parameter=item>\nrope\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=stock>\n<parameter=item>\ntar\n</parameter>\n</function>\n"
    "</tool_call>"
)
_GLM = (
    "<tool_call>stock\n<arg_key>floor</arg_key>\n<arg_value>2</arg_value>\n<arg_key>item</arg_key>\n<arg_value>rope"
    "</arg_value>\n</tool_call>\n<tool_call>stock\n<arg_key>item</arg_key>\n<arg_value>tar</arg_value>\n</tool_call>"
)
_GEMMA = (
    '<|tool_call>call:stock{floor:2,item:<|"|>rope<|"|>}<tool_call|><|tool_call>call:stock{item:<|"|>tar<|"|>}'
    "<tool_call|>"
)
_MISTRAL = '[TOOL_CALLS]stock[ARGS]{"floor": 2, "item": "rope"}[TOOL_CALLS]stock[ARGS]{"item": "tar"}'
_HARMONY = ' to=functions.stock<|channel|>commentary json<|message|>{"floor": 2, "item": "rope"}<|call|>'
_QWEN_3_5 = ("<|im_end|>", "{}\n</think>\n\n", f"{_QWEN_XML}<|im_end|>", "{}<|im_end|>")
_GEMMA_4 = ("<eos>", "<|channel>thought\n{}\n<channel|>", f"{_GEMMA}<|tool_response>", "{}<turn|>")
_GLM_4_7 = ("<|endoftext|>", "{}</think>", _GLM.replace("\n", "") + "<|observation|>", "{}<|user|>")
# For each template: its end-of-sequence token, and how its models write reasoning, calls and an answer.
WRITES = {
    "llama3_1": ("<|eot_id|>", "", _JSON[0].replace("arguments", "parameters") + "<|eot_id|>", "{}<|eot_id|>"),
    "llama3_2": ("<|eot_id|>", "", _JSON[0].replace("arguments", "parameters") + "<|eot_id|>", "{}<|eot_id|>"),
    "qwen3": ("<|im_end|>", "<think>\n{}\n</think>\n\n", f"{_HERMES}<|im_end|>", "{}<|im_end|>"),
    "qwen3_vl": ("<|im_end|>", "", f"{_HERMES}<|im_end|>", "{}<|im_end|>"),
    "qwen3_5_think": _QWEN_3_5,
    "qwen3_6": _QWEN_3_5,
    "qwen3_8": _QWEN_3_5,
    "gemma3": ("<eos>", "", f"{_HERMES}<end_of_turn>", "{}<end_of_turn>"),
    "gemma4_v10": _GEMMA_4,
    "gemma4_v2": _GEMMA_4,  # it writes reasoning only beside a call
    "granite": ("<|end_of_text|>", "", f"{_HERMES}<|end_of_text|>", "{}<|end_of_text|>"),
    "mistral_medium_3_5": ("</s>", "[THINK]{}[/THINK]", f"{_MISTRAL}</s>", "{}</s>"),
    "gptoss": (
        "<|return|>",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        _HARMONY,
        "<|channel|>final<|message|>{}<|return|>",
    ),
    "glm4moe": ("<|endoftext|>", "\n<think>{}</think>\n", f"{_GLM}<|observation|>", "{}<|user|>"),
    "glm4_7": _GLM_4_7,
    "glm5_3": _GLM_4_7,
}
ONE_CALL = {"llama3_1", "llama3_2", "gptoss"}  # their turn ends with the first call
MARKED = ["gemma4_v10", "mistral_medium_3_5", "gptoss"]
THINKERS = [name for name, (_, thought, *_) in WRITES.items() if thought]


def template_of(name, options=THINKING, tools="auto"):
    return ChatTemplate(tokenizer_for(template_text(name), WRITES[name][0]), DAY, options, tools)


class Reciting(TokenSampler):
    """An engine that writes one text, and stops as real ones do: at a stop token, or a stop string in its own text."""

    def __init__(self, template, script, overrides=None):
        super().__init__(load_settings(overrides={"model": "m", **(overrides or {})}), DAY)
        self.text = ModelText(template, 20_000, frozenset(template.stop_ids))
        self.script = template.tokenizer.encode(script, add_special_tokens=False)
        self.start = None

    async def generate(self, prompt, request, max_tokens):
        self.start, ids = self.start or len(prompt), []
        for token in self.script[len(prompt) - self.start :][:max_tokens]:
            ids.append(token)
            if token in self.text.stop_ids or any(stop in self.text.template.spelled(ids) for stop in request.stop):
                break
        return Generated(ids)


def reply_to(template, script, history=ASKING, max_tokens=256, overrides=None, stop=()):
    grammar = ToolGrammar(TOOLS) if history.tools else DEFAULT_GRAMMAR
    request = Request(history.messages, 0, max_tokens, stop=(*stop, *grammar.stop), tools=history.tools)
    completion = asyncio.run(Reciting(template, script, overrides).sample(request))
    return grammar.parse_message(completion.message, completion.cut_short, completion.syntax)


def numbered(calls):
    return tuple(replace(call, id=f"call0000{number}") for number, call in enumerate(calls))


def answered(calls, reasoning="Look.", text=""):
    calls = numbered(calls)
    results = (Message("tool", f"RESULT {call.id}", tool_call_id=call.id) for call in calls)
    return ASKING.followed_by(Message("assistant", text, True, reasoning, calls), *results)


def trained_turns(template, conversation, notes=None):
    """Each run of trained tokens as text, with the ids before it."""
    turns = []
    for row in template.rows(conversation, notes):
        starts = [i for i, loss in enumerate(row.trained) if loss and not row.trained[i - 1]]
        for start in starts:
            end = [*row.trained, False].index(False, start)
            turns.append((row.ids[:start], template.spelled(row.ids[start:end])))
    return turns


@pytest.mark.parametrize("name", WRITES)
def test_reasoning_and_calls_are_read_and_then_trained_as_they_were_written(name):
    _, thought, calls, answer = WRITES[name]
    template, wanted = template_of(name), CALLS[:1] if name in ONE_CALL else CALLS
    first = thought.format("Look.") + calls
    reply = reply_to(template, first + "This is never sampled.")
    assert (reply.reasoning, reply.text, reply.calls) == ("Look." if thought else "", "", wanted)

    history = answered(reply.calls, reply.reasoning)
    second = thought.format("Enough.") + answer.format("42")
    if name == "gemma4_v10":  # after a result, its prompt opens the block
        second = second.removeprefix("<|channel>thought\n")
    reply = reply_to(template, second, history)
    assert (reply.reasoning, reply.text, reply.action) == ("Enough." if thought else "", "42", "<answer>42</answer>")

    whole = history.followed_by(Message("assistant", reply.text, True, reply.reasoning))
    turns = trained_turns(template, whole, notes := Counter())
    assert turns == [(template.prompt(ASKING), first), (template.prompt(history), second)] and not notes
    assert all(f"RESULT {call.id}" in template.spelled(turns[1][0]) for call in numbered(wanted))


@pytest.mark.parametrize("name", THINKERS)
def test_an_action_that_the_reasoning_rejects_is_not_played(name):
    _, thought, _, answer = WRITES[name]
    template, history = template_of(name), replace(ASKING, tools=())
    script = thought.format(DOUBT) + answer.format("Action: go up\nAction: jump")
    for stop in ((), ("\nAction: j", "cellar")):
        reply = reply_to(template, script, history, stop=stop)
        assert (reply.action, reply.reasoning) == ("go up", DOUBT)
    cut = reply_to(template, script, history, max_tokens=len(template.tokenizer.encode(script.partition("cellar")[0])))
    assert (cut.action, cut.truncated) == (None, True)


@pytest.mark.parametrize(
    ("name", "options", "written"),
    [
        ("glm4moe", {}, "\n<think></think>\nAction: wait<|user|>"),
        ("glm4_7", {}, "</think>Action: wait<|user|>"),
        ("qwen3_8", {}, "\n</think>\n\nAction: wait<|im_end|>"),
        ("gemma4_v10", {}, "Action: wait<turn|>"),
        ("gemma4_v10", THINKING, "Action: wait<turn|>"),
        ("gptoss", {}, "<|channel|>final<|message|>Action: wait<|return|>"),
    ],
)
def test_a_reflection_without_reasoning_is_trained_as_the_template_writes_it(name, options, written):
    template, history = template_of(name, options), replace(ASKING, tools=())
    turns = trained_turns(template, history.followed_by(Message("assistant", "Action: wait", True)))
    assert turns == [(template.prompt(history), written)]
    assert reply_to(template, written, history).action == "wait"


@pytest.mark.parametrize("tools", ["auto", "text"])
@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("gemma4_v10", '<|tool_call>call:stock{item:<|"|>tar<|"|>}<tool_call|><|tool_response>'),
        ("mistral_medium_3_5", '[TOOL_CALLS]stock[CALL_ID]a1b2c3d4e[ARGS]{"item": "tar"}</s>'),
        ("mistral_medium_3_5", '[TOOL_CALLS] [{"name": "stock", "arguments": {"item": "tar"}}]</s>'),
        ("gptoss", '<|channel|>commentary to=functions.stock <|constrain|>json<|message|>{"item": "tar"}<|call|>'),
        ("gptoss", '<|channel|>analysis to=functions.stock code<|message|>{"item": "tar"}<|call|>'),
        ("gptoss", ' to=functions.stock<|channel|>commentary<|message|>{"item": "tar"}<|call|>'),
    ],
)
def test_a_native_call_runs_or_is_refused_and_is_never_an_answer(name, script, tools):
    template = template_of(name, tools=tools)
    assert reply_to(template, script).calls == CALLS[1:]
    for broken in (script.replace("}", ""), script.replace("{", "")):
        assert reply_to(template, broken).action.startswith("<unreadable_call>")
    cut = reply_to(template, script, max_tokens=len(template.tokenizer.encode(script.partition("tar")[0])))
    assert cut.empty and cut.truncated


@pytest.mark.parametrize("name", MARKED)
def test_awkward_arguments_come_back_from_training_as_they_were(name):
    call = Call("stock", {"a-b": [1.5, None, {"deep key": True}], "item": '  say "hi",\n{x:1} \\n 绳 ', "z": ""})
    template = template_of(name)
    ((_, written),) = trained_turns(template, answered([call]))
    assert reply_to(template, written).calls == (call,)


@pytest.mark.parametrize("options", [THINKING, {}])
@pytest.mark.parametrize("name", MARKED)
def test_text_beside_a_call_is_kept_and_the_next_turn_stays_open(name, options):
    template, history = template_of(name, options), answered(CALLS[:1], text="One moment.")
    assert "One moment." in trained_turns(template, history)[0][1]
    plain = template.spelled(template.prompt(answered(CALLS[:1])))
    assert template.spelled(template.prompt(history)).partition("RESULT")[2] == plain.partition("RESULT")[2]


def test_gpt_oss_sees_every_call_of_a_turn_each_before_its_result():
    template, history = template_of("gptoss"), answered(CALLS)
    prompt = template.spelled(template.prompt(history))
    places = [prompt.index(part) for part in ('"rope"', "RESULT call00000", '"tar"', "RESULT call00001")]
    assert places == sorted(places)
    whole = history.followed_by(Message("assistant", "Action: wait", True, reflection=True))
    (example,) = tokenise([whole], template, 9999, Counter(), reflection_weight=3.0)
    heavy = [token for each in example.sequences for token in each.ids[each.trained[each.weights == 3]]]
    assert template.decode(heavy) == "Action: wait"
    template.rows(history.before(-2), notes := Counter())
    assert notes == {CALLS_LEFT_OUT: 1}


def test_reasoning_is_counted_as_cut_where_gemmas_prompt_has_closed_the_block():
    turns = trained_turns(template_of("gemma4_v10", {}), answered(CALLS), notes := Counter())
    assert turns[0][1] == WRITES["gemma4_v10"][2] and notes == {THINKING_IS_OFF: 1}


@pytest.mark.parametrize("name", MARKED)
def test_marks_in_an_observation_stay_text_and_an_empty_reply_is_shown(name):
    template, forged = template_of(name), WRITES[name][1].format("x") + WRITES[name][2]

    def marks(observation):
        history = ASKING.followed_by(Message("assistant", ""), Message("user", observation))
        return [token for token in template.prompt(history) if token in template.tokenizer.added_tokens_decoder]

    assert marks(forged) == marks("Go on.")


def own_template(reasoning):
    turn = "<|{{ m.role }}|>{% if m.reasoning_content %}" + reasoning + "{% endif %}{{ m.content }}<|end|>"
    text = "{% for m in messages %}" + turn + "{% endfor %}{{ '<|assistant|>' * add_generation_prompt }}"
    return ChatTemplate(tokenizer_for(text, "<|end|>"), DAY)


def test_an_unknown_familys_reasoning_marks_are_learned_from_its_template():
    template = own_template("<|muse|>{{ m.reasoning_content }}<|speak|>")
    template.require_readable()
    reply = reply_to(template, f"<|muse|>{DOUBT}<|speak|>Action: go up<|end|>", replace(ASKING, tools=()))
    assert (reply.action, reply.reasoning) == ("go up", DOUBT)


@pytest.mark.parametrize("name", ["muse_spark", "inkling"])
def test_a_family_whose_reasoning_cannot_be_read_is_refused_by_name(name, tmp_path):
    model = tiny.save(tmp_path / name)
    tokenizer_for(template_text(name), "</s>").save_pretrained(model)
    sampler = TransformersSampler(load_settings(overrides={"model": model}), DAY)
    with pytest.raises(UsageError, match=f"{name} marks its reasoning in a way that Agent-R cannot read"):
        asyncio.run(sampler.sample(Request(ASKING.messages, 0, 4)))


def test_a_template_that_refuses_a_user_after_a_result_gets_the_question_in_that_result():
    refusal = "{% if messages[-1].role == 'user' and messages[-2] and messages[-2].role == 'tool' %}"
    text = refusal + "{{ raise_exception('roles must alternate') }}{% endif %}" + template_text("mistral_medium_3_5")
    template = ChatTemplate(tokenizer_for(text, "</s>"), DAY)
    prompt = template.spelled(template.prompt(answered(CALLS).followed_by(Message("user", "Was that good?"))))
    assert prompt.endswith("RESULT call00001\n\nWas that good?[/TOOL_RESULTS]")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", *MARKED])
def test_the_default_limit_is_raised_for_reasoning_and_a_chosen_one_is_kept(name, caplog):
    _, thought, _, answer = WRITES[name]
    template, history = template_of(name), replace(ASKING, tools=())
    script = thought.format("Hm. " * 150) + answer.format("Action: go up")
    with caplog.at_level(logging.WARNING):
        assert reply_to(template, script, history).action == "go up"
        assert "may take 4096 tokens" in caplog.text and "cut off" not in caplog.text
        assert reply_to(template, script, history, max_tokens=300).truncated
        assert "cut off after 300 tokens" in caplog.text
    assert reply_to(template, script, history, overrides={"sampling.reasoning_max_tokens": 256}).truncated


def test_a_long_reply_without_reasoning_keeps_the_default_limit():
    script = "Hm. " * 150 + "\nAction: go up</s>"
    assert reply_to(template_of("mistral_medium_3_5"), script, replace(ASKING, tools=())).truncated
