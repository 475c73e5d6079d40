"""Tasks are known by their content, a run keeps its splits, and an evaluation is compared only with its like."""

import json
import shutil
import sys

import pytest

from agentr.envs.agent.tasks import Tasks
from agentr.errors import AgentRError
from agentr.seeds import digest
from agentr.store.run import Run
from tests.commands.test_evaluate import LAMP, files_of, solving
from tests.commands.test_keep_best import SMALL, harmed_in, self_train
from tests.support import agentr, rows_of, sets
from tests.worlds import Lamp

PROGRAM = """
import json, urllib.request

def run(task, base_url, api_key):
    body = json.dumps({"model": "actor", "messages": [{"role": "user", "content": "Colour?"}]}).encode()
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + api_key}
    request = urllib.request.Request(base_url + "/chat/completions", body, headers)
    answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    return float(answer["choices"][0]["message"]["content"] == task["answer"])
"""


class Project:
    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        (folder / "agent.py").write_text(PROGRAM)
        self.given = ("--env", "agent", "--model", "m", *sets(envs__agent__tasks=folder / "tasks.jsonl"))
        self.given += (
            *sets(envs__agent__function=f"{folder}/agent.py:run", search__simulations=1, search__rollouts=1),
        )

    def write(self, count, corrected=None):
        rows = [{"id": f"task-{n}", "answer": "blue" if f"task-{n}" == corrected else "red"} for n in range(count)]
        (self.folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return Tasks(self.folder / "tasks.jsonl")

    def search(self):
        return agentr("build-trees", *self.given, "--out", self.run, "--json")

    def searched(self):
        return {json.loads(path.read_text())["task"] for path in self.run.glob("iter-01/trees/*.json")}

    def evaluate(self, *more):
        return agentr("eval", *self.given, "--json", *more)

    def tested_by_the_run(self):
        shutil.rmtree(self.folder / "scores", ignore_errors=True)
        result = agentr("eval", "--adapter", self.run, "--iteration", 0, "--out", self.folder / "scores")
        assert result.exit_code == 0, result.stderr
        return {row["task"] for row in rows_of(self.folder / "scores/transcripts.jsonl")}


@pytest.fixture
def project(tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    scripted.policy = lambda request: "red"
    return Project(tmp_path)


def test_a_task_keeps_its_split_however_the_file_grows(project):
    whole = set(project.write(200).of("test"))
    assert 25 < len(whole) < 55
    for count in range(2, 200, 3):
        tasks = project.write(count)
        assert tasks.of("train") and tasks.of("test")
        by_id = whole & tasks.rows.keys()
        assert set(tasks.of("test")) == by_id or (not by_id and len(tasks.of("test")) == 1)


def test_a_validation_task_stays_one_as_the_file_grows(project):
    def validated(count):
        project.write(count)
        out = project.folder / f"scores-{count}"
        project.evaluate("--out", out, *sets(eval__split="validation", eval__recovery="false"))
        return {row["task"] for row in rows_of(out / "transcripts.jsonl")}

    assert validated(60) == validated(120) & project.write(60).rows.keys()


def test_a_corrected_task_is_noticed_wherever_it_lies(project):
    tasks = project.write(8)
    project.search()
    agentr("splice", project.run)
    for id in tasks.of("train"):
        project.write(8, corrected=id)
        before = files_of(project.run)
        later = (agentr("splice", project.run, "--replay", "off"), agentr("train", project.run))
        for result in (project.search(), *later):
            assert result.exit_code == 2 and f"task {id!r} changed" in result.stderr
        assert files_of(project.run) == before
    Run(project.run).iteration(1).tree_path("agent", id).unlink()  # its rows still hold the old answer
    assert project.search().exit_code == 2
    project.write(8, corrected=tasks.of("test")[0])  # nothing that is stored rests on this one
    assert project.search().exit_code == 0


def test_a_run_keeps_its_splits_when_the_file_grows(project):
    project.write(25)
    trees = project.search().json["trees"]
    project.write(50)
    assert project.search().json["trees"] == trees
    assert project.tested_by_the_run() == set(project.write(50).of("test"))


def test_an_older_releases_run_keeps_the_splits_that_it_had_by_rank(project, monkeypatch):
    def by_rank(ids):
        test = sorted(ids, key=digest)[: round(len(ids) / 5)]
        return {id: "test" if id in test else "train" for id in ids}

    with monkeypatch.context() as older:
        older.setattr("agentr.envs.agent.tasks._splits_by_id", by_rank)
        tested = set(project.write(15).of("test"))
        project.search()
    (project.run / "splits.json").unlink()
    searched = project.searched()
    assert tested != set(project.write(15).of("test"))
    grown = project.write(40)
    assert project.tested_by_the_run() == tested | {id for id in grown.of("test") if id not in searched}
    assert project.search().exit_code == 0 and project.searched() == searched


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"eval__max_turns": 1}, "eval.max_turns"),
        ({"eval__temperature": 1}, "eval.temperature"),
        ({"envs__agent__reward_range": "[0, 2]"}, "envs.agent.reward_range"),
        ("task", "content of 1 task of"),
        ("program", "was edited"),
    ],
)
def test_a_stored_result_is_not_compared_after_a_change(project, change, named):
    tasks, before = project.write(10), project.folder / "before"
    project.evaluate("--out", before)
    project.write(20)
    assert project.evaluate("--against", before).json["paired_tasks"] == len(tasks.of("test"))
    if change == "task":
        project.write(10, corrected=tasks.of("test")[0])
    if change == "program":
        (project.folder / "agent.py").write_text(PROGRAM.replace("==", "!="))
    refused = project.evaluate("--against", before, *(sets(**change) if isinstance(change, dict) else ()))
    assert refused.exit_code == 2 and named in refused.stderr


