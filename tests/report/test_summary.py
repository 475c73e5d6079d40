"""The three sentences at the top."""

import json
from dataclasses import replace

import pytest

from agentr.config import load_settings
from agentr.report.contents import gather
from agentr.report.summary import summary
from agentr.stages.audit import current_audit
from agentr.store.diagnosis import read_diagnosis, read_episodes, write_diagnosis
from agentr.store.record import read_record, write_record
from tests.report import runs
from tests.support import agentr


def top(folder):
    sentences = summary(gather(folder, current_audit, 10**8))
    assert len(sentences) == 3
    return [each.lead + each.rest for each in sentences]


def scores(solved):
    """An evaluation in which these of 100 tasks were solved."""
    episodes = [
        {"env": "e", "task": str(task), "plain": {"outcome": float(task in solved), "ending": "done", "actions": []}}
        for task in range(100)
    ]
    return runs.evaluation(len(solved) / 100, episodes=episodes)


def self_trained(folder, *solved, iters=2):
    run = runs.full_run(folder)
    record = read_record(run)
    record.settings = load_settings(overrides={"iters": iters}, base=record.settings.model_dump())
    write_record(run, record)
    for number, own in enumerate(solved):
        iteration = run.iteration(number)
        runs.store(iteration.evaluation, **scores(own))
        runs.store(iteration.validation, **scores(own))
        if number:
            iteration.adapter.mkdir(exist_ok=True)
    return run


def test_the_best_adapter_is_named_and_listed_first(tmp_path):
    run = self_trained(tmp_path / "run", range(40), range(52), range(10))
    adapter, gain, status = top(run.folder)
    assert adapter.startswith(f"Use {run.iteration(1).adapter}, from iteration 1")
    assert gain.startswith("A gain of 0.12, which exceeds the noise") and "12 won and 0 lost of 100" in gain
    assert status.startswith("The run finished")
    agentr("report", run.folder)
    items = runs.items_of((run.folder / "report.html").read_text()).values()
    listed = [item["facets"]["iteration"] for item in items if item["facets"]["type"] == "tree"]
    assert listed == ["1 (best)"] * 8 + ["2 (fell behind)"] * 8


def test_the_same_gain_on_other_tasks_is_within_the_noise_and_a_stopped_run_says_so(tmp_path):
    _, gain, status = top(self_trained(tmp_path / "run", range(40), range(48, 100), range(10), iters=3).folder)
    assert gain.startswith("A change of +0.12, which is within the noise")
    assert status.startswith("The run has not finished: it got as far as evaluating iteration 2 of 3")


def test_a_run_that_only_did_harm_names_no_adapter(tmp_path):
    adapter, gain, _ = top(self_trained(tmp_path / "run", range(60), range(20), range(10)).folder)
    assert adapter.startswith("Keep the model that the run started from") and gain.startswith("A loss of 0.50")


def test_a_run_by_stages_names_the_next(tmp_path):
    adapter, gain, status = top(runs.sample_run(tmp_path / "run").folder)
    assert adapter == "There is no adapter yet." and "nothing is evaluated" in gain
    assert status.endswith("next comes agentr train.")


@pytest.mark.parametrize("evaluated, words", [(True, "The run ended early, after 40 of"), (False, "has not finished")])
def test_rl(tmp_path, evaluated, words):
    run = runs.rl_run(tmp_path / "run")
    record = read_record(run)
    record.settings = load_settings(overrides={"rl.steps": 50}, base=record.settings.model_dump())
    write_record(run, record)
    for path in ("step-000040/state.safetensors", "best-000030/adapter_config.json"):
        runs.store(run.folder / "rl" / path)
    if not evaluated:
        run.iteration(1).evaluation.unlink()
    adapter, _, status = top(run.folder)
    assert adapter.startswith(f"Use {run.folder}/rl/best-000030, from step 30") and words in status


def test_a_comparison(tmp_path):
    folder = runs.comparison(tmp_path / "compare")
    adapter, gain, status = top(folder)
    assert adapter.startswith("The arm good-only scores highest") and "-0.02, which is within the noise" in gain
    assert status.startswith("The comparison has not finished: it did 1 of")


def test_a_diagnosis_alone_and_one_that_its_budget_stopped(diagnosed, tmp_path):
    diagnosis = read_diagnosis(diagnosed)
    score, mistakes, status = top(diagnosed)
    assert score.startswith(f"clerk scores {diagnosis.score:.2f}") and diagnosis.groups[0].name in mistakes
    assert status.startswith("It finished")
    assert agentr("report", diagnosed, "--json").json["episodes"] > diagnosis.episodes  # and the better ones
    write_diagnosis(tmp_path, replace(diagnosis, finished=False), read_episodes(diagnosed, diagnosis))
    assert top(tmp_path)[2].startswith("The diagnosis has not finished")
    shown = json.loads(agentr("show", tmp_path, "--all", "--json").stdout)
    assert len(shown["transcripts"]) == shown["failed"] == diagnosis.failed
