"""Validation chooses the adapter that a run goes on from, and its tasks are never trained on."""

import json
import shutil
from dataclasses import replace

import pytest

from agentr.files import json_line
from agentr.stages.earlier_rows import earlier_good_rows
from agentr.stages.values import Samples
from agentr.store.run import Run
from agentr.store.samples import read_samples
from agentr.training.trainer import Trainer
from tests.support import ROOT, VAULT, agentr, choosing, rows_of, sets
from tests.worlds import Lamp

SMALL = sets(
    search__simulations=2, search__rollouts=3, search__depth=4, splice__max_pairs=2, splice__max_good=1,
    splice__judge="end", train__epochs=1, train__rank=2, eval__tasks=2, eval__max_turns=4,
)  # fmt: skip
SEARCHER = choosing("take", "take", "strike", "strike", "burn")


class Rooms(Lamp):
    """It has no validation split, and answers every other name with its test tasks."""

    def tasks(self, split):
        return [f"train-{number}" for number in range(20)] if split == "train" else ["test-0", "test-1"]

    def demonstration(self):
        return ["take", "strike"]


class Few(Rooms):
    def tasks(self, split):
        return super().tasks(split)[:5]


class Split(Rooms):
    tasks = Lamp.tasks


def harmed_in(scripted, *harmful):
    """An actor that searches by chance, and in evaluation wins unless it has one of these iterations' adapters."""

    def policy(request):
        if request.temperature:
            return SEARCHER(request)
        if (scripted.adapter.parent.name if scripted.adapter else None) in harmful:
            return "Action: jump"
        return "Action: strike" if any("You take" in each.content for each in request.messages) else "Action: take"

    scripted.policy = policy


def self_train(run, model, *more, env="Split", iters=2):
    given = ("--env", f"{__file__}:{env}", "--model", model, "--out", run, "--iters", iters)
    return agentr("self-train", *given, *SMALL, "--tasks", 3, *more)


def rooms_seen(requests):
    return {request.messages[1].content.removeprefix("A dark room, ").rstrip(".") for request in requests}


def test_a_run_that_gains_nothing_says_so(tmp_path, scripted, tiny_model):
    warm = sets(warm_start__demonstrations=4)
    harmed_in(scripted, "iter-00", "iter-01")
    assert "No iteration raised" in self_train(tmp_path, tiny_model, *warm, iters=1).stdout
    assert "No iteration raised" not in self_train(tmp_path, tiny_model, *warm, iters=2).stdout


def test_an_iteration_that_does_harm_is_named_and_the_next_starts_from_the_best(tmp_path, scripted, tiny_model):
    run, warm = tmp_path / "run", sets(warm_start__demonstrations=4)
    harmed_in(scripted, "iter-01", "iter-03")
    result = self_train(run, tiny_model, *warm, "--json", iters=3)
    rows = result.json["iterations"]
    assert [row["validation"]["score"] for row in rows] == [1, 0, 1, 0]
    assert [row["started_from"] for row in rows] == [None, 0, 0, 2]
    assert [bool(row["harm"]) for row in rows] == [False, True, False, True]
    assert (result.json["best"], result.json["best_adapter"]) == (2, str(run / "iter-02/adapter"))
    searched = [a.parent.name for a, r in zip(scripted.adapters, scripted.requests, strict=True) if r.temperature]
    assert list(dict.fromkeys(searched)) == ["iter-00", "iter-02"]
    assert (
        rows[1]["earlier_rows"] > 0
        and rows[1]["rows"] == len(rows_of(run / "iter-01/samples.jsonl")) + rows[1]["earlier_rows"]
    )

    played = len(scripted.requests)
    summary = self_train(run, tiny_model, *warm, iters=3).stdout
    assert "Iteration 1 fell behind" in summary and summary.endswith(f"Adapter: {run}/iter-02/adapter\n")
    assert len(scripted.requests) == played
    report = agentr("report", run, "--json").json
    page = (run / "report.html").read_text()
    assert "Iteration 3 fell behind" in report["notes"][1] and "Best on validation" in page and 'id="rl"' not in page

    assert agentr("eval", "--adapter", run, "--json").json["score"] == 1
    for choice, score in (("BEST", 1), ("last", 0), (1, 0)):
        assert agentr("eval", "--adapter", run, "--iteration", choice, "--json").json["score"] == score
    assert "Choose 0, 1, 2, 3, best or last" in agentr("eval", "--adapter", run, "--iteration", 7).stderr
    export = ("export", run, "--format", "adapter", "--to", tmp_path / "out", "--json")
    assert agentr(*export, "--iteration", "best").json["iteration"] == 2
    assert agentr(*export).json["iteration"] == 2 and agentr(*export, "--iteration", "last").json["iteration"] == 3
    assert (result.json["adapter"], result.json["last_adapter"]) == tuple(f"{run}/iter-0{n}/adapter" for n in (2, 3))

    copied = agentr("train", run, "--iteration", 2, "--out", tmp_path / "copy", "--json").json
    assert [path.parent.name for path in sorted(tmp_path.glob("copy/*/adapter"))] == ["iter-00", "iter-02"]
    assert copied["earlier_rows"] == rows[2]["earlier_rows"] and copied["loss"] == pytest.approx(rows[2]["loss"])


