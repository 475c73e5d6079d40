import itertools
import math

import numpy as np
import pytest

from agentr.config import Rl
from agentr.errors import UsageError
from agentr.online_rl.credit import groups, tokens
from agentr.online_rl.credit.algorithms import TurnRewards, assign_credit, method_of
from agentr.online_rl.credit.collapse import alarms, input_dependence, repeated_share
from agentr.online_rl.credit.filters import kept_groups

Z = math.sqrt(0.5)


def advantages(group, **settings):
    return [credit.advantages.tolist() for credit in assign_credit([group], Rl(**settings))]


def close(expected):
    return [pytest.approx(row, abs=1e-3) for row in expected]


def test_the_two_turn_vector():
    group = [TurnRewards([0.7, 0.0], [2, 1]), TurnRewards([0.2, 1.0], [1, 1])]
    assert advantages(group, algorithm="mt-grpo") == close([[0, 0, -Z], [0, Z]])
    assert advantages(group, algorithm="mt-grpo", turn_alpha=0.5) == close([[Z / 2, Z / 2, -Z], [-Z / 2, Z]])
    assert advantages(group, algorithm="grpo") == close([[-Z] * 3, [Z] * 2])


def test_turn_level_credit_is_finite_where_one_rollout_is_left():
    found = groups.turn_level([[1.0], [0.5, 0.0], [0.1, 0.2, 0.3, 0.4, 1.0]], alpha=1)
    assert [len(each) for each in found] == [1, 2, 5] and all(np.isfinite(each).all() for each in found)


@pytest.mark.parametrize("size", [2, 3])
def test_turn_level_credit_has_no_hidden_length_term(size):
    """Stop or go, twice. Over all groups, the expected gradient is the exact one, but for the usual (G-1)/G."""
    episodes = {(0,): [0.6], (1, 0): [0.5, 0.0], (1, 1): [0.5, -0.2, 1.0]}

    def chance(choices, go):
        return math.prod(go[turn] if choice else 1 - go[turn] for turn, choice in enumerate(choices))

    def score(choices, go):
        return np.array([choice - go[turn] for turn, choice in enumerate(choices)] + [0] * (2 - len(choices)))

    go = (0.3, 0.6)
    exact = sum(chance(choices, go) * sum(rewards) * score(choices, go) for choices, rewards in episodes.items())
    expected = np.zeros(2)
    for group in itertools.product(episodes, repeat=size):
        weight = math.prod(chance(choices, go) for choices in group)
        for choices, own in zip(group, groups.turn_level([episodes[c] for c in group], 1, divide=False), strict=True):
            expected += weight * score(choices, go) * np.append(own, 0)[:2] / size
    assert expected == pytest.approx(exact * (size - 1) / size) and np.abs(exact).min() > 0.01


def test_group_baselines():
    group = [TurnRewards([reward], [1]) for reward in (1.0, 0.0, 0.0, 0.0)]
    assert advantages(group, algorithm="rloo") == close([[1], *[[-1 / 3]] * 3])
    assert advantages(group, algorithm="grpo") == close([[1.5], *[[-0.5]] * 3])
    assert advantages(group, algorithm="grpo", divide_by_std=False) == close([[0.75], *[[-0.25]] * 3])
    assert not groups.relative([0.1 + 0.2, 0.3, 0.3]).any()  # rounding is no signal


def test_only_the_baseline_form_of_reinforce_forgives_a_hard_task():
    batch = [[TurnRewards([reward], [1]) for reward in rewards] for rewards in ((0.0, 1.0), (10.0, 11.0))]
    plain, based = (
        [np.sign(credit.advantages[0]) for credit in assign_credit(batch, Rl(algorithm=name))]
        for name in ("reinforce++", "reinforce++-baseline")
    )
    assert plain == [-1, -1, 1, 1] and based == [-1, 1, -1, 1]


def test_the_bi_level_vector():
    values = np.array([0.1, 0.2, 0.3, 0.4])
    assert tokens.bi_level_gae([1, 1], [2, 2], values, 1, 1, 0.95) == pytest.approx([1.85, 1.75, 0.7, 0.6])
    (credit,) = assign_credit([[TurnRewards([1, 1], [2, 2], values=values)]], Rl(algorithm="ppo", bi_level=True))
    assert credit.returns == pytest.approx([1.95, 1.95, 1, 1]) and credit.advantages.mean() == pytest.approx(0)
    assert tokens.bi_level_gae([0, 1, 0], [1, 1, 2], np.zeros(4), 1, 1, 0.5) == pytest.approx([0.5, 1, 0, 0])


def test_ppo_places_rewards_at_the_end_and_mt_ppo_on_their_turns():
    rollout = TurnRewards([0.3, 1.0], [2, 1], values=np.array([0.5, 0.1, 0.2]))
    for algorithm, returns in (("ppo", [1.3] * 3), ("mt-ppo", [1.3, 1.3, 1.0])):
        assert assign_credit([[rollout]], Rl(algorithm=algorithm))[0].returns == pytest.approx(returns)
    deltas = tokens.gae(np.array([0, 0.3, 1.0]), rollout.values, gamma=0.9, lam=0)
    assert deltas == pytest.approx([0.09 - 0.5, 0.3 + 0.18 - 0.1, 0.8])


def test_gigpo_compares_steps_that_saw_the_same_state():
    group = [TurnRewards([0.0, 1.0], [1, 1], ["a", "b"]), TurnRewards([0.0, 0.0, 0.0], [1, 1, 1], ["a", "c", "b"])]
    assert advantages(group, algorithm="gigpo", turn_gamma=0.5) == close([[0.75, 1.0], [-0.75, -0.5, -1.0]])


