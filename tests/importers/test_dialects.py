"""Each dialect trains the tokens that the model's own template writes, and only the assistant's."""

import json
from collections import Counter
from functools import cache

import pyarrow
import pyarrow.parquet
import pytest

from agentr.chat.messages import Call, call_id
from agentr.chat.template import REASONING_LEFT_OUT
from agentr.importers.conversations import read_conversations, read_preferences
from agentr.importers.counts import ReadCounts
from tests.chat.test_template import family
from tests.importers.dialects import (
    ANSWER,
    ANSWERED,
    ASK,
    CALLS,
    DIALECTS,
    REASONING,
    REFERENCE,
    RESULTS,
    TAGGED,
    THOUGHT,
    TOOLS,
    UNNAMED,
    WRAPPED,
    calling,
    episode,
    said,
    sharegpt,
)

END = "<|im_end|>"
template_of = cache(family)


@pytest.fixture
def read(tmp_path):
    def read_row(row, reader=read_conversations):
        path, counts = tmp_path / "rows.jsonl", ReadCounts()
        path.write_text(json.dumps(row))
        return next(reader(str(path), counts), None), counts.by_reason

    return read_row


def trained_as(conversation, messages, tools=None, model="qwen2_5"):
    """The trained text, once the tokens are found equal to the template's own rendering of `messages`."""
    tokenizer = template_of(model).tokenizer
    (row,) = template_of(model).rows(conversation)
    own = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False).removesuffix("\n")
    assert tokenizer.decode(row.ids) == own
    assert row.ids == tokenizer.encode(own, add_special_tokens=False)
    return tokenizer.decode([token for token, loss in zip(row.ids, row.trained, strict=True) if loss])


def turns(conversation):
    return [(message.role, message.content, message.loss) for message in conversation.messages]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_are_trained_in_the_models_syntax_and_results_are_not(dialect, read):
    conversation, _ = read(DIALECTS[dialect])
    assert trained_as(conversation, REFERENCE, TOOLS) == f"{TAGGED}{END}{ANSWER}{END}"
    assert conversation == read(DIALECTS["openai"])[0]  # so any other template agrees too


def test_arrows_padding_reaches_neither_schemas_nor_calls(read, tmp_path):
    table = pyarrow.Table.from_pylist([{"messages": REFERENCE, "tools": TOOLS}])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    (padded,) = table.to_pylist()
    found = next(read_conversations(str(tmp_path / "rows.parquet"), ReadCounts()))
    for conversation in (found, read(padded)[0], read(padded | {"tools": json.dumps(TOOLS)})[0]):
        assert trained_as(conversation, REFERENCE, TOOLS) == f"{TAGGED}{END}{ANSWER}{END}"


def test_a_null_argument_in_a_json_file_is_trained(read):
    conversation, _ = read({"messages": episode(calling(lambda _: {"note": None}), *ANSWERED), "tools": TOOLS})
    assert conversation.messages[1].tool_calls[0].arguments == {"note": None}


def test_a_log_without_schemas_keeps_its_calls_and_may_use_an_id_again(read):
    once = [said("assistant", None, function_call=CALLS[0]), said("function", RESULTS[0], name="stock")]
    again = [calling(), *ANSWERED]
    conversation, counts = read({"traj": [*episode(*once, *again, *again), said("user", "###STOP###")], "reward": 1})
    first = [said("assistant", "", tool_calls=[{"function": CALLS[0]}]), UNNAMED[0]]
    assert trained_as(conversation, episode(*first, *REFERENCE[1:-1] * 2)).count("<tool_call>") == 5
    assert [m.tool_call_id for m in conversation.messages if m.role == "tool"] == [call_id(n) for n in range(1, 6)]
    assert counts == {"cut: trailing observation": 1}


@pytest.mark.parametrize("flag", [{}, {"loss": False}])
def test_text_and_the_calls_after_it_are_one_turn_with_one_flag(flag, read):
    middle = DIALECTS["swift"]["messages"][1:-1]
    conversation, _ = read({"messages": episode(said("assistant", "Wait.", **flag), *middle), "tools": TOOLS})
    trained = trained_as(conversation, episode(calling(content="Wait."), *ANSWERED), TOOLS)
    assert trained == ("" if flag else f"Wait.\n{TAGGED}{END}") + ANSWER + END


@pytest.mark.parametrize("dialect", REASONING)
def test_reasoning_is_trained_in_its_block_or_its_loss_is_counted(dialect, read):
    conversation, _ = read({"messages": [said("user", ASK), *REASONING[dialect]]})
    reference = [said("user", ASK), said("assistant", ANSWER, reasoning_content=THOUGHT)]
    assert trained_as(conversation, reference, model="qwen3") == f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}{END}"
    template_of("qwen2_5").rows(conversation, notes := Counter())
    assert notes == {REASONING_LEFT_OUT: 1}


