"""Whatever they are given, the parsers give a result or a `UsageError`. Set AGENTR_EXAMPLES to try more."""

import json
import os
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from agentr.chat.calls import STANDARD, FieldSyntax, JsonSyntax, TagSyntax
from agentr.chat.grammar import DEFAULT_GRAMMAR, read_reply
from agentr.chat.turns import conversation
from agentr.chat.verdicts import parse_verdict
from agentr.envs.tools.grammar import ToolGrammar, read_action
from agentr.errors import UsageError
from agentr.files import json_line
from agentr.stages.tree_job import figures_of
from agentr.store.trees import load_tree, save_tree
from agentr.store.verdicts import load_verdicts
from tests.support import Scripted, choosing, search
from tests.worlds import Lamp

seeded = settings(
    max_examples=int(os.environ.get("AGENTR_EXAMPLES", 200)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "arguments", "q"]), inner),
    max_leaves=4,
)
PIECES = [
    *("Action", "Judgement", "Observation", ":", "*", "```", "\n", " ", "Bad", "wait", "<think>", "</think>"),
    *(
        "<tool_call>",
        "</tool_call>",
        "<answer>",
        "</answer>",
        "<tool_response>",
        "<find>",
        "</find>",
        "<unreadable_call>",
    ),
    *('{"name": "find", "arguments": ', '{"name": "find", "parameters": ', '{"q": ', "{", "}", "[", '"', "\\ud800"),
    *("<tool_call>\n<function=find>\n", "<parameter=q>\n", "\n</parameter>\n", "</function>\n</tool_call>"),
    *("[" * 3000, "9" * 5000, "1e999"),
]
REPLIES = st.lists(st.sampled_from(PIECES) | st.text(max_size=2) | VALUES.map(json.dumps), max_size=10).map("".join)
SCHEMA = {"function": {"name": "find", "parameters": {"type": "object", "properties": {"q": {"type": "integer"}}}}}
FIELDS = FieldSyntax(
    "<tool_call>\n<function=", ">\n<parameter=", ">\n", "\n</parameter>\n<parameter=",
    "\n</parameter>\n</function>\n</tool_call>", ">\n</function>\n</tool_call>",
)  # fmt: skip
SYNTAXES = (STANDARD, JsonSyntax("", "", "parameters"), FIELDS, TagSyntax("find", "q"))
GRAMMARS = [
    DEFAULT_GRAMMAR,
    *(ToolGrammar((SCHEMA,), answer_tags=tags, syntax=s) for s in SYNTAXES for tags in (False, True)),
]


@seeded
@given(REPLIES, st.booleans())
def test_replies_tool_calls_and_verdicts(text, cut_short):
    for grammar in GRAMMARS:
        reply = read_reply(grammar, text, cut_short)
        assert (
            json.loads(json_line([*reply[:-1], [call.as_dict() for call in reply.calls]]))[1] == reply.action
        )  # it can be stored
        if reply.action is not None:
            read_action(reply.action)
    assert parse_verdict(text, cut_short=cut_short).label in ("good", "bad", "uncertain", "unparsed")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("parsers") / "file.json"
    save_tree(search(Lamp, Scripted(choosing("take", "strike")), simulations=1, width=2, rollouts=1, depth=2), path)
    return path, path.read_bytes()


def slots(value):
    """Every place in a JSON value, as its container and its key."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def spoilt(data, document):
    """The document with one value replaced or removed, or a few bytes changed."""
    if data.draw(st.booleans()):
        start = data.draw(st.integers(0, len(document)))
        return document[:start] + data.draw(st.binary(max_size=2)) + document[start + data.draw(st.integers(0, 3)) :]
    value = json.loads(document)
    container, key = data.draw(st.sampled_from(list(slots(value))))
    container[key] = data.draw(VALUES)
    if data.draw(st.integers(0, 4)) == 0:
        del container[key]
    return json.dumps(value).encode()


@seeded
@given(data=st.data())
def test_trees(stored, data):
    path, document = stored
    path.write_bytes(spoilt(data, document))
    try:
        tree = load_tree(path)
    except UsageError as error:
        assert path.name in str(error)
        return
    assert (Counter(figures_of(tree)) + Counter(trees=1))["trees"] == 2
    messages = conversation(tree.opening, tree.nodes[-1].turns()).messages
    assert all(isinstance(text, str) for text in (tree.env, tree.task, *(message.content for message in messages)))


@seeded
@given(data=st.data())
def test_verdict_files(stored, data):
    document = b'{"format": 1, "judge": "j", "verdicts": {"1": {"label": "bad", "reason": "No."}}}'
    stored[0].write_bytes(spoilt(data, document))
    try:
        verdicts = load_verdicts(stored[0], "j")
    except UsageError as error:
        assert "Upgrade" in str(error)
        return
    assert all(label == "bad" and isinstance(reason, str) for label, reason in verdicts.values())
