"""An algorithm is a name for an estimator and a few defaults. Here they meet a step's rollouts.

docs/rl.md gives each advantage. The standard deviation of a group divides by n-1, and has 1e-4 added.

They differ from the papers in these ways:

- The papers tune all weights. Here the default is LoRA, at a constant rate after `rl.warmup_steps`.
- Their critic is as large as the policy. This one is a linear head on the policy's last hidden state, and sends no
  gradient into the policy.
- PPO puts KL in the reward, and RAGEN uses the k1 estimator. Here it is always a k3 term in the loss, against the actor
  that RL started from.
- GiGPO matches QA observations by similarity, and this matches them by equality.
- A Tree-GRPO branch from inside an episode keeps that episode's seed, where the paper's draws its own chance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from agentr.config import Rl
from agentr.errors import UsageError
from agentr.online_rl.credit import groups, tokens
from agentr.online_rl.credit.groups import Vector


@dataclass(frozen=True)
class Method:
    """The settings whose default depends on the algorithm."""

    estimator: str
    clip_high: float = 0.2
    kl: float = 0.0
    entropy: float = 0.0
    keep: float = 1.0
    format_penalty: float = 0.0
    divide_by_std: bool = True
    turn_rewards: bool = False


_OWN = {
    "reinforce++": Method("reinforce++", turn_rewards=True),
    "mt-ppo": Method("ppo", turn_rewards=True),
    "gigpo": Method("gigpo", divide_by_std=False),
    "starpo": Method("grpo", kl=0.001, entropy=0.001, format_penalty=0.1),
    "starpo-s": Method("ppo", clip_high=0.28, entropy=0.001, keep=0.25, format_penalty=0.1),
}


class TurnRewards(NamedTuple):
    """What a rollout earned: one entry for each turn, and one value for each sampled token."""

    rewards: Sequence[float]
    lengths: Sequence[int]
    states: Sequence[str] = ()  # the observation that each turn answered
    tree: int = 0
    values: Vector | None = None


class Credit(NamedTuple):
    advantages: Vector
    returns: Vector | None = None  # for the critic


def method_of(rl: Rl) -> Method:
    """Return the algorithm's own values, under those that the user has set. Refuse settings that do not fit it."""
    given = rl.model_dump(include={field.name for field in fields(Method)}, exclude_none=True)
    method = replace(_OWN.get(rl.algorithm) or Method(rl.algorithm), **given)
    if rl.estimator and not rl.algorithm.startswith("starpo"):
        raise UsageError(f"rl.estimator is for starpo and starpo-s; {rl.algorithm} is its own.")
    if rl.bi_level and method.estimator != "ppo":
        raise UsageError(f"rl.bi_level needs a critic, which {rl.algorithm} lacks. Use --algorithm ppo.")
    if rl.keep is not None and rl.keep_top_p is not None:
        raise UsageError("Set rl.keep or rl.keep_top_p, not both.")
    if method.estimator == "tree-grpo" and rl.trees >= rl.group_size:
        raise UsageError(f"rl.trees = {rl.trees} leaves no rollout of rl.group_size = {rl.group_size} to branch.")
    return method


def _by_turn(group: Sequence[TurnRewards], rl: Rl, method: Method) -> Sequence[Vector] | Vector:
    """Give each rollout one advantage for each turn, or one for them all."""
    rewards, divide = [each.rewards for each in group], method.divide_by_std
    totals = [sum(own) for own in rewards]
    match method.estimator:
        case "mt-grpo":
            return groups.turn_level(rewards, rl.turn_alpha, divide)
        case "gigpo":
            return groups.group_in_group(rewards, [t.states for t in group], rl.turn_gamma, rl.step_weight, divide)
        case "tree-grpo":
            return groups.across_trees(totals, [each.tree for each in group], divide)
        case "rloo":
            return groups.leave_one_out(totals)
        case _:
            return groups.relative(totals, divide and method.estimator == "grpo")


def _by_token(rollout: TurnRewards, rl: Rl, method: Method) -> Credit:
    rewards = tokens.token_rewards(rollout.rewards, rollout.lengths, on_turns=method.turn_rewards)
    if rollout.values is None:
        return Credit(groups.discounted(rewards, rl.gamma))
    if rl.bi_level:
        given = (rollout.rewards, rollout.lengths, rollout.values)
        advantages = tokens.bi_level_gae(*given, rl.gamma, rl.gae_lambda, rl.turn_gamma)
    else:
        advantages = tokens.gae(rewards, rollout.values, rl.gamma, rl.gae_lambda)
    return Credit(advantages, advantages + rollout.values)


def assign_credit(batch: Sequence[Sequence[TurnRewards]], rl: Rl) -> list[Credit]:
    """Compute the advantages of every rollout of every group, in order."""
    method = method_of(rl)
    if method.estimator in ("ppo", "reinforce++"):
        credits = [_by_token(rollout, rl, method) for group in batch for rollout in group]
    else:
        credits = [
            Credit(np.repeat(np.broadcast_to(advantage, len(rollout.lengths)), rollout.lengths))
            for group in batch
            for rollout, advantage in zip(group, _by_turn(group, rl, method), strict=True)
        ]
    if method.estimator in ("ppo", "reinforce++", "reinforce++-baseline"):
        white = tokens.whitened([credit.advantages for credit in credits])
        return [credit._replace(advantages=own) for credit, own in zip(credits, white, strict=True)]
    return credits
