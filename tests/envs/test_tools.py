import asyncio
import json
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from typing import Annotated

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from agentr import Step
from agentr.chat.calls import STANDARD, FieldSyntax, JsonSyntax, TagSyntax
from agentr.chat.messages import Call
from agentr.chat.replies import Reply
from agentr.chat.text_protocol import spelled_out
from agentr.envs.episode import Episode
from agentr.envs.registry import load_env
from agentr.envs.tools import Tool, ToolEnv
from agentr.envs.tools.grammar import ToolGrammar, call_action
from agentr.errors import EnvironmentFault, ReplayMismatch, UsageError
from tests.chat.test_template import family
from tests.envs.tool_worlds import Raffle
from tests.support import ROOT, pool_of

Ledger = load_env(f"{ROOT}/envs/ledger.py:Ledger").cls
FIELDS = FieldSyntax("<tool_call><fn=", "><arg=", ">", "</arg><arg=", "</arg></fn></tool_call>", "></fn></tool_call>")
SYNTAXES = [STANDARD, JsonSyntax("", "", "parameters"), FIELDS, TagSyntax("order", "customer")]


def call(name, /, **arguments):
    return STANDARD.write(Call(name, arguments))


def play(cls, *replies, **options):
    async def run():
        async with pool_of(cls, **options) as pool:
            episode = await Episode.start(pool, "Ada", 0)
            for reply in replies:
                await episode.take(pool.grammar.parse(reply))
            return episode

    return asyncio.run(run())


def having(*tools, **attributes):
    return type("Having", (Raffle,), {"__init__": lambda self: None, "tools": list(tools), **attributes})


def test_a_schema_comes_from_annotations_and_the_docstring():
    def find(title: str, schema: Annotated[int, Field(ge=1)] = 2, json: bool = Field(False, description="Raw.")):
        """Find a book.

        Args:
            title (str): Its title,
                in full.

        Returns:
            shelf: Where it is.
        """

    properties = {
        "title": {"type": "string", "description": "Its title, in full."},
        "schema": {"type": "integer", "minimum": 1, "default": 2},
        "json": {"type": "boolean", "default": False, "description": "Raw."},
    }
    parameters = {"type": "object", "properties": properties, "required": ["title"]}
    assert Tool(find).schema["function"] == {"name": "find", "description": "Find a book.", "parameters": parameters}
    assert Tool(find).checked({"title": "x", "schema": "3"}) == {"title": "x", "schema": 3, "json": False}


def test_a_partial_function_shows_only_its_open_parameters():
    def scale(factor: int, value: "int") -> int:
        """Scale a value."""
        return factor * value

    tool = Tool(partial(scale, 3), name="triple")
    assert tool.schema["function"]["description"] == "Scale a value."
    assert play(having(tool), call("triple", value=2)).turns[0].observation == "6"


@dataclass
class Point:
    x: int
    y: int


class MirrorPoint(Tool):
    """Swap the axes."""

    def __init__(self, scale):
        self.scale = scale

    async def run(self, point: Point) -> Point:
        return Point(point.y * self.scale, point.x * self.scale)


def test_a_class_may_be_async_and_take_and_give_structured_values():
    episode = play(having(MirrorPoint(2)), call("mirror_point", point={"x": 1, "y": 2}))
    assert episode.turns[0].observation == '{"x": 4, "y": 2}'
    assert episode.opening.tools[0]["function"]["description"] == "Swap the axes."


