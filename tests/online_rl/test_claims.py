"""The script that measures the papers' claims runs each recipe, here with a tiny random model."""

import json

import pytest

from agentr.config import load_settings
from scripts.benchmarks.rl_claims import measure
from tests.support import ROOT

SMALL = {
    "rl": {"steps": 1, "groups": 1, "group_size": 2, "validate_every": 1, "validation_tasks": 1},
    "warm_start": {"demonstrations": 1, "epochs": 1},
    "sampling.max_tokens": 2,
    "eval.tasks": 2,
    "engine.cache_gb": 0.01,
}


@pytest.mark.parametrize(
    ("claim", "arms"),
    [
        ("starpo-s", ["start", "starpo", "starpo-s"]),
        ("mt-grpo", ["start", "outcome-only", "merged", "mt-grpo"]),
        ("multi-hop", ["one-retrieval", "start", "multi-hop"]),
    ],
)
def test_a_claims_arms_are_run_compared_and_drawn(claim, arms, tiny_model, tmp_path):
    result = measure(claim, [0], tmp_path, SMALL | {"model": tiny_model})
    assert list(result["arms"]) == arms and json.loads((tmp_path / "claim.json").read_text()) == result
    assert [(each["arm"], each["baseline"]) for each in result["differences"]] == [(claim, arm) for arm in arms[:-1]]
    assert [each["step"] for each in result["arms"][claim]["seeds"][0]["validations"]] == [0, 1]
    stored = {
        arm: json.loads((tmp_path / f"{arm}-seed0/iter-01/train.json").read_text()) for arm in arms if arm != "start"
    }
    assert len({each["algorithm"] for each in stored.values()}) == (1 if claim == "multi-hop" else 2)
    assert (tmp_path / "curves.html").read_text().count("<svg viewBox") == 2


def test_rl_alone_has_the_warm_start_of_the_arms_with_revisions():
    assert load_settings(ROOT / "configs/rl-textcraft-cpu.toml").warm_start == load_settings("quickstart").warm_start


def test_rl_alone_gets_as_many_replies_as_the_search_and_the_rl_after_it(tiny_model, tmp_path):
    given = SMALL | {"model": tiny_model, "env": "tests.online_rl.test_rl:Doors", "iters": 1, "tasks": 1}
    given |= {"warm_start": {"demonstrations": 4, "epochs": 40, "batch_rows": 4, "learning_rate": 1e-2}}
    given |= {"search": {"simulations": 1, "width": 4, "rollouts": 1}, "splice.judge": "value", "splice.alpha": 0.5}
    given |= {"sampling.max_tokens": 6, "rl.group_size": 4, "rl.validate_every": 0, "eval.recovery": False}
    given |= {"train.learning_rate": 1e-2, "sampling.temperature": 0.8}  # or the tiny model finds no good path
    result = measure("revisions-then-rl", [0], tmp_path, given)
    arms = result["arms"]
    assert result["tasks"] == SMALL["eval.tasks"]
    assert list(arms) == ["revisions", "rl-alone", "revisions-then-rl"] and arms["rl-alone"]["steps"] > 1
    assert arms["rl-alone"]["seeds"][0]["replies"] >= arms["revisions-then-rl"]["seeds"][0]["replies"] > 8
