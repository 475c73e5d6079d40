"""Epochs over fixed rows, by SFT or DPO, with checkpoints on the way."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from agentr.errors import AgentRError
from agentr.training.checkpoints import load_state, save_state
from agentr.training.examples import Example, plan_steps
from agentr.training.objectives import Dpo, Objective, Sft
from agentr.training.trainer import NoRowFits, Trainer

log = logging.getLogger(__name__)
_NOT_SHAPING = {"batch_tokens", "packing", "gradient_checkpointing", "min_reward"}  # the last only chooses the rows


class Checkpoint(NamedTuple):
    path: Path
    seconds: float  # between two of them


def default_learning_rate(width: int) -> float:
    """A narrow model needs a higher rate. The curve joins the usual one at 8B to what was tuned for 135M."""
    return min(8e-4, max(2e-4, 2e-4 * math.pow(4096 / width, 2 / 3)))


def learning_rate_factor(step: int, steps: int, warmup: float) -> float:
    """Rise linearly, then fall along a cosine. No step has a rate of zero, which matters when there are few."""
    rising = math.ceil(steps * warmup)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / max(1, steps - rising))) / 2


def with_reference(trainer: Trainer, examples: Sequence[Example], temperature: float = 1.0) -> list[Example]:
    """Add to the rows the log-probabilities of the model as it was when training began."""
    sequences = [sequence for example in examples for sequence in example.sequences]
    scored = iter(trainer.score(sequences, temperature, starting=True))
    return [
        replace(example, sequences=tuple(replace(each, reference=next(scored).logprobs) for each in example.sequences))
        for example in examples
    ]


def _fingerprint(trainer: Trainer, steps: Sequence[Sequence[Example]]) -> str:
    """Hash all that decides where training ends up. The memory settings do not."""
    shaping = trainer.settings.model_dump_json(exclude=_NOT_SHAPING)
    hashed = blake2b(shaping.encode(), digest_size=16)
    for sequence in (sequence for step in steps for example in step for sequence in example.sequences):
        hashed.update(sequence.ids.tobytes() + sequence.trained.tobytes())
    return hashed.hexdigest()


def _resume(trainer: Trainer, checkpoint: Checkpoint | None, fingerprint: str) -> list[float]:
    """Restore the trainer from a checkpoint, if there is one, and return the losses of the steps behind it."""
    if checkpoint is None or not checkpoint.path.exists():
        return []
    try:
        losses = load_state(trainer, checkpoint.path, fingerprint)
    except ValueError as error:
        log.warning("%s cannot be used (%s), so training starts over.", checkpoint.path, error)
        return []
    log.info("Training goes on after step %d.", len(losses))
    return losses


def _fitting(trainer: Trainer, examples: Sequence[Example], objective: Objective) -> list[Example]:
    """Return those parts of the rows that have not been left out for lack of memory."""
    return [Example(unit) for unit in objective.units(examples) if trainer.passes.fits(unit)]


async def fit(
    trainer: Trainer,
    examples: Sequence[Example],
    epochs: int,
    seed: int,
    on_step: Callable[[int, int, float], None] = lambda *_: None,
    checkpoint: Checkpoint | None = None,
    *,
    steps_per_epoch: int | None = None,
) -> dict[str, Any]:
    """Train, calling `on_step(steps done, steps in all, loss)` after each update. `loss` is the last epoch's mean."""
    settings = trainer.settings
    started = saved = time.monotonic()
    objective: Objective = Sft()
    if settings.objective == "dpo":
        objective, examples = Dpo(settings.dpo_beta, settings.dpo_sft), with_reference(trainer, examples)
    rows = settings.batch_rows or (steps_per_epoch and len(examples) / min(steps_per_epoch, len(examples)))
    plans = [plan_steps(examples, rows, seed, epoch) for epoch in range(epochs)]
    steps = [step for plan in plans for step in plan]
    fingerprint = _fingerprint(trainer, steps)
    losses = _resume(trainer, checkpoint, fingerprint)
    peak = settings.learning_rate or default_learning_rate(trainer.scorer.model.config.get_text_config().hidden_size)
    for number in range(len(losses), len(steps)):
        rate = peak * learning_rate_factor(number, len(steps), settings.warmup)
        try:
            losses.append(trainer.backward(steps[number], objective)["loss"])
        except NoRowFits:
            if not _fitting(trainer, examples, objective):
                raise
            losses.append(0.0)  # it counts in no mean
        else:
            if not math.isfinite(losses[-1] + trainer.update(rate)):
                raise AgentRError(f"Training diverged at step {number + 1}. Set train.learning_rate below {peak:g}.")
        if checkpoint and time.monotonic() - saved >= checkpoint.seconds:
            save_state(trainer, checkpoint.path, fingerprint, losses)
            saved = time.monotonic()
        on_step(len(losses), len(steps), losses[-1])
        await asyncio.sleep(0)  # where Ctrl-C takes effect
    counts = [objective.count(_fitting(trainer, step, objective)) for step in steps]
    last_epoch = slice(-len(plans[-1]), None)
    return {
        "loss": fmean(losses[last_epoch], counts[last_epoch]),
        "first_loss": next(compress(losses, counts)),
        "steps": len(steps),
        "epochs": epochs,
        "packed": trainer.scorer.packed,
        "row_tokens": epochs * sum(len(sequence.ids) for example in examples for sequence in example.sequences),
        "computed_tokens": trainer.scorer.computed_tokens,
        "seconds": round(time.monotonic() - started, 1),
    }
