"""No demonstration of a held-out task is trained."""

import json

import pytest

from agentr.files import json_line
from tests.support import ROOT, agentr, choosing, rows_of, sets
from tests.worlds import Lamp


class Alike(Lamp):
    def reset(self, task, seed):
        super().reset(task, seed)
        return "A dark room."


class OneSplit(Lamp):
    def tasks(self, split):
        return super().tasks("train")


def row(first, **labels):
    said = [("system", "Today is Monday."), ("user", first), ("assistant", "Action: take")]
    return labels | {"messages": [{"role": role, "content": content} for role, content in said]}


def data(folder, rows):
    (folder / "warm.jsonl").write_bytes(b"".join(map(json_line, rows)))
    return sets(warm_start__data=folder / "warm.jsonl")


def warm_start(folder, env, model, rows):
    given = ("--env", f"{__file__}:{env}", "--model", model, "--iters", 0, "--out", folder / "run")
    agentr("self-train", *given, *data(folder, rows), *sets(train__rank=2, eval__max_turns=1))
    return json.loads((folder / "run/iter-00/train.json").read_text())


@pytest.mark.parametrize("named", [True, False])
def test_rows_of_held_out_tasks_are_neither_trained_nor_kept_for_later(named, tmp_path, scripted, tiny_model):
    scripted.policy = choosing("take")
    tasks = ("train-0", "validation-1", "test-2")
    rows = [row("A room.", env="lamp", task=task) if named else row(f"A dark room, {task}.") for task in tasks]
    trained = warm_start(tmp_path, "Lamp", tiny_model, rows)
    assert trained["dropped"] == {"skipped: row of a validation task": 1, "skipped: row of a test task": 1}
    assert trained["rows"] == len(rows_of(tmp_path / "run/iter-00/given.jsonl")) == 1


@pytest.mark.parametrize(
    ("env", "kept"),
    [
        ("Alike", row("A dark room.")),
        ("Lamp", row("A dark room, test-2.", task="train-0")),
        ("OneSplit", row("A room.", task="train-0")),
    ],
)
def test_a_row_that_can_be_of_a_training_task_is_kept(env, kept, tmp_path, scripted, tiny_model):
    scripted.policy = choosing("take")
    trained = warm_start(tmp_path, env, tiny_model, [kept])
    assert (trained["rows"], trained["dropped"]) == (1, {})


def test_check_counts_what_would_be_left_out(tmp_path):
    rows, lamp = [row("A dark room, train-0."), row("A dark room, test-0.")], ("--env", f"{__file__}:Lamp")
    printed = agentr("check", *lamp, *data(tmp_path, rows)).stdout
    assert "skipped: row of a test task: 1" in printed and "has 1 row to train on" in printed
    assert "PROBLEM  demonstrations: No row" in agentr("check", *lamp, *data(tmp_path, rows[1:])).stdout


def test_an_agents_task_is_known_by_its_first_call(tmp_path):
    tasks = [{"id": split, "split": split, "prompt": f"Walk the {split} path."} for split in ("train", "test")]
    (tmp_path / "tasks.jsonl").write_bytes(b"".join(map(json_line, tasks)))
    function = ROOT / "scripts/benchmarks/walker.py:play"
    agent = sets(env="agent", envs__agent__function=function, envs__agent__tasks=tmp_path / "tasks.jsonl")
    printed = agentr("check", *agent, *data(tmp_path, [row(task["prompt"]) for task in tasks])).stdout
    assert "skipped: row of a test task: 1" in printed and "has 1 row to train on" in printed