@pytest.mark.parametrize(
    ("action", "observation", "answer"),
    [
        ('Action: stock\nAction Input: {"item": "rope"}', "Observation: 7 coils\non shelf B", "Final Answer: Seven."),
        ("Thought 1: Count.\nAction 1: stock", "Observation 1: 7", "Thought 2: Done.\nAction 2: Finish[7]"),
        ("action: stock", "OBSERVATION: 7", "final answer: 7"),
        ("<search>rope</search>", "<information>7</information>", "<answer>7</answer>"),
    ],
)
def test_an_observation_inside_a_reply_is_seen_and_not_trained(action, observation, answer, read):
    conversation, _ = read({"messages": [said("user", ASK), said("assistant", f"{action}\n{observation}\n{answer}")]})
    reference = [said("user", ASK), said("assistant", action), said("user", observation), said("assistant", answer)]
    assert trained_as(conversation, reference) == f"{action}{END}{answer}{END}"


@pytest.mark.parametrize(
    "reply",
    [
        "Observation: it is dark.\nAction: light lamp",
        "<think>\nAction: jump\nObservation: I would fall.\n</think>\nAction: climb",
        '{"name": "Ada", "arguments": {}}',
        "Calls go in a <tool_call> block.",
    ],
)
def test_text_that_only_looks_like_a_call_or_an_observation_stays(reply, read):
    conversation, counts = read({"prompt": ASK, "completion": reply, "tools": TOOLS})
    assert (turns(conversation)[1:], counts) == ([("assistant", reply, True)], {})


def test_tools_that_the_system_message_lists_are_not_listed_again(read):
    system = f"<tools>{json.dumps(TOOLS)}</tools> Write each call in <tool_call> tags."
    conversation, _ = read(DIALECTS["hermes"] | {"system": system})
    reference = [said("system", system), *episode(said("assistant", TAGGED), said("user", WRAPPED))]
    assert trained_as(conversation, reference) == f"{TAGGED}{END}{ANSWER}{END}"


def test_alpaca(read):
    row = {
        "system": "Be brief.",
        "history": [["Hi.", "Hello."]],
        "instruction": "Count.",
        "input": "Rope",
        "output": "7",
    }
    texts = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello."), ("user", "Count.\nRope")]
    reference = [*(said(*pair) for pair in texts), said("assistant", "7")]
    assert trained_as(read(row)[0], reference) == f"Hello.{END}7{END}"
    assert turns(read({"instruction": "Count.", "input": None, "output": 7})[0])[0] == ("user", "Count.", False)


def test_a_mask_on_the_row_holds(read):
    row = {"conversations": sharegpt(("gpt", "Action: kick"), ("human", "No.")), "loss_mask": [0, 0, 0, 1]}
    assert trained_as(read(row)[0], episode(said("assistant", "Action: kick"), said("user", "No."))) == ANSWER + END


def test_one_result_for_several_calls_stays_one(read):
    conversation, counts = read({"messages": episode(calling(), said("observation", "7, moving")), "tools": TOOLS})
    assert ANSWER in trained_as(conversation, episode(calling(content=""), said("tool", "7, moving")), TOOLS)
    assert counts == {"kept: one result for several calls": 1}


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": episode(calling())}, "call without a result"),
        ({"messages": episode(calling(), ANSWERED[0])}, "call without a result"),
        ({"messages": episode(calling(ids="xy"), *ANSWERED)}, "result that answers no call"),
        ({"messages": episode(calling(lambda _: '{"item": '), *ANSWERED)}, "call that cannot be read"),
        (
            {"messages": episode(said("assistant", "<tool_call>{oh}</tool_call>"), UNNAMED[0])},
            "call that cannot be read",
        ),
        ({"messages": episode(calling(lambda _: {"n": float("nan")}), *ANSWERED)}, "value that is not plain JSON"),
        ({"messages": episode({"type": "web_search_call", "id": "1"})}, "call of a tool that is not a function"),
        ({"messages": episode(), "tools": [{"type": "web_search"}]}, "tool that is not a function"),
        (DIALECTS["a tag for each argument"] | {"tools": [{"name": "stock", "parameters": []}]}, "call that cannot"),
        ({"messages": episode(), "images": ["hall.png"]}, "content that is not text"),
        ({"messages": episode(), "video": "hall.mp4"}, "content that is not text"),
        ({"messages": episode(calling(), UNNAMED[0], said("tool", [{"type": "image", "source": {}}]))}, "content that"),
    ],
)
def test_a_row_that_cannot_be_trained_faithfully_is_counted(row, reason, read):
    conversation, counts = read(row)
    assert conversation is None
    assert [(name.startswith(f"skipped: {reason}"), count) for name, count in counts.items()] == [(True, 1)]


def test_empty_media_columns_and_a_containers_image_are_no_pictures(read):
    conversation, counts = read({"messages": episode(), "images": [], "audios": None, "image": "python:3.11"})
    assert (len(conversation.messages), counts) == (2, {})


def test_a_pair_may_choose_between_a_call_and_an_answer(read):
    row = {"prompt": ASK, "chosen": {"from": "function_call", "value": json.dumps(CALLS[0])}, "rejected": "No idea."}
    pair, _ = read(row | {"tools": TOOLS}, read_preferences)
    assert pair.chosen.tool_calls == (Call("stock", {"item": "rope"}, call_id(1)),)
    assert (pair.rejected.content, list(pair.prompt.tools)) == ("No idea.", TOOLS)
