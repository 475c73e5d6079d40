import json
from collections import Counter
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentr.chat.messages import Call, Message, call_id
from agentr.config import Train
from agentr.errors import UsageError
from agentr.importers.conversations import (
    Conversation,
    PreferencePair,
    read_conversations,
    read_preferences,
)
from agentr.importers.counts import ReadCounts
from agentr.revise.samples import Preference, Sample
from agentr.store.samples import read_samples
from agentr.training.data import read_items
from agentr.types import FORMAT
from tests.importers.saving import SAVED_AS
from tests.support import ROOT

TASK, DOWN, CELLAR, UP = "Reach the café's roof.", "Action: go down", "A cellar.", "Wrong way.\nAction: go up"
REVISION = (Message("user", TASK), Message("assistant", DOWN), Message("user", CELLAR), Message("assistant", UP, True))


def user(content, **extra):
    return {"role": "user", "content": content, **extra}


def reply(content, **extra):
    return {"role": "assistant", "content": content, **extra}


def story(bad, good):
    return [user(TASK), reply(DOWN, **bad), user(CELLAR), reply(UP, **good)]


def pair_of(prompt, chosen, rejected):
    return PreferencePair(Conversation(prompt), Message("assistant", chosen), Message("assistant", rejected))


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


SHAPES = {
    "loss": {"messages": story({"loss": False}, {"loss": True})},
    "only the mistake flagged": {"messages": story({"loss": False}, {})},
    "only the recovery flagged": {"messages": story({"loss": None}, {"loss": True})},
    "weight": {"messages": story({"weight": 0}, {"weight": 1})},
    "weight left out": {"messages": story({"weight": 0}, {})},
    "flags as text": {"messages": story({"Loss": "False"}, {"Loss": "TRUE"})},
    "flags that disagree": {"messages": story({"loss": True, "loss_scale": 0}, {"loss": True})},
    "a mask on the row": {"messages": story({}, {}), "loss_mask": [0, 0, 0, 1]},
    "a mask as text": {"messages": json.dumps(story({}, {})), "loss_mask": "[false, false, false, true]"},
    "axolotl": {"messages": story({"train": False}, {"train": True})},
    "parts": {
        "messages": [
            turn | {"content": [{"type": "text", "value": turn["content"]}]}
            for turn in story({"loss_weight": 0.0}, {"loss_weight": 1.0})
        ]
    },
    "agenttraj": {
        "conversations": [
            {"from": speaker, "loss": loss, "value": value}
            for speaker, loss, value in [
                ("Human", None, TASK),
                ("GPT", False, DOWN),
                ("HUMAN", None, CELLAR),
                ("gpt", True, UP),
            ]
        ]
    },
    "revise_log": {"revise": True, "revise_log": [*story({"loss": False}, {"loss": True}), user("The roof.")]},
    "completion": {"prompt": story({}, {})[:3], "completion": [reply(UP)]},
    "xtuner": {
        "conversation": [
            {"system": "", "input": TASK, "output": DOWN, "output_with_loss": False},
            {"input": CELLAR, "output": UP},
        ]
    },
}


@pytest.fixture
def read(tmp_path):
    def read_rows(*rows, reader=read_conversations):
        path, counts = tmp_path / "rows.jsonl", ReadCounts()
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return list(reader(str(path), counts)), dict(counts.by_reason)

    return read_rows


@pytest.mark.parametrize("shape", SHAPES)
def test_the_mistake_stays_masked_in_json_and_in_parquet(shape, read, tmp_path):
    assert read(SHAPES[shape])[0] == [Conversation(REVISION)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([SHAPES[shape]]), tmp_path / "rows.parquet")
    assert list(read_conversations(str(tmp_path / "rows.parquet"), ReadCounts())) == [Conversation(REVISION)]


@pytest.mark.parametrize("saving", SAVED_AS)
@pytest.mark.parametrize("layout", ["lines", "list", "indented objects"])
def test_a_file_reads_the_same_however_it_was_saved(saving, layout, tmp_path):
    rows = list(SHAPES.values())
    text = {
        "lines": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        "list": json.dumps(rows, ensure_ascii=False, indent=1),
        "indented objects": "\n".join(json.dumps(row, indent=1) for row in rows),
    }[layout]
    (tmp_path / "rows.json").write_bytes(SAVED_AS[saving](text))
    assert list(read_conversations(str(tmp_path / "rows.json"), ReadCounts())) == [Conversation(REVISION)] * len(rows)


def test_a_row_without_flags_trains_every_reply(read):
    (row,), counts = read(sharegpt(("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")) | {"system": "s"})
    assert [(message.content, message.loss) for message in row.messages] == list(
        zip("sabcd", [False, False, True, False, True], strict=True)
    )
    assert counts == {}