def test_the_starting_model_may_be_the_best(tmp_path, scripted, tiny_model):
    harmed_in(scripted, "iter-01")
    assert "Keep using that" in self_train(tmp_path / "run", tiny_model, iters=1).stdout
    for best in ((), ("--iteration", "best")):
        assert agentr("eval", "--adapter", tmp_path / "run", *best, "--json").json["score"] == 1
        refused = agentr("export", tmp_path / "run", "--format", "adapter", *best, "--to", tmp_path / "x")
        assert refused.exit_code == 2 and "started from" in refused.stderr and not (tmp_path / "x").exists()
    assert (
        agentr("eval", "--adapter", tmp_path / "run", "--against", tmp_path / "run", "--json").json["difference"] == 0
    )


@pytest.mark.parametrize("began_with", [None, "iter-01"])
def test_a_run_keeps_the_adapter_that_it_began_with(began_with, tmp_path, scripted, tiny_model):
    def adapters_of_a_later_run():
        scripted.adapters.clear()
        for stored in tmp_path.glob("later/iter-00/eval.json"):
            stored.unlink()
        assert self_train(tmp_path / "later", tiny_model, "--adapter", tmp_path / "run", iters=0).exit_code == 0
        return {adapter and adapter.parent.name for adapter in scripted.adapters}

    harmed_in(scripted, "iter-01" if began_with is None else None)
    self_train(tmp_path / "run", tiny_model, iters=1)
    assert adapters_of_a_later_run() == {began_with}
    assert self_train(tmp_path / "run", tiny_model, "--json", iters=2).json["best"] == 2
    assert adapters_of_a_later_run() == {began_with}


def test_validation_plays_only_what_choosing_needs(tmp_path, scripted):
    harmed_in(scripted, None)
    row = self_train(tmp_path / "a", "m", *sets(eval__validation_tasks=3, eval__search="true"), "--json", iters=0)
    episodes = json.loads((tmp_path / "a/iter-00/validation.json").read_text())["episodes"]
    assert row.json["iterations"][0]["validation"]["tasks"] == len(episodes) == 3
    assert sum("validation" in request.messages[1].content for request in scripted.requests) == 2 * 3

    scripted.requests.clear()
    once = self_train(tmp_path / "b", "m", *sets(eval__split="validation"), "--json", iters=0)
    assert len(scripted.requests) == 2 * 2 and once.json["best"] == 0


@pytest.mark.parametrize("listed", [False, True])
def test_validation_tasks_are_never_searched_or_demonstrated(listed, tmp_path, scripted, tiny_model):
    (tmp_path / "tasks.txt").write_text("\n".join(Rooms().tasks("train")))
    harmed_in(scripted)
    more = ("--tasks", tmp_path / "tasks.txt" if listed else 20, *sets(warm_start__demonstrations=20))
    result = self_train(tmp_path / "run", tiny_model, *more, *sets(search__simulations=1), env="Rooms", iters=1)
    validated = {
        each["task"] for each in json.loads((tmp_path / "run/iter-01/validation.json").read_text())["episodes"]
    }
    trained = {row["task"] for path in tmp_path.glob("run/*/samples.jsonl") for row in rows_of(path)}
    trained |= rooms_seen(request for request in scripted.requests if request.temperature)
    assert (len(validated), len(trained), len(validated | trained)) == (4, 16, 20)
    assert ("4 are validation tasks" in result.stderr) == listed


def test_a_file_of_a_few_tasks_is_trained_whole(tmp_path, scripted):
    (tmp_path / "tasks.txt").write_text("\n".join(Rooms().tasks("train")[:16]))
    given = ("--env", f"{__file__}:Rooms", "--model", "m", "--tasks", tmp_path / "tasks.txt", *SMALL, "--json")
    assert agentr("build-trees", *given, "--out", tmp_path / "run").json["trees"] == 16


def test_rl_never_trains_on_its_validation_tasks(tmp_path, tiny_model):
    (tmp_path / "tasks.txt").write_text("\n".join(Few().tasks("train")))
    small = sets(rl__validate_every=1, rl__group_size=2, rl__groups=1, rl__max_turns=1, sampling__max_tokens=2)
    small += sets(eval__validate="false", eval__max_turns=1, warm_start__demonstrations=5, train__rank=2)
    given = ("--env", f"{__file__}:Few", "--model", tiny_model, "--tasks", tmp_path / "tasks.txt", "--steps", 1)
    result = agentr("rl", *given, "--out", tmp_path / "run", *small)
    assert "1 are validation tasks" in result.stderr and len(rows_of(tmp_path / "run/iter-00/samples.jsonl")) == 4