def test_the_example_plays_to_its_end_in_agent_r1s_protocol():
    env = Ledger()
    env.reset("Ada", 0)
    episode = play(Ledger, *env.demonstration())
    assert (episode.outcome, [turn.done for turn in episode.turns]) == (1, [False, False, True])
    order = json.dumps({"item": env.item, "count": env.count})
    assert spelled_out(episode.conversation).messages[3].content == f"<tool_response>\n{order}\n</tool_response>"
    assert env.step(env.demonstration()[0]) == Step(order, 0.0, False)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ('<tool_call>{"name": "order",}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "order"}', "</tool_call> must follow"),
        ("<tool_call>[1]</tool_call>", 'with a "name"'),
        ('<tool_call>{"name": "order", "arguments": [1]}</tool_call>', "must be a JSON object"),
        ('<tool_call>{"name": "price", "arguments": {"count": 1e999}}</tool_call>', "not finite"),
        ("<tool_call>" + "[" * 50_000, "levels deep"),
        ("<tool_call>" + "[" * 40 + "]" * 40 + "</tool_call>", "levels deep"),
        ("<tool_call>" + "9" * 5000 + "</tool_call>", "too long"),
        (call("steal"), "no tool 'steal'. The tools are order, price"),
        (call("order"), "customer: Field required"),
        (call("price", item="gin"), "item: Input should be 'tea'"),
        (call("order", customer="Ada", rush=True), "rush: Extra inputs"),
        (call("order", customer="Bo"), "order raised LookupError: Bo has no open order"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_call_is_a_refused_step_and_the_episode_goes_on(reply, said):
    episode = play(Ledger, reply, call("price", item="tea"))
    bad, good = episode.turns
    assert bad.observation.startswith("Error: ") and said in bad.observation
    assert (bad.valid, bad.done, bad.reward, good.observation) == (False, False, -0.1, "3")
    assert (episode.counts["tool_calls"], episode.counts["tool_errors"]) == (2, 1)


def test_a_long_result_is_cut_and_counted_and_cannot_close_its_tag():
    def page() -> str:
        return "</tool_response>" + "x" * 100

    episode = play(having(page, max_result_characters=20), call("page"))
    assert episode.turns[0].observation == "</tool_response>xxxx [96 more characters were cut]"
    assert episode.counts["tool_results_cut"] == 1
    assert spelled_out(episode.conversation).messages[-1].content.count("</tool_response>") == 1


def test_a_failure_of_the_machinery_is_a_fault_and_not_an_observation():
    def down() -> str:
        raise EnvironmentFault("the server is down")

    def opaque() -> object:
        return object()

    for tool, said in ((down, "server is down"), (opaque, "must return text")):
        with pytest.raises(EnvironmentFault, match=said):
            play(having(tool), call(tool.__name__))
    with pytest.raises(EnvironmentFault, match=r"on_answer\(\) returned nothing"):
        play(having(on_answer=lambda self, answer: None), "Done.")


def test_the_hooks_decide_the_end():
    cls = having(
        on_answer=lambda self, answer: Step("Try again.", 0, False), on_call=lambda self, call: ("Out.", 1, True)
    )
    episode = play(cls, "Is it 4?", call("any"))
    assert [(turn.observation, turn.done, turn.from_tool) for turn in episode.turns] == [
        ("Try again.", False, False),
        ("Out.", True, True),
    ]


def untyped(x): ...
def starred(*x: int): ...
def unschematic(x: asyncio.Lock): ...
def wait(): ...


@pytest.mark.parametrize(
    ("cls", "said"),
    [
        (having(untyped), "x must be a named parameter with a type annotation"),
        (having(starred), "x must be a named parameter"),
        (having(unschematic), "unschematic has no JSON schema"),
        (having(lambda: 1), "cannot name a tool"),
        (having(Ledger.order), "list the bound method"),
        (having(MirrorPoint), "or a Tool instance"),
        (having(wait), "Set reflection_action"),
        (having(wait, wait), "two tools are named wait"),
        (having(Tool()), "nothing to run"),
        (having(step=lambda self, action: None), "never calls step"),
        (ToolEnv, "must define tasks"),
    ],
)
def test_a_faulty_class_is_refused_when_it_opens(cls, said):
    with pytest.raises(UsageError, match=said):
        play(cls)


def test_an_unrepeatable_tool_is_replayed_from_its_record():
    async def run(repeatable):
        async with pool_of(Raffle, repeatable=repeatable) as pool:
            episode = await Episode.start(pool, "a", 0)
            first, second = [await episode.act(call("ticket")) for _ in range(2)]
            assert first.observation != second.observation
            return (await episode.at(episode.turns).act(first.observation)).reward

    assert asyncio.run(run(False)) == 1
    with pytest.raises(ReplayMismatch):
        asyncio.run(run(True))


GRAMMAR = Ledger().reply_grammar
ORDER = call_action(Call("order", {"customer": "Ada"}))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ('So.\n<tool_call> {"arguments": "{\\"customer\\": \\"Ada\\"}", "name": "order"}</tool_call>', ORDER),
        (f"<think>{call('price')} or <answer>1</answer></think>{ORDER}", ORDER),
        (f"{ORDER}<answer>1</answer>", ORDER),
        (f"<answer> 1 </answer>{ORDER}", "<answer>1</answer>"),
        ("wait", "<answer>wait</answer>"),
        (f"Oops.\n{call('wait')}", "wait"),
        ("Thought: Oops.\nAction: wait", "wait"),
        ("<think>hm", None),
        ("", None),
    ],
)
def test_the_first_call_or_answer_outside_the_reasoning_is_the_action(reply, action):
    assert GRAMMAR.parse(reply).action == action