def test_the_authors_acknowledgement_is_not_trained(read):
    log = [user("Rules."), reply("Ok."), *story({"loss": False}, {"loss": True}), user("The roof.")]
    (row,), counts = read({"task_num": 0, "revise": True, "low_log": [], "revise_log": log})
    assert row == Conversation((Message("user", "Rules."), Message("assistant", "Ok."), *REVISION)) and row.group == "0"
    assert counts == {"not trained: unflagged turn among flagged ones": 1, "cut: trailing observation": 1}
    assert read({"revise_log": log[:4]}) == ([], {"skipped: nothing to train": 1})


def test_a_task_number_names_one_group_however_it_is_written(read):
    rows, _ = read(*(SHAPES["loss"] | {"task_num": number} for number in (3, 3.0, "3")))
    assert [row.group for row in rows] == ["3", "3", "3"]


def test_an_empty_file_is_counted(read):
    assert read() == ([], {"skipped: file with no rows": 1})


def test_untidy_rows_are_mended_and_counted(read):
    rows, counts = read(
        sharegpt(("gpt", "hello"), ("human", "a"), ("human", "b"), ("bing", "c"), ("gpt", "d"), ("human", "e")),
        sharegpt(("human", "a"), ("gpt", "b"), ("observation", "c"), ("gpt", "d\ud83d")),
        sharegpt(("human", "a"), ("gpt", " ")),
        sharegpt(),
        {"messages": [user("a"), reply(None, tool_calls=[{"id": "1"}])]},
        {"messages": [user([{"type": "image_url"}]), reply("b")]},
        {"prompt": "a", "completion": "b", "label": False},
    )
    assert [[message.content for message in row.messages] for row in rows] == [
        ["a\n\nb", "c\n\nd"],
        ["a", "b", "c", "d?"],
    ]
    assert counts == {
        "cut: assistant turn before any user turn": 1,
        "changed: two turns of one role joined": 2,
        "cut: trailing observation": 1,
        "changed: tool turn given to the user": 1,
        "skipped: nothing to train": 2,
        "skipped: call that cannot be read": 1,
        "skipped: content that is not text": 1,
        "skipped: row labelled as bad": 1,
    }


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    turns=st.lists(
        st.tuples(
            st.sampled_from(["system", "user", "assistant", "assistant", "tool"]),
            st.sampled_from([{}, {"loss": None}, {"loss": True}, {"loss": False}, {"weight": 0}, {"weight": 0.5}]),
        ),
        max_size=8,
    )
)
def test_no_order_of_turns_trains_a_mistake_or_an_observation(turns, tmp_path_factory):
    messages = [
        {"role": role, "content": "NEVER" if role != "assistant" or 0 in flag.values() else "fine", **flag}
        for role, flag in turns
    ]
    path, counts = tmp_path_factory.getbasetemp() / "turns.json", ReadCounts()
    path.write_text(json.dumps({"messages": messages}))
    rows = list(read_conversations(str(path), counts))
    assert len(rows) + counts.rows["nothing to train"] == 1
    for row in rows:
        assert row.messages[-1].loss is True
        assert all(m.role == "assistant" and "NEVER" not in m.content for m in row.messages if m.loss)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("text", "must be an object"),
        ({"question": "a"}, "the row has 'question'"),
        ({"input_ids": [1], "labels": [1]}, "token ids"),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "message 1 of messages is 'narrator'"),
        ({"messages": [user("a"), reply(7)]}, "content of message 2"),
        ({"messages": story({"loss": "maybe"}, {})}, "loss must be true, false"),
        ({"messages": story({"weight": -1}, {})}, "weight must be"),
        ({"messages": story({"masked": True}, {})}, "looks like a mask"),
        ({"messages": story({"train": True, "train_detail": [{"train": False}]}, {})}, "part of a turn"),
        ({"kind": "revision", "messages": story({}, {})}, "mistake would be trained"),
        ({"messages": story({}, {}), "loss_mask": [0, 1]}, "loss_mask has 2 flags, but the row has 4 messages"),
        ({"messages": story({}, {}), "train_mask": [0, 0, 0, 1]}, "name it loss_mask"),
        ({"messages": [{"who": "me", "said": "a"}]}, "has no role, only 'who', 'said'"),
    ],
)
def test_a_bad_row_names_its_file_line_and_cause(row, cause, read):
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line 2: .*{cause}"):
        read(SHAPES["loss"], row)


