import json

import numpy as np
import pytest

from agentr.commands.arms import arm_settings
from agentr.config import load_settings
from agentr.evaluation.differences import bootstrap_interval, compare_arms
from agentr.store.trees import load_tree
from tests.commands.test_commands import SMALL, TRAINING, forbid_models
from tests.support import VAULT, agentr, rows_of, sets


def compare(out, model, *more):
    given = ("--env", VAULT, "--model", model, "--tasks", 3, "--out", out, "--json", *SMALL, *TRAINING)
    return agentr("compare", *given, *sets(train__batch_rows=4), *more)


def test_arms_share_their_start_and_their_budget_and_a_finished_comparison_loads_nothing(
    scripted, tiny_model, tmp_path, monkeypatch
):
    result = compare(tmp_path, tiny_model, "--iters", 2, "--seeds", 1)
    assert result.exit_code == 0, result.stderr
    arms = result.json["arms"]
    assert list(arms) == ["start", "good-only", "direct-revision", "dpo", "agent-r"]
    assert len({arm["steps"] for name, arm in arms.items() if name != "start"}) == 1 and arms["start"]["rows"] == 0
    kinds, rows = {}, set()
    for name in list(arms)[1:]:
        run = tmp_path / "seed-0" / name
        samples = rows_of(run / "iter-01/samples.jsonl") + rows_of(run / "iter-02/samples.jsonl")
        kinds[name] = {(row["kind"], row["judge"]) for row in samples} - {("good", None)}
        rows.add(json.loads((run / "iter-02/train.json").read_text())["rows"])
        assert any(adapter == run / "iter-01/adapter" for adapter in scripted.adapters)
    assert (kinds["good-only"], kinds["agent-r"]) == (set(), {("revision", "measured"), ("correction", "measured")})
    assert len(rows) == 1
    assert kinds["direct-revision"] == {("revision", "end")}
    assert json.loads((tmp_path / "seed-0/dpo/iter-01/train.json").read_text())["objective"] == "dpo"
    searched = [r for r, a in zip(scripted.requests, scripted.adapters, strict=True) if a is None and r.temperature]
    assert len(searched) == rows_of(tmp_path / "seed-0/start/metrics.jsonl")[1]["model_calls"]  # once, not five times
    forbid_models(monkeypatch)
    assert compare(tmp_path, tiny_model, "--iters", 2, "--seeds", 1).json == result.json
    assert "budget is now 5" in compare(tmp_path, tiny_model, "--iters", 2, "--seeds", 1, *sets(compare__rows=5)).stderr
    assert agentr("report", tmp_path).exit_code == 0


def test_arms_take_as_many_steps_under_the_default_batch(scripted, tiny_model, tmp_path):
    arms = ("--arms", "agent-r,imitation,good-only", *sets(train__batch_rows="none"))
    result = compare(tmp_path, tiny_model, "--iters", 1, "--seeds", 1, *arms)
    assert result.exit_code == 0, result.stderr
    assert len({arm["steps"] for arm in result.json["arms"].values()}) == 1


def test_imitation_and_a_baseline_get_the_methods_trained_tokens(scripted, tiny_model, tmp_path):
    arms = ("--arms", "agent-r,imitation,good-only", *sets(compare__equal="tokens"))
    result = compare(tmp_path, tiny_model, "--iters", 1, "--seeds", 1, *arms)
    assert result.exit_code == 0, result.stderr
    tokens = {name: arm["trained_tokens"] for name, arm in result.json["arms"].items()}
    assert tokens == pytest.approx(dict.fromkeys(tokens, tokens["agent-r"]), rel=0.2)
    imitation = tmp_path / "seed-0/imitation/iter-01"
    assert {row["guide"] for row in rows_of(imitation / "samples.jsonl")} == {"expert"}
    assert not list(imitation.glob("trees/*")) and agentr("report", tmp_path).exit_code == 0


def test_the_paper_arm_grows_its_own_trees_and_lets_the_actor_judge(scripted, tiny_model, tmp_path):
    result = compare(tmp_path, tiny_model, "--iters", 1, "--seeds", 1, "--arms", "agent-r,paper")
    assert result.exit_code == 0, result.stderr
    assert result.json["arms"]["paper"]["steps"] == result.json["arms"]["agent-r"]["steps"]
    found = {}
    for arm in ("agent-r", "paper"):
        folder = tmp_path / "seed-0" / arm / "iter-01"
        expanded = all(load_tree(path).root.expanded for path in folder.glob("trees/*.json"))
        found[arm] = expanded, {row["judge"] for row in rows_of(folder / "samples.jsonl")} - {None}
    assert found == {"agent-r": (False, {"measured"}), "paper": (True, {"actor"})}


