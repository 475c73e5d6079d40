"""From a step's groups to an updated policy."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from agentr.config import Rl
from agentr.errors import AgentRError
from agentr.online_rl.credit.algorithms import assign_credit, method_of
from agentr.online_rl.rollouts import Group
from agentr.online_rl.sampled import joined, sampled_example, with_values
from agentr.training.examples import Example, plan_steps
from agentr.training.fitting import with_reference
from agentr.training.objectives import Clipped
from agentr.training.trainer import NoRowFits, Trainer


def weighted_examples(trainer: Trainer, groups: Sequence[Group], rl: Rl, temperature: float) -> list[Example]:
    """Make one row for each rollout, with all that the objective needs."""
    method = method_of(rl)
    examples = [sampled_example(rollout.samples, str(index)) for index, group in enumerate(groups) for rollout in group]
    values: list[Any] = [None] * len(examples)
    # With one update and no critic, the policy before it is the policy in it, and needs no pass of its own.
    if method.estimator == "ppo" or rl.epochs * rl.minibatches > 1:
        scored = iter(trainer.score([sequence for example in examples for sequence in example.sequences], temperature))
        for index, example in enumerate(examples):
            own = [next(scored) for _ in example.sequences]
            examples[index] = with_values(example, before=joined(each.logprobs for each in own))
            if method.estimator == "ppo":
                values[index] = joined(each.values for each in own).astype(np.float64)
    remaining = iter(values)
    batch = [[rollout.earned._replace(values=next(remaining)) for rollout in group] for group in groups]
    examples = [
        with_values(example, weights=credit.advantages, returns=credit.returns)
        for example, credit in zip(examples, assign_credit(batch, rl), strict=True)
    ]
    return with_reference(trainer, examples, temperature) if method.kl else examples


def update_policy(
    trainer: Trainer, groups: Sequence[Group], rl: Rl, *, temperature: float, step: int, seed: int
) -> dict[str, Any]:
    """Train on groups that were sampled at `temperature`, and return the update's figures."""
    method = method_of(rl)
    objective = Clipped(temperature, rl.clip_low, method.clip_high, method.kl, method.entropy)
    examples = weighted_examples(trainer, groups, rl, temperature)
    rate = rl.learning_rate * min(1.0, step / max(1, rl.warmup_steps))
    totals: Counter[str] = Counter()
    norms = []
    for epoch in range(rl.epochs):
        for rows in plan_steps(examples, math.ceil(len(examples) / rl.minibatches), seed, epoch):
            try:
                means = trainer.backward(rows, objective)
            except NoRowFits:
                continue
            means["logprob_gap"] /= means.pop("scored_share")
            _require_small_gap(means["logprob_gap"], rl.max_logprob_gap, step)
            norms.append(trainer.update(rate, rl.value_learning_rate))
            if not math.isfinite(norms[-1] + means["loss"]):
                raise AgentRError(f"Training diverged at step {step}. Lower rl.learning_rate, in a new --out.")
            totals.update(means)
    figures: dict[str, Any] = {"out_of_memory": trainer.count_left_out(examples)}
    if not norms:
        return figures
    figures |= {name: total / len(norms) for name, total in totals.items()}
    return figures | {"grad_norm": fmean(norms), "trained_tokens": objective.count(examples)}


def _require_small_gap(gap: float, limit: float, step: int) -> None:
    if gap > limit:
        raise AgentRError(
            f"At step {step}, the sampler's log-probabilities differ from the trainer's by {gap:.3f} a token, above "
            f"rl.max_logprob_gap = {limit}: they are not the same policy, and nothing was stored of this step. Check "
            "that a server runs this very model, unquantised, or try engine.dtype=float32."
        )