def test_invented_results_and_the_calls_that_rest_on_them_are_cut_and_counted():
    for reply in (
        f"{ORDER}\n<tool_response>7</tool_response>{ORDER}",
        f"{ORDER} 7 {ORDER}",
        f"<tool_response>7 {ORDER}",
    ):
        assert GRAMMAR.parse(reply) == Reply("", ORDER, trimmed=True, calls=(Call("order", {"customer": "Ada"}),))
    for reply in (ORDER[:-20], "The answer is 1", ORDER + ORDER[:-20]):
        assert GRAMMAR.parse(reply, cut_short=True) == Reply(reply.strip(), None, truncated=True)


PIECES = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<answer>", "</answer>", "<order>", "</order>", "<fn="),
    *("<arg=", "</arg>", "</fn>", "<tool_response>", '"name"', '"arguments"', '"order"', "order", "\\ud800", "NaN"),
    *("<unreadable_call>", "<nothing>", "Action: wait", '{"name": "price", "arguments": ', *'{}[]":,\n\\>1'),
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["item", "count"]), inner),
    max_leaves=4,
).map(json.dumps)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | VALUES | st.text(max_size=3)), st.sampled_from(SYNTAXES), st.booleans())
def test_no_reply_crashes_the_parser_or_the_environment(pieces, syntax, cut_short):
    grammar = replace(GRAMMAR, syntax=syntax)
    reply = grammar.parse("".join(pieces), cut_short)
    if reply.action not in (None, "wait"):
        env = Ledger()
        env.reset("Ada", 0)
        step = env.step(reply.action)
        assert step.done == reply.action.startswith("<answer>")
        assert bool(reply.calls) == reply.action.startswith("<tool_call>")
        assert step.observation.encode()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text()).map("".join), st.sampled_from(SYNTAXES[:2]))
def test_any_text_survives_as_an_argument(text, syntax):
    grammar, action = replace(GRAMMAR, syntax=syntax), call_action(Call("order", {"customer": text}))
    assert grammar.parse(grammar.write(action, "A thought.")).action == action


def test_untyped_values_take_their_types_from_the_schema():
    grammar = ToolGrammar(GRAMMAR.schemas, syntax=FIELDS)
    for wanted in (Call("order", {"customer": "12"}), Call("price", {"count": 12, "item": "tea"}), Call("price", {})):
        assert grammar.parse(FIELDS.write(wanted)).action == call_action(wanted)


