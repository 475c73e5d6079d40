from collections import Counter
from pathlib import Path

import pytest

from agentr.envs.agent.tasks import Tasks
from agentr.envs.builtin.sciworld.tasks import parse_task
from agentr.errors import UsageError
from agentr.importers.tasks import read_task_ids
from tests.importers.saving import SAVED_AS

AUTHORS = Path(__file__).parents[3] / "shared/data/agent-r-ids"
IDS = ["oak planks", "boil:0", "007"]
FORMS = {
    "plain.txt": "oak planks\n  boil:0 \n007\n",
    "comment.txt": "# Easy ones\noak planks\nboil:0\n007\n",
    "bare.csv": '"oak planks"\nboil:0\n007\n',
    "header.csv": "Task ID\noak planks\nboil:0\n007\n",
    "commas.csv": 'id,note,task\n1,"a, b",oak planks\n2,,boil:0\n,,\n3,c,007\n',
    "semicolons.csv": "sep=;\nMy tasks;\nnote;item_id\n1,5;oak planks\n;boil:0\nc;007\n",
    "no-header.csv": "oak planks;1,5\nboil:0;2\n007;3\n",
    "tabs.txt": "level\ttask\n1\toak planks\n2\tboil:0\n3\t007\n",
    "no-header.tsv": "oak planks\t1\nboil:0\t2\n007\t3\n",
    "list.json": '[\n"oak planks",\n"boil:0", "007"]\n',
    "json.txt": '["oak planks", "boil:0", "007"]\n',
    "items.json": '[{"item_id": "oak planks"},\n{"item_id": "boil:0"}, {"Item_ID": "007"}]\n',
    "keys.json": '{"oak planks": 7,\n"boil:0": 6, "007": 5}\n',
    "wrapped.json": '{"name": "mine", "tasks": ["oak planks", {"id": "boil:0"}, "007"]}\n',
    "lines.jsonl": '{"id": "x", "task": "oak planks"}\n"boil:0"\n{"task_id": "007"}\n',
}


@pytest.fixture
def read(tmp_path):
    def read_file(name, content):
        counts = Counter()
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_task_ids(tmp_path / name, counts), dict(counts)

    return read_file


@pytest.mark.parametrize("name", FORMS)
def test_every_form_however_it_was_saved(name, read):
    assert {way: read(name, save(FORMS[name]))[0] for way, save in SAVED_AS.items()} == dict.fromkeys(SAVED_AS, IDS)


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", "3\n4\n3\n"), ("a.json", '[3, 4.0, "3"]'), ("b.json", '{"3": 1, "4": 1, "3": 2}')]
)
def test_duplicates_are_counted(name, text, read):
    assert read(name, text) == (["3", "4"], {"skipped: duplicate task id": 1})


@pytest.mark.parametrize("text", ['[["task-1-melt", 3],\n["boil", 40]]', '["task-1-melt", 3]\n\n["boil", 40]\n'])
def test_a_pair_names_a_task_and_its_variation(text, read):
    assert read("a.json", text) == (["task-1-melt:3", "boil:40"], {})


@pytest.mark.parametrize(
    ("older", "current"),
    [
        ("task-1-change-the-state-of-matter-of", "change-the-state-of-matter-of"),
        ("task-2a-test-conductivity-of-unknown-substances", "test-conductivity-of-unknown-substances"),
        (
            "task-2-power-component-(renewable-vs-nonrenewable-energy)",
            "power-component-renewable-vs-nonrenewable-energy",
        ),
        ("task-10-measure-melting-point-(known-substance)", "measure-melting-point-known-substance"),
        ("task-9-mendellian-genetics-(unknown-plant)", "mendelian-genetics-unknown-plant"),
    ],
)
def test_scienceworlds_older_names_are_known(older, current):
    assert str(parse_task(f"{older}:3")) == f"{current}:3"


def test_a_line_of_plain_text_is_one_id(read):
    assert read("a.txt", "[easy] salt, pepper; oil\n#7\n") == (["[easy] salt, pepper; oil", "#7"], {})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", " \n", "holds no task ids"),
        ("a.csv", "task\n", "holds no task ids"),
        ("a.csv", "note,task\na,1\nb,\n", "line 3: a task id must be"),
        ("a.csv", 'task,note\n1,a\n"2,b\n3,c\n', "line 3: not valid CSV"),
        ("a.csv", "My tasks\nstick,1\ntorch,2\n", "line 1: .*title"),
        ("a.csv", "task,note\nsalt, pepper,a\n", "line 2: more cells than the header"),
        ("a.csv", "1,2,3\n", "line 1: one row of several cells"),
        ("a.csv", "goal,depth\nstick,1\ntorch,2\n", "line 1: .*header"),
        ("a.json", '["a",\nnull]', "line 2: a task id must be"),
        ("a.json", '[{"id": 1},\n{"goal": "b"}]', "line 2: the object has no task id"),
        ("a.json", '{"train": [1], "test": [2]}', "has no task id"),
        ("a.json", '["a",\n"b"', "line 2: not valid JSON"),
        ("a.xlsx", "PK\x03\x04\0\0", "not a text file"),
    ],
)
def test_a_bad_list_names_the_cause(name, text, message, read):
    with pytest.raises(UsageError, match=message):
        read(name, text)


@pytest.mark.skipif(not AUTHORS.is_dir(), reason="the authors' task lists are not here")
@pytest.mark.parametrize(
    ("name", "size", "first"),
    [("textcraft_test", 100, "textcraft_0"), ("textcraft_train_clean", 374, "31"), ("webshop_train_clean", 3930, "6")],
)
def test_the_authors_lists(name, size, first):
    ids = read_task_ids(AUTHORS / f"{name}.json", Counter())
    assert (len(ids), ids[0]) == (size, first)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "```csv\ntask,level\noak planks,1\nb,2\n```\n"),
        ("a.txt", 'Here they are:\n```json\n["oak planks", "b"]\n```\nEnjoy.'),
        ("a.txt", "oak\xa0planks\nb\n```"),
    ],
)
def test_fences_and_no_break_spaces_of_a_pasted_list_enter_no_id(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_task_ids(tmp_path / name, Counter()) == ["oak planks", "b"]


@pytest.mark.parametrize("text", ["level,note\neasy,a\nhard,b", "Split\ntrain\ntest", "x,y\neasy,a\neasy,b"])
def test_a_table_without_its_column_of_ids_is_refused(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(UsageError, match=r"line 1: .*column"):
        read_task_ids(tmp_path / "a.csv", Counter())


def test_a_row_of_totals_is_no_task_of_an_agent(tmp_path):
    (tmp_path / "a.csv").write_text("id,split,amount\na,train,1\nb,test,2\nTotal,,3\n")
    assert list(Tasks(tmp_path / "a.csv").rows) == ["a", "b"]