def test_tree_grpo_adds_the_advantage_within_a_tree():
    group = [TurnRewards([reward], [1], tree=tree) for reward, tree in ((1.0, 0), (0.0, 0), (1.0, 1), (1.0, 1))]
    assert advantages(group, algorithm="tree-grpo") == close([[Z + 0.5], [-Z - 1.5], [0.5], [0.5]])


def test_filters():
    spreads = [0.1, 0.5, 0.0, 0.3, 0.05, 0.0, 0.05, 0.0]
    assert kept_groups(spreads, 0.25) == [1, 3] and kept_groups(spreads, 0.01) == [1]
    assert kept_groups(spreads, top_p=0.9) == [0, 1, 3] and kept_groups(spreads, top_p=1) == [0, 1, 3, 4, 6]
    assert kept_groups([0.0, 0.0], top_p=0.9) == []


def test_starpo_s_differs_from_starpo_and_settings_win():
    plain, stable = (method_of(Rl(algorithm=name)) for name in ("starpo", "STARPO-S"))
    assert (plain.keep, plain.clip_high, plain.kl, plain.estimator) == (1, 0.2, 0.001, "grpo")
    assert (stable.keep, stable.clip_high, stable.kl, stable.estimator) == (0.25, 0.28, 0, "ppo")
    assert method_of(Rl(algorithm="starpo", kl=0, estimator="ppo")).kl == 0
    with pytest.raises(UsageError, match="needs a critic"):
        method_of(Rl(bi_level=True))


def test_input_dependence_is_log_n_for_distinct_reasoning_and_zero_for_a_template():
    own = [0, 1, 2, 0]
    assert input_dependence(np.where(np.eye(3)[own], -1.0, -50.0), own) == pytest.approx((math.log(3), 1))
    assert input_dependence(np.full((4, 3), -7.0), own) == pytest.approx((0, 1 / 3))
    assert repeated_share([["a", "a", "a"], ["a", "b", "c"]]) == 0.5


HEALTHY = {"outcome": 0.3, "reward_std": 0.4, "entropy": 1, "repeated_share": 0.2, "groups_kept": 8, "grad_norm": 1}


@pytest.mark.parametrize(
    ("change", "steps", "signal", "fatal"),
    [
        ({"reward_std": 0.01}, 10, "reward_std", True),
        ({"groups_kept": 0}, 5, "groups_kept", True),
        ({"entropy": 0.05}, 5, "entropy", False),
        ({"repeated_share": 1.0}, 5, "repeated_share", False),
        ({"grad_norm": 30}, 1, "grad_norm", False),
        ({"input_dependence": -0.01}, 2, "input_dependence", False),
    ],
)
def test_each_alarm_rings_when_its_rule_is_met_and_not_before(change, steps, signal, fatal):
    history = [HEALTHY | {"input_dependence": 1.0}] * 12 + [HEALTHY | change] * steps
    assert [(alarm.signal, alarm.fatal) for alarm in alarms(history, [0.3])] == [(signal, fatal)]
    assert not list(alarms(history[:-1], [0.3]))


@pytest.mark.parametrize(
    ("entropies", "rings"),
    [
        ([0.4, 0.4, 0.4, 0.05, 0.05, 0.05, 0.2, 0.2, 0.2], True),
        ([0.4, 0.4, 0.4, 0.05, 0.05, 0.05, 0.2], False),  # one step is no trend
        ([0.4, 0.4, 0.4, 0.01, 0.01, 0.01, 0.08, 0.08, 0.08], False),  # noise near zero
        ([0.4, 0.4, 0.4, 0.6, 0.6, 0.6], False),  # it never settled
    ],
)
def test_entropy_that_rises_again_is_a_warning(entropies, rings):
    raised = alarms([HEALTHY | {"entropy": entropy} for entropy in entropies], [0.3])
    assert [(alarm.signal, alarm.fatal) for alarm in raised] == [("entropy", False)] * rings


def test_a_policy_that_always_wins_has_not_collapsed():
    solved = HEALTHY | {"outcome": 1.0, "reward_std": 0.0, "entropy": 0.0, "repeated_share": 1.0}
    assert not list(alarms([HEALTHY] * 10 + [solved] * 10, [1.0]))
    assert not list(alarms([HEALTHY | {"repeated_share": 0.99}] * 10, [0.3]))  # a bandit has just two replies
    assert [alarm.signal for alarm in alarms([HEALTHY], [0.0] * 5)] == ["validation"]


def test_gae_lambda_decides_how_far_a_reward_reaches_back():
    rollout = TurnRewards([1.0], [3], values=np.zeros(3))
    for lam, expected in ((1.0, [1, 1, 1]), (0.5, [0.25, 0.5, 1])):
        for bi_level in (False, True):
            (credit,) = assign_credit([[rollout]], Rl(algorithm="ppo", gae_lambda=lam, bi_level=bi_level))
            assert credit.returns.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("algorithm", "on_turns"), [("ppo", True), ("mt-ppo", False)])
def test_turn_rewards_overrules_the_algorithms_own_placing(algorithm, on_turns):
    rollout = TurnRewards([1.0, 2.0], [1, 1], values=np.zeros(2))
    (credit,) = assign_credit([[rollout]], Rl(algorithm=algorithm, turn_rewards=on_turns))
    assert credit.returns.tolist() == ([3, 2] if on_turns else [3, 3])


@pytest.mark.parametrize("weight", [0.0, 3.0])
def test_step_weight_scales_the_advantage_of_a_step(weight):
    group = [TurnRewards([1.0], [1], ["door"]), TurnRewards([0.0], [1], ["door"])]
    expected = 0.5 + 0.5 * weight
    assert advantages(group, algorithm="gigpo", step_weight=weight) == close([[expected], [-expected]])