def test_an_actor_plays_on_from_the_failures_of_the_stored_result(tmp_path, scripted):
    scripted.policy = solving("test-0")
    agentr("eval", *LAMP, "--model", "weak", "--out", tmp_path)
    scripted.policy = solving("test")
    result = agentr("eval", *LAMP, "--model", "strong", "--against", tmp_path, "--json").json
    assert result["revision_from_failure_tasks"] == result["against"]["revision_from_failure_tasks"] == 3


@pytest.mark.parametrize("command", [("eval",), ("self-train", "--iters", 0, *sets(eval__validate="false"))])
def test_an_interrupted_evaluation_carries_on(command, tmp_path, scripted):
    def evaluate(out):
        scripted.requests.clear()
        agentr(*command, *LAMP, "--model", "m", "--out", tmp_path / out, *sets(concurrency=1))
        return {request.messages[1].content for request in scripted.requests}

    def stopping(request):
        if "test-2" in request.messages[1].content:
            raise AgentRError("Stopped.")
        return player(request)

    def stored(out):
        (path,) = (tmp_path / out).rglob("eval.json")
        return json.loads(path.read_text()) | {"seconds": 0}, (path.parent / "transcripts.jsonl").read_text()

    scripted.policy = player = solving("test-0", "test-3")
    assert len(evaluate("whole")) == 4
    scripted.policy = stopping
    evaluate("cut")
    scripted.policy = player
    assert len(evaluate("cut")) == 2 and stored("cut") == stored("whole")
    assert not list(tmp_path.rglob("playing.jsonl"))


def test_check_gives_an_agent_without_samples_a_remedy_that_it_accepts(project, scripted, tiny_model):
    project.write(5)
    scripted.policy = lambda request: "green"
    checked = agentr("check", *project.given, "--model", tiny_model, "--no-train", "--json").json
    notes = " ".join(checked["notes"])
    assert checked["forecast"]["samples"] == 0 and "warm_start.data" in notes
    assert "warm_start.demonstrations" not in notes and "Tool calls" not in notes


class Overlapping(Lamp):
    def tasks(self, split):
        return ["a", "b", "c"] if split == "train" else ["c", "d"]


def test_an_evaluation_task_is_never_searched(tmp_path, scripted):
    result = agentr("build-trees", "--env", f"{__file__}:Overlapping", "--model", "m", "--out", tmp_path, *SMALL)
    assert {json.loads(path.read_text())["task"] for path in tmp_path.glob("iter-01/trees/*")} == {"a", "b"}
    assert "left out of training" in result.stderr


def test_rows_of_the_warm_starts_file_are_trained_again(tmp_path, scripted, tiny_model):
    reply = {"role": "assistant", "content": "Action: take"}
    rows = [{"messages": [{"role": "user", "content": f"Room {number}."}, reply]} for number in range(3)]
    (tmp_path / "warm.jsonl").write_text("\n".join(map(json.dumps, rows)))
    harmed_in(scripted)
    result = self_train(
        tmp_path / "run", tiny_model, *sets(warm_start__data=tmp_path / "warm.jsonl"), "--json", iters=1
    )
    assert result.json["iterations"][1]["earlier_rows"] == 3
