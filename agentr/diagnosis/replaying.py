"""Replay one failed episode with sampling, until the step that lost it is known or its allowance is spent.

Each round is decided from the tree alone, so a replay goes on from a checkpoint as it would have unbroken.
"""

from typing import NamedTuple

from agentr.diagnosis.failure import SURE, Failure
from agentr.errors import EnvironmentFault, ReplayMismatch, RequestFault, RewardFault
from agentr.search.adaptive import play_from
from agentr.search.estimates import confirms
from agentr.search.grow import Checkpoint
from agentr.search.mcts import back_up
from agentr.search.reward_noise import measure_noise
from agentr.search.rollouts import Rollouts
from agentr.search.tree import Node

USUAL_ROUNDS = 20
CRASHED_ROUNDS = "rounds_crashed"  # in a tree's counts
_FIRST_PLAYS = 3
_OTHERS_IN_A_ROUND = 1.5
_MOST_DRAWS = 6
_SHARE_WITHOUT_SUCCESS = 0.55  # of the allowance
_HOPELESS = 0.93  # the probability that no reply would have helped
_SHARE_FOR_SUSPECTS = 0.7  # of the allowance, once a harmful step is known
_SHARE_FOR_A_SECOND_LOOK = 0.3
_MOST_CRASHES = 8


class Round(NamedTuple):
    node: Node
    draws: int
    instead: bool  # draw replies in the node's place, and not after it


def usual_requests(steps: int) -> int:
    """Estimate what the replay of an episode takes on average, by scripts/benchmarks/diagnose.py."""
    return 30 + 9 * steps


def most_requests(steps: int) -> int:
    """Return the allowance of an episode. A round that has begun is finished."""
    return 60 + 24 * steps


async def replay_failure(rollouts: Rollouts, end: Node, checkpoint: Checkpoint) -> None:
    """Grow the tree around the path to `end`."""
    tree = rollouts.tree
    try:
        while rollouts.requests_left() > 0 and (chosen := next_round(Failure(tree, end))):
            await _play_or_skip(rollouts, chosen)
            checkpoint.save_if_due(tree)
    except BaseException as cause:
        checkpoint.stopped(tree, cause)
        raise


def next_round(failure: Failure) -> Round | None:
    """Decide what to play next, or return None if the episode is explained, or not worth more."""
    tree, odds = failure.tree, failure.odds
    allowance = most_requests(failure.length)
    if not failure.successes:
        allowance = round(allowance * _SHARE_WITHOUT_SUCCESS)
    spent = max(tree.counts.get("model_calls", 0), tree.simulations)  # a prompt that overflows is no call
    if spent >= allowance or odds.of_none >= _HOPELESS or any(confirms(step.trial) for step in failure.steps):
        return None
    if tree.root.visits == 1 and not tree.simulations:
        return Round(tree.root, _FIRST_PLAYS, instead=False)
    step, probability = failure.likeliest
    if probability < SURE:
        lengths = [failure.length - index for index in range(len(failure.steps))]
        return _others_at(failure, failure.steps[odds.most_telling(lengths, failure.distinct)])
    if failure.in_loop(step):
        return None
    if not failure.is_harmful(step):
        return _to_confirm(failure, step)
    suspects = failure.earlier_suspects(step)
    if suspects and not any(map(failure.is_harmful, suspects)):
        return _to_confirm(failure, suspects[0]) if spent < allowance * _SHARE_FOR_SUSPECTS else None
    if spent < allowance * _SHARE_FOR_A_SECOND_LOOK and failure.is_last_chance(step):
        return Round(tree.root, _FIRST_PLAYS, instead=False)
    return None


def _to_confirm(failure: Failure, step: Node) -> Round:
    """Add to the side of the comparison that has fewer rollouts."""
    own = failure.evidence[step.depth - 1]
    if step.finished or (failure.is_measured_after(step) and failure.rollouts[step.depth] >= own.others):
        return _others_at(failure, step)
    return Round(step, 2, instead=False)


def _others_at(failure: Failure, step: Node) -> Round:
    draws = round(_OTHERS_IN_A_ROUND / failure.odds.rate[step.depth - 1])
    return Round(step, min(draws, _MOST_DRAWS), instead=True)


async def _play_or_skip(rollouts: Rollouts, chosen: Round) -> None:
    """A sampled reply may crash the agent. That round has no outcome, and the next one has other seeds."""
    try:
        if chosen.instead:
            await _play_others(rollouts, chosen.node, chosen.draws)
        else:
            await play_from(rollouts, chosen.node, chosen.draws)
    except (ReplayMismatch, RewardFault):
        raise
    except (EnvironmentFault, RequestFault):
        with rollouts.simulation():
            rollouts.counts[CRASHED_ROUNDS] += 1
        if rollouts.counts[CRASHED_ROUNDS] >= _MOST_CRASHES:
            raise


async def _play_others(rollouts: Rollouts, step: Node, draws: int) -> None:
    """Draw replies at a step's state, and play on only from those that differ from it."""
    assert step.parent is not None
    with rollouts.simulation():
        drawn = await rollouts.advance([rollouts.at(step.parent, draws)])
        for frontier in drawn:
            if frontier.node is step:
                frontier.episode.close()
        ends = await rollouts.roll_out([frontier for frontier in drawn if frontier.node is not step])
        if len({node.turn.outcome for node in rollouts.tree.nodes if node.finished}) > 1:
            await measure_noise(rollouts.tree, rollouts.start)
        back_up(ends)
