"""`eval` keeps its transcripts and compares two actors, and a run stops at its budget."""

import json

import pytest

from agentr.samplers.base import Completion
from tests.commands.support import searching, stored
from tests.report.runs import MARKUP, items_of
from tests.support import VAULT, Scripted, agentr, rows_of, sets, vault_player

LAMP = ("--env", "tests.worlds:Lamp", *sets(eval__max_turns=3))


def solving(*rooms, otherwise="Action: look"):
    def policy(request):
        if not any(room in request.messages[1].content for room in rooms):
            return otherwise
        return "Action: strike" if any("You take" in each.content for each in request.messages) else "Action: take"

    return policy


@pytest.fixture
def models(monkeypatch):
    players = {"strong": solving("test-0", "test-1", "test-2"), "weak": solving("test-2", "test-3")}
    players["rude"] = solving("test-0", otherwise=f"{MARKUP}\x1b]0;title\x07\nAction: dance")
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, _: Scripted(players[settings.model]))


def test_every_transcript_is_stored_and_the_failures_are_shown(models, tmp_path):
    summary = agentr("eval", *LAMP, "--model", "rude", "--out", tmp_path).stdout
    assert f"agentr show {tmp_path} --failures" in summary
    rows = rows_of(tmp_path / "transcripts.jsonl")
    assert [(row["start"], row["outcome"]) for row in rows if row["task"] == "test-0"] == [("plain", 1), ("planted", 1)]
    assert len(rows) == 2 + 3 * 3 and not any(message["loss"] for row in rows for message in row["messages"])

    shown = agentr("show", tmp_path, "--limit", 2).stdout
    assert "9 of 11 episodes failed: 3 from the start" in shown and "The first 2 are shown" in shown
    assert "refused     step 1 |" in shown and "test-0" not in shown and "\\x1b]0;title" in shown
    one = agentr("show", tmp_path, "--failures", "--task", "TEST-0", "--json").json
    assert (one["failed"], [row["given"] for row in one["transcripts"]]) == (0, [0, 2])
    assert "One of its tasks is" in agentr("show", tmp_path, "--task", "nowhere").stderr

    assert agentr("report", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert "9 of 11 episodes failed" in page and "<img" not in page
    assert any(MARKUP in text for item in items_of(page).values() for text in item["texts"])


def test_a_run_keeps_the_transcripts_of_each_evaluation(models, tmp_path):
    agentr("self-train", *LAMP, "--model", "weak", "--iters", 0, "--out", tmp_path)
    assert agentr("show", tmp_path, "--failures", "--iteration", 0, "--json").json["failed"] == 6
    assert "holds no transcripts" in agentr("show", tmp_path, "--failures", "--iteration", 1).stderr
    agentr("report", tmp_path)
    assert "In the evaluation of iteration 0, 6 of 10" in (tmp_path / "report.html").read_text()


def test_two_actors_are_compared_task_by_task(models, tmp_path):
    result = agentr("eval", *LAMP, "--model", "strong", "--against", "weak", "--out", tmp_path, "--json").json
    assert (result["score"], result["against"]["score"], result["difference"]) == (0.75, 0.5, 0.25)
    assert [[each["task"] for each in result[key]] for key in ("won", "lost")] == [["test-0", "test-1"], ["test-3"]]
    assert result["difference_interval"][0] < 0 < 0.25 < result["difference_interval"][1]
    for folder in (tmp_path, tmp_path / "against"):  # both play on from the one task that the first actor failed
        rows = rows_of(folder / "transcripts.jsonl")
        assert len(rows) == 9 and [row["task"] for row in rows if row["start"] == "from_failure"] == ["test-3"]
    summary = agentr("eval", *LAMP, "--model", "weak", "--against", tmp_path).stdout
    assert "Score -0.25" in summary and "within the noise" in summary and "Lost 2: test-0, test-1." in summary
    for other, words in ((tmp_path / "nowhere", "does not exist"), (tmp_path / "eval.json", "none of these tasks")):
        refused = agentr("eval", "--env", VAULT, "--model", "weak", "--against", other)
        assert refused.exit_code == 2 and words in refused.stderr


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_another_actors_result_is_never_overwritten(models, tmp_path):
    agentr("eval", *LAMP, "--model", "weak", "--out", tmp_path / "eval")
    agentr("self-train", *LAMP, "--model", "weak", "--iters", 0, "--out", tmp_path / "run")
    before = files_of(tmp_path)
    for folder in ("eval", "run"):
        refused = agentr("eval", *LAMP, "--model", "strong", "--out", tmp_path / folder)
        assert refused.exit_code == 2 and "another --out" in refused.stderr and files_of(tmp_path) == before
    assert agentr("eval", *LAMP, "--model", "strong", "--out", tmp_path / "run/iter-00").exit_code == 2
    assert agentr("eval", *LAMP, "--model", "weak", "--out", tmp_path / "eval").exit_code == 0
    assert agentr("eval", *LAMP, "--model", "weak", "--seed", 5, "--out", tmp_path / "run").exit_code == 0
    assert before.items() - files_of(tmp_path).items() <= {
        (tmp_path / "eval/eval.json", before[tmp_path / "eval/eval.json"])
    }


def test_a_run_stops_at_its_budget_and_resumes_to_the_same_trees(tmp_path, scripted):
    scripted.policy = lambda request: Completion(vault_player(request), prompt_tokens=90, completion_tokens=10)
    scripted.jitter = True
    whole = agentr(*searching(tmp_path / "whole", tasks=2)).json["model_calls"] * 100
    scripted.requests.clear()
    for cap in (whole // 3, whole // 3, whole // 2):
        stopped = agentr(*searching(tmp_path / "run", tasks=2), *sets(budget__tokens=cap))
        assert stopped.exit_code == 1 and "higher --set budget.tokens" in stopped.stderr
        assert cap <= 100 * len(scripted.requests) < cap + 100
        assert json.loads((tmp_path / "run/tokens.json").read_text())["tokens"] == 100 * len(scripted.requests)
    assert agentr(*searching(tmp_path / "run", tasks=2), *sets(budget__tokens=3 * whole)).exit_code == 0
    assert stored(tmp_path / "run") == stored(tmp_path / "whole")
    one_more = sets(budget__tokens=100 * len(scripted.requests) + 1)
    judging = agentr("splice", tmp_path / "run", "--judge", "actor", *one_more)
    assert judging.exit_code == 1 and "budget.tokens" in judging.stderr


def test_a_server_that_counts_no_tokens_still_meets_the_budget(scripted):
    scripted.policy = lambda request: Completion("Action: look")
    result = agentr("eval", *LAMP, "--model", "m", *sets(budget__tokens=100))
    assert result.exit_code == 1 and "estimates them" in result.stderr and len(scripted.requests) < 6