def test_our_own_rows_come_back_whole(read):
    calls = (Call("lift", {"floor": None}, call_id(1)), Call("stock", {}, call_id(2)))
    messages = (
        Message("user", TASK),
        Message("assistant", "Action: look\nObservation: as it was sampled", False, "Hm.", calls),
        *(Message("tool", "<tool_response>7</tool_response>", tool_call_id=call.id) for call in calls),
        Message("assistant", UP, True, reflection=True),
    )
    whole = Conversation(messages, ({"type": "function", "function": {"name": "lift"}},))
    pair = PreferencePair(whole.before(1), messages[1], Message("assistant", DOWN))
    rows = (
        Sample("revision", "roof", "r 1", 0, 1, whole).as_row(),
        Preference("roof", "r 1", 0, 1, pair, 0, 1, 0).as_row(),
    )
    assert read(*rows) == ([whole], {"skipped: preference row": 1})
    assert read(*rows)[0][0].group == "roof/r 1"
    assert read(*rows, reader=read_preferences) == ([pair], {"skipped: not a preference row": 1})


def test_stored_samples_are_read_as_the_store_reads_them():
    path = ROOT / "tests/fixtures/tools-native-format-1/iter-01/samples.jsonl"
    items, samples = list(read_items(str(path), Train(), Counter())), list(read_samples(path))
    assert items == [sample.conversation for sample in samples] and items[0].tools
    assert items[0].group == f"{samples[0].env}/{samples[0].task}"


@pytest.mark.parametrize(
    ("old", "new", "cause"), [(', "loss": false', "", "loss"), (f'"format": {FORMAT}', '"format": 99', "Upgrade")]
)
def test_nothing_is_guessed_about_a_stored_sample(old, new, cause, tmp_path):
    row = json.dumps(Sample("good", "roof", "0", 0, 1, Conversation(REVISION)).as_row())
    (tmp_path / "copy.jsonl").write_text(f"{row}\n{row.replace(old, new)}\n")
    with pytest.raises(UsageError, match=f"line 2.*{cause}"):
        list(read_items(str(tmp_path / "copy.jsonl"), Train(), Counter()))


@pytest.mark.parametrize(
    ("min_reward", "kept"),
    [(None, "abf"), (0, "abcf"), (1, "af"), (-1, "abcdefg")],
)
def test_failed_episodes_are_left_out_unless_the_setting_keeps_them(min_reward, kept, read):
    outcomes = [{"reward": 1}, {"reward": "0,5"}, {"Reward": 0}, {"reward": -1}, {"success": False}]
    outcomes += [{"reward": None, "success": True}, {"reward": 1, "success": "False"}]
    rows = ({"prompt": "?", "completion": name} | outcome for name, outcome in zip("abcdefg", outcomes, strict=True))
    found, counts = read(*rows, reader=partial(read_conversations, min_reward=min_reward))
    assert "".join(row.messages[-1].content for row in found) == kept
    assert sum(counts.values()) == 7 - len(kept)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TASK, "chosen": UP, "rejected": DOWN},
        {"chosen": [user(TASK), reply(UP)], "rejected": [user(TASK), reply(DOWN)]},
        {"prompt": TASK, "chosen": [user(TASK), reply(UP)], "rejected": [user(TASK), reply(DOWN)]},
        {"messages": [user(TASK), reply(UP)], "rejected_response": DOWN},
        {"messages": [user(TASK), reply(UP)], "rejected_messages": [user(TASK), reply(DOWN)]},
        {"query": TASK, "response": UP, "rejected_response": DOWN},
        {"chosen_messages": [user(TASK), reply(UP)], "rejected_messages": [user(TASK), reply(DOWN)]},
        {"instruction": TASK, "input": "", "chosen": UP, "rejected": DOWN},
        {"input": {"messages": [user(TASK)]}, "preferred_output": [reply(UP)], "non_preferred_output": [reply(DOWN)]},
        sharegpt(("Human", TASK))
        | {"chosen": {"from": "gpt", "value": UP}, "rejected": {"from": "GPT", "value": DOWN}},
    ],
)
def test_preference_shapes(row, read):
    assert read(row, reader=read_preferences) == ([pair_of(REVISION[:1], UP, DOWN)], {})


def test_a_preference_is_taken_at_the_fork(read):
    shared = [reply(DOWN), user(CELLAR)]
    rows, counts = read(
        {"prompt": TASK, "chosen": [*shared, reply(UP), user("Roof.")], "rejected": [*shared, reply("dig")]},
        {"prompt": TASK, "chosen": UP, "rejected": UP},
        {"chosen": [user("a"), reply(UP)], "rejected": [user("b"), reply(DOWN)]},
        reader=read_preferences,
    )
    assert rows == [pair_of(REVISION[:3], UP, "dig")]
    assert counts == {
        "cut: turns after the first differing reply": 1,
        "skipped: no differing reply": 1,
        "skipped: not two replies to one user turn": 1,
    }
    with pytest.raises(UsageError, match="line 1: the row has no prompt"):
        read({"chosen": UP, "rejected": DOWN}, reader=read_preferences)