def test_too_few_tasks_to_validate_is_said(tmp_path, scripted, tiny_model):
    harmed_in(scripted)
    result = self_train(tmp_path, tiny_model, "--tasks", 5, "--json", env="Few", iters=1)
    assert "too few tasks to validate" in result.stderr and result.json["iterations"][1]["trees"] == 5
    assert result.json["best"] is None and result.json["iterations"][1]["validation"] is None
    assert "was not validated, so its newest" in agentr("eval", "--adapter", tmp_path).stderr
    assert "has no best iteration" in agentr("eval", "--adapter", tmp_path, "--iteration", "best").stderr


def test_a_run_of_the_first_release_goes_on_without_validation(tmp_path, scripted, tiny_model):
    run = Run(shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run"))
    run.config.write_text(run.config.read_text().replace('"tiny-model"', json.dumps(tiny_model)))
    harmed_in(scripted)
    given = ("--config", ROOT / "tests/fixtures/run-format-1.toml", "--model", tiny_model, "--out", run.folder)
    for _ in range(2):  # the second time, its record is of today's format
        result = agentr("self-train", *given, "--iters", 2, "--json").json
        assert result["best"] is None and result["iterations"][2]["earlier_rows"] > 0  # as in a new run
    assert not any(room.startswith("validation") for room in rooms_seen(scripted.requests))


def test_validation_cannot_be_turned_off_once_tasks_were_held_out(tmp_path, scripted):
    given = ("build-trees", "--env", VAULT, "--model", "m", "--tasks", 1, "--out", tmp_path, *SMALL)
    agentr(*given)
    assert "made with eval.validate = True" in agentr(*given, *sets(eval__validate="false")).stderr


@pytest.mark.parametrize("thought", ["", "Thought: A revision may show this step without me.\n"])
def test_earlier_rows_favour_the_environment_that_has_fewest_and_train_no_blamed_step(thought, tmp_path):
    rows = list(read_samples(ROOT / "data/sample-run/iter-01/samples.jsonl"))
    good = [replace(row, iteration=0) for row in rows if row.kind == "good"]
    revision = next(row for row in rows if row.kind == "revision")
    mistake = revision.conversation.before(2 + 2 * revision.cut - 2)
    step = revision.conversation.messages[len(mistake.messages)]
    mistake = mistake.followed_by(step._replace(content=thought + step.content, loss=True))
    blamed = replace(good[0], task=revision.task, conversation=mistake)
    run = Run(tmp_path)
    for number, own in enumerate(([*good, blamed, *(replace(row, env="shop") for row in good)], [revision] * 3)):
        run.iteration(number).folder.mkdir()
        run.iteration(number).samples.write_bytes(b"".join(json_line(row.as_row()) for row in own))

    def drawn(count):
        return earlier_good_rows(Samples(run.iteration(1), alpha=0.5), count, seed=0)

    assert [row.env for row in drawn(3)] == ["shop"] * 3
    assert len(drawn(100)) == 2 * len(good) and drawn(0) == []
    assert mistake.messages not in [row.conversation.messages for row in drawn(100)]


@pytest.mark.parametrize(("own", "peak"), [(None, 1e-4), (3e-3, 3e-3)])
def test_the_warm_start_may_have_a_learning_rate_of_its_own(own, peak, tmp_path, scripted, tiny_model, monkeypatch):
    rates, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self, rate: rates.append(rate) or update(self, rate))
    harmed_in(scripted)
    warm = sets(warm_start__demonstrations=4, warm_start__epochs=1, train__learning_rate=1e-4)
    warm += sets(warm_start__batch_rows=4, train__batch_rows=64)
    self_train(tmp_path / "run", tiny_model, *warm, *(sets(warm_start__learning_rate=own) if own else ()), iters=1)
    assert rates == [peak, 1e-4]


def test_the_tasks_to_search_may_change_until_a_tree_is_stored(tmp_path, scripted, tiny_model):
    run, warm = tmp_path / "run", sets(warm_start__demonstrations=4)
    harmed_in(scripted)
    self_train(run, tiny_model, *warm, iters=0)
    assert self_train(run, tiny_model, *warm, "--tasks", 2, "--json", iters=1).json["iterations"][1]["trees"] == 2
    assert "made with tasks = 2, not 3" in self_train(run, tiny_model, *warm, iters=1).stderr


def test_the_tasks_to_evaluate_may_change_until_an_evaluation_is_stored(tmp_path, scripted, tiny_model):
    run, warm = tmp_path / "run", sets(warm_start__demonstrations=4)
    harmed_in(scripted)
    self_train(run, tiny_model, *warm, iters=0)
    fewer = (*warm, *sets(eval__tasks=1), "--json")
    assert "made with eval.tasks = 2, not 1" in self_train(run, tiny_model, *fewer, iters=0).stderr
    for stored in (Run(run).iteration(0).evaluation, Run(run).iteration(0).validation, run / "failures.json"):
        stored.unlink()
    assert self_train(run, tiny_model, *fewer, iters=0).json["iterations"][0]["tasks"] == 1