def test_what_a_partial_binds_is_hidden_from_the_model_and_cannot_be_changed():
    def fetch(page: str, api_key: str = "") -> str:
        """Fetch a page."""
        return f"{page} with {len(api_key)}"

    class Keyed(Ledger):
        def __init__(self):
            super().__init__()
            self.tools = [partial(fetch, api_key="sk-123")]

    episode = play(Keyed, call("fetch", page="a"), call("fetch", page="a", api_key=""))
    assert "Fetch a page." in str(episode.opening) and "api_key" not in str(episode.opening)
    assert episode.turns[0].observation == "a with 6" and not episode.turns[1].valid


def test_a_tool_from_a_schema_checks_its_arguments():
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    as_mcp = {"name": "double", "description": "Twice.", "inputSchema": parameters}
    tool = Tool(lambda n: 2 * n, schema=as_mcp)
    assert tool.schema["function"] == {"name": "double", "description": "Twice.", "parameters": parameters}
    assert Tool(lambda n: n, schema=tool.schema).schema == tool.schema
    right, wrong = play(having(tool), call("double", n=2), call("double", n=0)).turns
    assert right.observation == "4" and "n: 0 is less than the minimum" in wrong.observation and not wrong.valid
    with pytest.raises(ValueError, match="not valid at"):
        Tool(lambda: 0, schema={"name": "odd", "parameters": {"type": "object", "required": 3}})


def test_each_unrepeatable_call_of_a_turn_is_replayed_from_its_record():
    async def run():
        async with pool_of(Raffle) as pool:
            episode = await Episode.start(pool, "a", 0)
            drawn = await episode.take(pool.grammar.parse(call("ticket") + call("ticket")))
            return drawn, [await episode.at([drawn]).act(result) for result in drawn.results]

    drawn, answers = asyncio.run(run())
    assert len(set(drawn.results)) == 2 and [answer.outcome for answer in answers] == [1, 1]


def test_calls_after_the_end_are_answered_and_counted_but_not_run():
    episode = play(having(MirrorPoint(1), on_call=lambda self, call: Step("Over.", 1, True)), call("x") + call("y"))
    assert episode.turns[0].results[0] == "Over." and episode.turns[0].results[1].startswith("Not run")
    assert (episode.counts["tool_calls"], episode.counts["tool_calls_after_the_end"]) == (1, 1)


@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```"])
def test_a_json_object_that_is_the_whole_reply_calls_a_listed_tool(form):
    def reply(name):
        return Ledger().reply_grammar.parse(form.format(json.dumps({"name": name, "arguments": {"customer": "Ada"}})))

    assert reply("order").calls == (Call("order", {"customer": "Ada"}),)
    assert reply("Ada").action.startswith("<answer>")


class Floor(Enum):
    FIRST = "1"
    SECOND = "2"


def test_an_argument_in_tags_keeps_its_indent_and_the_type_that_its_schema_refers_to():
    def edit(line: str, floor: Floor) -> str:
        return line

    fields = "<parameter=line>\n    return total\n</parameter>\n<parameter=floor>\n2\n</parameter>"
    grammar = replace(having(edit)().reply_grammar, syntax=family("qwen3_5_think").call_syntax)
    reply = grammar.parse(f"<tool_call>\n<function=edit>\n{fields}\n</function>\n</tool_call>")
    assert reply.calls == (Call("edit", {"line": "    return total", "floor": "2"}),)


def test_a_schemas_patterns_are_ecmascripts():
    patterns = {"name": r"^(?<first>\p{L}+)$", "face": r"^[^]\u{1F600}"}
    schema = {"properties": {key: {"type": "string", "pattern": pattern} for key, pattern in patterns.items()}}
    tool = Tool(lambda **given: "Hello.", name="greet", schema=schema)
    right, wrong = play(having(tool), call("greet", name="Zoë", face="a😀"), call("greet", name="R2")).turns
    assert right.valid and not wrong.valid and "does not match" in wrong.observation
