"""The bandit: its payoffs, its names, and demonstrations that favour nothing."""

from collections import Counter
from statistics import fmean

import pytest

from agentr.envs.builtin.games.bandit import Bandit
from agentr.types import Step


def pull(env, action, task="train-0", seed=0):
    env.reset(task, seed)
    return env.step(action)


def arms(env, task):
    return env.reset(task, 0).removeprefix("Arms: ").split(", ")


def test_payoffs_are_the_papers_and_success_is_the_choice_not_the_luck():
    env = Bandit()
    risky = [(pull(env, "Engineer", seed=seed).reward, env.outcome()) for seed in range(4000)]
    assert set(risky) == {(0, 1), (1, 1)}
    assert fmean(reward for reward, _ in risky) == pytest.approx(0.25, abs=0.02)
    assert {(pull(env, "Teacher", seed=seed), env.outcome()) for seed in range(50)} == {
        (Step("Teacher paid 0.15.", 0.15, True), 0)
    }


def test_the_seed_fixes_the_payoff_and_never_the_prompt():
    env = Bandit()
    assert len({env.reset("train-5", seed) for seed in range(50)}) == 1
    first, again = ([pull(env, "Engineer", seed=seed) for seed in range(50)] for _ in range(2))
    assert first == again


@pytest.mark.parametrize(
    ("options", "in_training", "in_test"),
    [
        ({}, "Engineer", "Trader"),
        ({"reverse": True}, "Teacher", "Librarian"),
        ({"test_on": "Training"}, "Engineer", "Engineer"),
        ({"safe_payoff": 0.3}, "Teacher", "Librarian"),
        ({"names": ["Phoenix", "Red Dragon"]}, "Red Dragon", "Trader"),
    ],
)
def test_which_arm_is_better(options, in_training, in_test):
    env = Bandit(**options)
    for split, better in (("train", in_training), ("validation", in_training), ("test", in_test)):
        places = Counter(arms(env, task).index(better) for task in env.tasks(split))
        assert places[0] == places[1]
        for task in env.tasks(split)[:4]:
            assert [arm for arm in arms(env, task) if pull(env, arm, task).done and env.outcome()] == [better]


def test_any_even_number_of_demonstrations_is_balanced():
    env, lead = Bandit(), Counter()
    for count, task in enumerate(env.demonstration_tasks(), 1):
        shown = arms(env, task)
        [arm] = env.demonstration()
        lead["arm"] += 1 if arm == "Engineer" else -1
        lead[tuple(shown)] += 1 if arm == shown[0] else -1
        assert count % 2 or not any(lead.values())
    assert len(lead) == 3


def test_an_unknown_arm_is_refused_and_a_second_pull_is_dropped():
    env = Bandit(format_penalty=0.5)
    assert pull(env, "Trader") == Step(
        "Unknown action. Use Engineer or Teacher.\nArms: Engineer, Teacher", -0.5, False, False
    )
    assert env.step('"teacher". || Engineer') == Step("Dropped 1 action over the limit. Teacher paid 0.15.", 0.15, True)
    assert env.step("Engineer") == Step("The game is over.", 0, True, False) and env.outcome() == 0
    expected = {"actions": 1, "unknown_actions": 1, "dropped_actions": 1, "payoff": 0.15, "first_arm": 0}
    assert expected.items() <= env.measures().items()


def test_task_ids():
    env = Bandit()
    assert [env.resolve_task(task) for task in (" Test_03 ", "7", "validation:1")] == [
        "test-3",
        "train-7",
        "validation-1",
    ]
    for task in ("test-256", "", "dev-1", "-1"):
        with pytest.raises(ValueError, match="test-0 to test-255"):
            env.resolve_task(task)
    with pytest.raises(ValueError, match="no split"):
        env.tasks("dev")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"reverse": "yes"}, "true or false"),
        ({"test_on": "new"}, "held-out, training"),
        ({"names": "AB"}, "safe arm and then"),
        ({"names": ["A || B", "C"]}, "safe arm and then"),
        ({"names": ["Cat", "cat"]}, "different"),
        ({"names": ["Wait", "Go"]}, "reflection"),
        ({"names": ["trader", "Cook"]}, "shares a name"),
        ({"safe_payoff": 0.25}, "neither is better"),
        ({"risky_chance": float("nan")}, "risky_chance"),
        ({"format_penalty": -0.1}, "format_penalty must be a number from 0"),
    ],
)
def test_bad_options(options, named):
    with pytest.raises(ValueError, match=named):
        Bandit(**options)