def test_only_the_guided_arm_has_a_guide():
    settings = load_settings(overrides={"guide.source": "teacher", "compare.arms": ["agent-r", "dpo", "guided"]})
    sources = {name: own.guide.source for name, own in arm_settings(settings).items()}
    assert sources == {"start": "none", "agent-r": "none", "dpo": "none", "guided": "teacher"}
    found = compare_arms({name: seeds_of([[1, 0]]) for name in ("dpo", "agent-r", "guided")})
    pairs = [(each["arm"], each["baseline"]) for each in found["differences"]]
    assert pairs == [("agent-r", "dpo"), ("guided", "dpo"), ("guided", "agent-r")]


def test_an_arm_of_your_own_over_two_seeds(scripted, tiny_model, tmp_path):
    own = sets(compare__settings__valued__splice__judge="value", compare__rows=6)
    result = compare(tmp_path, tiny_model, "--iters", 1, "--seeds", 2, "--seed", 4, "--arms", "Start, valued", *own)
    assert [seed["run"] for seed in result.json["arms"]["valued"]["seeds"]] == ["seed-4/valued", "seed-5/valued"]
    assert result.json["arms"]["valued"]["steps"] == 2 and "valued is within the noise" in result.json["summary"][0]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--arms", "agent-x"], "no arm agent-x"),
        (["--arms", "../up"], "compare.arms"),
        (["--iters", 0], "--iters"),
        (sets(compare__settings__dpo__search__width=9), "cannot set search.width"),
        (sets(compare__settings__dpo__train__epochs=9), "cannot set train.epochs"),
        (sets(compare__settings__dpo__train__rate=9), "Unknown setting train.rate"),
    ],
)
def test_an_unfair_or_unknown_arm_is_refused_at_once(arguments, named, tmp_path, monkeypatch):
    forbid_models(monkeypatch)
    result = compare(tmp_path / "out", "m", *arguments)
    assert result.exit_code == 2 and named in result.stderr and not (tmp_path / "out").exists()


def seeds_of(table):
    return [
        {"seed": seed, "rows": 1, "steps": 1, "run": "", "episodes": [
            {"env": "e", "task": str(task), "plain": {"outcome": float(won)}, "planted": None}
            for task, won in enumerate(row)
        ]}
        for seed, row in enumerate(table)
    ]  # fmt: skip


def test_pairing_finds_a_small_steady_lead_but_not_one_lucky_seed():
    base = np.tile(np.arange(100) < 50, (3, 1))
    steady, lucky = np.tile(np.arange(100) < 58, (3, 1)), np.array([np.arange(100) < n for n in (90, 42, 42)])
    found = compare_arms({"good-only": seeds_of(base), "agent-r": seeds_of(steady)})
    assert found["arms"]["agent-r"]["interval"][0] < found["arms"]["good-only"]["interval"][1]
    assert found["summary"] == ["In score, agent-r is above good-only (+8 points)."]
    assert found["arms"]["agent-r"]["recovery"] is None
    found = compare_arms({"good-only": seeds_of(base), "agent-r": seeds_of(lucky)})
    assert found["summary"] == ["In score, agent-r is within the noise of good-only (+8 points)."]


def test_three_wins_are_no_certainty():
    assert compare_arms({"start": seeds_of([[1, 1, 1]])})["arms"]["start"]["interval"][0] < 0.5


def test_four_tasks_are_no_proof_and_more_seeds_are_no_more_tasks():
    base, better = [np.arange(24) < 4], [np.arange(24) < 8]
    once = compare_arms({"good-only": seeds_of(base), "agent-r": seeds_of(better)})
    assert not once["differences"][0]["exceeds_noise"]  # a sign test gives p = 0.125
    assert compare_arms({"start": seeds_of([[1, 1, 1]] * 9)})["arms"]["start"]["interval"][0] < 0.5


def test_the_interval_covers_the_truth():
    rng = np.random.default_rng(1)
    tables = (rng.normal(size=(1, 40)) + rng.normal(size=(3, 40)) for _ in range(60))
    assert np.mean([low < 0 < high for low, high in map(bootstrap_interval, tables)]) >= 0.9
