import json

import pytest

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.chat.verdicts import QUESTION
from agentr.evaluation.measures import TaskResult, longest_loop, reactions, summarise
from agentr.store.failures import load_failures
from agentr.trajectory import Start, Trajectory
from agentr.types import Task
from tests.commands.test_commands import PAPER, SMALL, build, self_train
from tests.samplers.fake_server import FakeServer, chat
from tests.support import VAULT, agentr, in_background, rows_of, sets, vault_player


def played(kinds, outcome=0.0, given=0, tokens=10):
    task = Task("e", "t")
    turns = tuple(Turn("", kind, "", valid=kind != "refused", reflection=kind == "reflection") for kind in kinds)
    trajectory = Trajectory(task, 0, Conversation(()), turns, outcome, given=given, measures={"f1": outcome})
    reacted = list(reactions(trajectory, [kind == "wrong" for kind in kinds]))
    return TaskResult(task, {Start.PLAIN: trajectory}, reacted, tokens)


def reflection_rates(results):
    scores = summarise(results)
    return scores.reflects_after_wrong, scores.reflects_after_right


def test_loops():
    assert [longest_loop(list("ABABABC"), n) for n in (1, 2, 3, 7, 8)] == [1, 3, 1, 1, 0]
    assert longest_loop(["Go  Up", "go up", None, None, None], 1) == 3


def test_reflections_count_only_where_the_next_turn_is_the_actors_own():
    episodes = [
        played(["refused", "wrong", "reflection", "right", "right"], given=2),
        played(["right", "reflection", "refused", "refused"]),
    ]
    assert reflection_rates(episodes) == (0.5, 0.5)
    assert reflection_rates([played(["right"])]) == (None, None)


def test_behaviour():
    found = summarise([played(["right"], 1.0), played(["refused"] * 3, tokens=30)])
    assert (found.invalid_share, found.tokens_per_solved, found.measures) == (0.75, 40, {"f1": 0.5})
    assert found.loops == [3, 1, 1, 0, 0]


def test_every_iteration_goes_on_from_the_starting_actors_failures(scripted, tiny_model, tmp_path):
    def learner(request):
        dances = scripted.adapter is None and request.temperature == 0 and QUESTION not in request.messages[-1].content
        return "Thought: why not\nAction: dance" if dances else vault_player(request)

    scripted.policy = learner
    result = self_train(tmp_path, tiny_model, *sets(eval__max_turns=12))
    first, _, last = result.json["iterations"]
    assert (first["revision_from_failure"], first["invalid_share"], first["loops"][0]) == (0, 1, 12)
    assert last["revision_from_failure"] > 0 and last["revision_length"]["from_start"] >= 1
    prefixes = {task.id: prefix.turns for task, prefix in load_failures(tmp_path / "failures.json").items()}
    assert len(prefixes) == 3 and len({len(turns) for turns in prefixes.values()}) > 1
    for episode in json.loads((tmp_path / "iter-02/eval.json").read_text())["episodes"]:
        assert episode["from_failure"]["actions"][: len(prefixes[episode["task"]])] == ["dance"] * len(
            prefixes[episode["task"]]
        )
    trained = [r for r, adapter in zip(scripted.requests, scripted.adapters, strict=True) if adapter]
    assert any("why not" in message.content for request in trained for message in request.messages)
    again = agentr("eval", "--adapter", tmp_path, "--json")
    assert again.json["revision_from_failure"] == last["revision_from_failure"]
    assert scripted.adapters[-1] is not None and (tmp_path / "iter-01/audit.json").exists()


def test_failures_that_no_longer_replay_are_counted(scripted, tmp_path):
    scripted.policy = lambda _: "Action: dance"
    given = ("eval", "--env", VAULT, "--model", "m", "--tasks", 2, "--json", *sets(eval__max_turns=2))
    assert agentr(*given, "--out", tmp_path).json["revision_from_failure_tasks"] == 2
    stored = json.loads((tmp_path / "failures.json").read_text())
    next(iter(stored["prefixes"]["vault"].values()))["turns"][0]["observation"] = "another world"
    (tmp_path / "failures.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    result = agentr(*given, *sets(eval__failures=tmp_path / "failures.json"))
    assert result.json["revision_from_failure_tasks"] == 1 and "1 stored failures" in result.stderr
    assert agentr(*given, *sets(eval__failures=tmp_path / "eval.json")).exit_code == 2


def test_search_at_test_time_is_reported_apart(scripted):
    given = ("eval", "--env", VAULT, "--model", "m", "--tasks", 8, "--json", *SMALL, *sets(eval__max_turns=3))
    plain, searched = agentr(*given).json, agentr(*given, *sets(eval__search="true")).json
    assert plain["search"] is None and searched["search"]["score"] > searched["score"] == plain["score"]
    assert searched["search"]["model_calls"] > 0 and searched["model_calls"] == plain["model_calls"]


@pytest.mark.parametrize("fallback", ["last", "value", "drop"])
def test_where_the_judge_finds_nothing(fallback, scripted, tmp_path):
    build(tmp_path, *PAPER)
    scripted.policy = lambda _: "Judgement: Good"
    report = agentr("splice", tmp_path, "--json", *sets(splice__fallback=fallback)).json
    assert report["cuts_found"] == 0 and (report["cuts_by_value"] > 0) == (fallback == "value")
    assert (report["revision"] == 0) == ("no_error_found" in report["dropped"]) == (fallback == "drop")


def test_another_model_judges(scripted, tmp_path, monkeypatch):
    build(tmp_path, *PAPER)
    monkeypatch.undo()

    with in_background(FakeServer(chat("It is wrong.\nJudgement: Bad"))) as server:
        given = sets(splice__judge_model="big", judge__backend="openai", judge__server=server.url)
        report = agentr("splice", tmp_path, "--json", *given).json
    assert report["verdicts"] == {"bad": report["judge_calls"]} and report["revision_length"]["from_fork"] == 1
    assert all(row["cut_found"] for row in rows_of(tmp_path / "iter-01/samples.jsonl") if row["kind"] == "revision")
    assert "judge.server" in agentr("splice", tmp_path, *sets(splice__judge_model="big", judge__server="[]")).stderr
