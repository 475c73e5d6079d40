"""What `agentr export` writes comes back with the same turns trained."""

from pathlib import Path

import pytest

from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.commands.export import export
from agentr.commands.import_trees import import_trees
from agentr.export.request import Request
from agentr.files import json_line
from agentr.importers.conversations import read_conversations, read_preferences
from agentr.importers.counts import ReadCounts
from agentr.revise.samples import Preference, Sample
from agentr.store.run import Run
from agentr.types import FORMAT
from tests.store.test_authors_trees import roof

TASK = Message("user", "Reach the roof.")
REVISION = (
    TASK,
    Message("assistant", "Action: jump"),
    Message("user", "You jump."),
    Message("assistant", "Action: wait", True),
    Message("user", "ok."),
    Message("assistant", "Action: climb", True),
)
PAIR = PreferencePair(Conversation((TASK,)), Message("assistant", "Action: go up"), REVISION[1])


@pytest.fixture
def exported(tmp_path):
    (tmp_path / "0.json").write_bytes(json_line(roof()))
    import_trees(tmp_path / "0.json", tmp_path / "run", "roof")
    iteration = Run(tmp_path / "run").iteration(1)
    sample = Sample("revision", "roof", "0", 0, 1, Conversation(REVISION), 0, 1, True, 1.0, 0.0, "end", "off", 4, 2)
    pair = Preference("roof", "0", 0, 1, PAIR, 0, 1.0, 0.0)
    iteration.samples.write_bytes(json_line({"format": FORMAT} | sample.as_row()))
    iteration.preferences.write_bytes(json_line({"format": FORMAT} | pair.as_row()))

    def export_as(format_name):
        export(Request((tmp_path / "run",), format_name, tmp_path / "out"))
        return str(tmp_path / "out")

    return export_as


@pytest.mark.parametrize("format_name", ["messages", "turns", "sharegpt", "openai", "xtuner", "agent-r"])
def test_each_trained_turn_comes_back_once_after_the_same_history(format_name, exported):
    rows = read_conversations(exported(format_name), ReadCounts())
    trained = [
        [earlier.content for earlier in row.messages[: index + 1]]
        for row in rows
        for index, message in enumerate(row.messages)
        if message.loss
    ]
    assert trained == [[message.content for message in REVISION[:end]] for end in (4, 6)]


@pytest.mark.parametrize("kind", ["revision", "good"])
def test_a_sharegpt_file_trains_no_mistake_once_it_is_copied_out_of_its_folder(kind, exported, tmp_path):
    text = (Path(exported("sharegpt")) / "train.jsonl").read_text()
    (tmp_path / "alone.jsonl").write_text(text.replace('"revision"', f'"{kind}"'))
    rows = read_conversations(str(tmp_path / "alone.jsonl"), ReadCounts())
    trained = [message.content for row in rows for message in row.messages if message.loss]
    assert trained == ["Action: wait", "Action: climb"]


def test_preferences_come_back(exported):
    rows = list(read_preferences(exported("preference"), ReadCounts()))
    assert rows == [PAIR]
