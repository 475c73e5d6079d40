"""`--minutes`, on a clock that only requests and trained rows move."""

import json
import time
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from agentr.store.results import TrainResult, write_result
from agentr.store.run import Run
from tests.support import agentr, choosing, sets
from tests.worlds import Lamp

CALL, ROW = 0.05, 0.5  # seconds


class ManyLamps(Lamp):
    max_turns = 8

    def tasks(self, split):
        return [f"{split}-{number}" for number in range({"train": 400, "test": 200}.get(split, 0))]


@pytest.fixture
def clock(monkeypatch, scripted):
    clock = SimpleNamespace(now=0.0, row=ROW, rows=[])
    fake = SimpleNamespace(monotonic=lambda: clock.now, time=time.time)
    for module in (
        "loop",
        *(f"stages.{name}" for name in ("plan", "schedule", "pilot", "search", "splice", "evaluate")),
    ):
        monkeypatch.setattr(f"agentr.{module}.time", fake)

    def player(request):
        clock.now += CALL
        return choosing("take", "take", "strike", "strike", "burn", "jump")(request)

    async def train_adapter(actor, data, spec, folder, rows=None, steps=None):
        offered = len(list(data.items))
        clock.rows.append((offered, rows))
        seconds = (rows or offered) * clock.row
        clock.now += seconds
        figures = {"trained_tokens": 1, "loss": 1, "first_loss": 1, "steps": 1, "row_tokens": 1, "computed_tokens": 1}
        sources = {"agent": offered, "general": 0}
        result = TrainResult(
            rows=rows or offered,
            epochs=1,
            packed=True,
            seconds=seconds,
            objective="sft",
            sources=sources,
            dropped={},
            **figures,
        )
        folder.adapter.mkdir()
        save_file({"weight": np.full(1, folder.number)}, folder.adapter / "adapter_model.safetensors")
        write_result(folder.train_report, result)
        folder.run.record_metrics(folder.number, "train", {"seconds": seconds})

    scripted.policy = player
    monkeypatch.setattr("agentr.stages.train.train_adapter", train_adapter)
    return clock


def self_train(folder, *arguments):
    given = ("--env", f"{__file__}:ManyLamps", "--model", "m", "--out", folder, *sets(train__epochs=1, search__depth=6))
    result = agentr("self-train", *given, "--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return result


@pytest.mark.parametrize("minutes", [3, 20])
def test_a_run_uses_most_of_its_minutes_and_keeps_to_them(minutes, clock, tmp_path):
    result = self_train(tmp_path, "--minutes", minutes)
    assert 0.7 * minutes < clock.now / 60 < 1.1 * minutes
    assert f"Plan for {minutes} minutes" in result.stderr
    plan, run = result.json["plan"], Run(tmp_path)
    counts = [count for count in plan["tasks"] if count]
    searched = [{path.name for path in run.iteration(n + 1).tree_paths()} for n in range(len(counts))]
    assert list(map(len, searched)) == counts and len(set().union(*searched)) == sum(counts)
    assert {row["tasks"] for row in result.json["iterations"]} == {plan["eval_tasks"]}


def test_resuming_keeps_the_plan_and_more_minutes_go_to_further_iterations(clock, tmp_path, scripted):
    first = self_train(tmp_path, "--minutes", 3, "--iters", 1).json
    asked, stored = len(scripted.requests), (tmp_path / "plan.json").read_text()
    assert self_train(tmp_path, "--iters", 1).json == first
    assert len(scripted.requests) == asked and (tmp_path / "plan.json").read_text() == stored
    longer = self_train(tmp_path, "--minutes", 8, "--iters", 2).json
    assert longer["iterations"][:2] == first["iterations"] and longer["plan"]["tasks"][0] == first["plan"]["tasks"][0]
    assert len(longer["iterations"]) == 3 and clock.now < 8.8 * 60


def test_training_that_would_overrun_is_cut_to_the_rows_that_fit(clock, tmp_path):
    self_train(tmp_path, "--minutes", 3, "--iters", 1)
    stored = json.loads((tmp_path / "plan.json").read_text())
    stored |= {"minutes": 4.0, "iterations": 2, "tasks": [*stored["tasks"], 100]}
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    self_train(tmp_path, "--iters", 2)
    offered, trained = clock.rows[-1]
    assert trained and trained < offered


def test_without_a_budget_the_forecast_names_the_flag_and_is_near_the_truth(clock, tmp_path):
    said = self_train(tmp_path, "--iters", 2, "--tasks", 50, *sets(eval__tasks=60)).stderr
    (line,) = (line for line in said.splitlines() if line.startswith("Forecast"))
    assert "--minutes N" in line and said.index(line) < said.index("Iteration 0")
    assert 0.5 < int(line.partition("roughly ")[2].split()[0]) / (clock.now / 60) < 2
    assert not (tmp_path / "plan.json").exists()
