import pytest

from tests.support import VAULT, agentr, choosing, sets


@pytest.mark.parametrize(
    ("world", "named"),
    [
        ("GlobalRandom", "global random generator"),
        ("SeedsGlobalRandom", "global random generator"),
        ("IteratesSet", "iterates over a set"),
        ("SharedState", "interleaved episodes affect each other"),
        ("PaysTooMuch", "outside reward_range"),
        ("Leaky", "test task '90' plays just like train task '4'"),
    ],
)
def test_each_fault_is_named_with_a_remedy(world, named):
    result = agentr("check", "--env", f"tests.worlds:{world}", "--json")
    assert result.exit_code == 1 and not result.json["ok"]
    assert any(named in found["problem"] and found["remedy"] for found in result.json["problems"])


@pytest.mark.parametrize("env", [VAULT, "tests.worlds:Coin", "textcraft"])
def test_a_sound_environment_passes(env):
    result = agentr("check", "--env", env, "--json")
    assert (result.exit_code, result.json["problems"], len(result.json["passed"])) == (0, [], 3)


def test_the_forecast_is_near_the_real_search(scripted, tiny_model, tmp_path):
    given = ("--env", VAULT, "--model", tiny_model, "--tasks", 20, "--json", *sets(search__depth=6, iters=1))
    checked = agentr("check", *given).json
    real = agentr("build-trees", *given, "--out", tmp_path).json
    assert checked["ok"] and any(line.startswith("chat template") for line in checked["passed"])
    assert 0.6 < checked["forecast"]["model_calls"] / real["model_calls"] < 1.6
    assert checked["forecast"]["samples"] > 20


def test_replies_that_do_not_parse_are_a_problem(scripted, tiny_model):
    scripted.policy = lambda request: choosing("unlock")(request) if request.seed % 2 else "Sure, I can help!"
    result = agentr("check", "--env", VAULT, "--model", tiny_model, *sets(search__depth=3))
    assert result.exit_code == 1 and "replies hold an action" in result.stdout and "warm start" in result.stdout
