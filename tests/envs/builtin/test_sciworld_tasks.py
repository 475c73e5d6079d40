"""What needs no JVM: ids, splits, and the meaning of the simulator's text."""

from collections import Counter

import pytest

from agentr.envs.builtin.sciworld import jvm, rules
from agentr.envs.builtin.sciworld.env import ScienceWorld
from agentr.envs.builtin.sciworld.tasks import (
    NUMBERINGS,
    SPLITS,
    TYPES,
    choose_types,
    index_of,
    parse_task,
    split_tasks,
)
from agentr.errors import EnvironmentFault, UsageError
from tests.envs.adapters.adapter_support import recorded


@pytest.mark.parametrize(
    ("spelling", "task"),
    [
        ("boil:0", "boil:0"),
        (" Boil: 007 ", "boil:7"),
        ("4-1:225", "find-living-thing:225"),
        ("sciworld_536", "use-thermometer:416"),
        ("SciWorld_4338", "identify-life-stages-2:9"),
    ],
)
def test_spellings(spelling, task):
    assert str(parse_task(spelling)) == task


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("boyl:0", "mean boil"), ("boil:30", "0 to 29"), ("sciworld_4339", "0 to 4338"), ("boil", "type:variation")],
)
def test_bad_ids(spelling, message):
    with pytest.raises(ValueError, match=message):
        parse_task(spelling)


def test_numberings_part_ways_at_type_2_3():
    assert str(parse_task("sciworld_1096", "agent-r")) == "power-component:0"
    assert str(parse_task("sciworld_1096", "agentgym")) == "measure-melting-point-unknown-substance:0"
    assert index_of(parse_task("power-component:0"), "agentgym") == 1396


def test_the_authors_ids_are_test_tasks_only_under_the_default_numbering():
    split_of = {task: split for split in SPLITS for task in split_tasks(TYPES, split)}
    ids = [row["item_id"] for row in recorded("agent-r-ids/sciworld_test.json")]
    found = {name: Counter(split_of[str(parse_task(task, name))] for task in ids) for name in NUMBERINGS}
    assert found == {"agent-r": {"test": 200}, "agentgym": {"test": 107, "validation": 27, "train": 66}}
    for row in recorded("sciworld-index-map.json")["test_ids"]:
        assert list(parse_task(f"sciworld_{row['idx']}", "agentgym")) == row["server"][:2]
        assert list(parse_task(f"sciworld_{row['idx']}")) == row["without_2_3"][:2]


def test_splits_cover_each_task_once_and_mix_the_types():
    tasks = [task for split in SPLITS for task in split_tasks(TYPES, split)]
    assert len(tasks) == len(set(tasks)) == sum(kind.variations for kind in TYPES)
    assert split_tasks(choose_types("melt,boil"), "test")[:3] == ["boil:21", "melt:21", "boil:22"]


def test_choosing_types():
    assert [kind.number for kind in choose_types(["Lifespan-*", "1-1", "boil"])] == ["1-1", "7-1", "7-2", "7-3"]
    assert choose_types("*") == TYPES


@pytest.mark.parametrize(
    "options", [{"jvms": 0}, {"jvms": True}, {"types": "boyl"}, {"types": []}, {"types": 4}, {"numbering": "mine"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))[:4]):
        ScienceWorld(**options)


def test_missing_package(monkeypatch):
    monkeypatch.setattr(jvm.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r'pip install "\.\[sciworld\]"'):
        ScienceWorld()


def test_missing_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(UsageError, match=r"needs Java.*apt install"):
        jvm.find_java()


@pytest.mark.parametrize(
    "text",
    [
        "java.lang.NullPointerException: null\n\tat scienceworld.struct.EnvObject",
        "An error occurred while calling o0.step.\n: scala.MatchError",
        "ERROR: Task (boil): ERROR: The requested variation (99) exceeds the total number of variations (30).",
        "<ERROR> Invalid agent.",
    ],
)
def test_failures_are_not_observations(text):
    with pytest.raises(EnvironmentFault):
        rules.checked_text(text)


def test_a_description_that_ends_like_a_refusal_is_not_one():
    assert rules.is_refusal("The cupboard isn't open, so you can't see inside.")
    assert not rules.is_refusal("This room is called the kitchen. In it, you see:\n\ta safe. The safe is locked.")


def test_scores():
    assert [rules.outcome_of(score) for score in (-100, 0, 25, 100)] == [0, 0, 0.25, 1]
    for score in (101, float("nan")):
        with pytest.raises(EnvironmentFault):
            rules.outcome_of(score)
