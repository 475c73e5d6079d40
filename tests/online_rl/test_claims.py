"""The script that measures the papers' claims runs each recipe, here with a tiny random model."""

import json

import pytest

from scripts.rl_claims import measure

SMALL = {
    "rl": {"steps": 1, "groups": 1, "group_size": 2, "validation_tasks": 1},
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
    assert (tmp_path / "curves.html").read_text().count("<svg viewBox") == 2
