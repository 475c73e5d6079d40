"""What the trainer minimises. An objective returns sums, which are divided once by the whole step's count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from agentr.training.examples import Example, Floats
from agentr.training.packing import Unit
from agentr.training.scoring import Reading, Scores

Sums = dict[str, Tensor]  # "loss", and anything else worth a mean


class Objective(Protocol):
    @property
    def reading(self) -> Reading: ...

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        """The sequences that must be scored together."""

    def count(self, examples: Sequence[Example]) -> float: ...

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        """`scores` has one entry for each sequence of each unit."""


def _joined(arrays: Sequence[Floats | None], like: Tensor) -> Tensor:
    given = [array for array in arrays if array is not None]
    assert len(given) == len(arrays), "a sequence lacks what its objective needs"
    return torch.from_numpy(np.concatenate(given)).to(like.device)


class Sft:
    """The weighted mean negative log-likelihood of the trained tokens."""

    reading = Reading()

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        return ((sequence,) for example in examples for sequence in example.sequences)

    def _weights(self, units: Sequence[Unit]) -> list[Floats]:
        return [np.ones(len(s.trained), dtype=np.float32) if s.weights is None else s.weights for (s,) in units]

    def count(self, examples: Sequence[Example]) -> float:
        return sum(float(weights.sum()) for weights in self._weights(list(self.units(examples))))

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        logprobs = torch.cat([each.logprobs for each in scores])
        return {"loss": -(logprobs * _joined(self._weights(units), logprobs)).sum()}


@dataclass(frozen=True)
class Dpo:
    """Direct preference optimisation, on pairs of a chosen and a rejected sequence that carry their `reference`."""

    beta: float
    reading = Reading()

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        return (example.sequences for example in examples)

    def count(self, examples: Sequence[Example]) -> float:
        return len(examples)

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        sequences = (sequence for unit in units for sequence in unit)
        gains = [
            (each.logprobs - _joined([sequence.reference], each.logprobs)).sum()
            for sequence, each in zip(sequences, scores, strict=True)
        ]
        chosen, rejected = torch.stack(gains).view(-1, 2).T
        return {"loss": -logsigmoid(self.beta * (chosen - rejected)).sum()}


@dataclass(frozen=True)
class Clipped:
    """The clipped policy gradient of every RL algorithm, as a mean over sampled tokens. `weights` are advantages."""

    temperature: float = 1.0
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl: float = 0.0
    entropy: float = 0.0

    @property
    def reading(self) -> Reading:
        return Reading(self.temperature, entropies=self.entropy > 0)

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        """A sequence with no gradient to give is counted but not computed, unless that holds for them all."""
        sequences = [sequence for example in examples for sequence in example.sequences]
        if not (self.kl or self.entropy):
            telling = [s for s in sequences if s.returns is not None or s.weights is None or s.weights.any()]
            sequences = telling or sequences[:1]
        return ((sequence,) for sequence in sequences)

    def count(self, examples: Sequence[Example]) -> float:
        return sum(example.trained_tokens for example in examples)

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        sequences = [sequence for (sequence,) in units]
        now = torch.cat([each.logprobs for each in scores])
        before = now.detach() if sequences[0].before is None else _joined([s.before for s in sequences], now)
        advantages = _joined([s.weights for s in sequences], now)
        ratio = (now - before).exp()
        free, held = ratio * advantages, ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages
        sums = {
            "loss": -torch.minimum(free, held).sum(),
            "clipped_share": (held < free).sum(),
            "logprob_gap": (before - _joined([s.sampled for s in sequences], now)).abs().sum(),
            "scored_share": now.new_tensor(len(now)),
        }
        if self.kl:
            drift = (_joined([s.reference for s in sequences], now) - now).clamp(max=20)
            sums["kl"] = (drift.exp() - drift - 1).sum()  # the k3 estimator
            sums["loss"] = sums["loss"] + self.kl * sums["kl"]
        if entropies := [each.entropies for each in scores if each.entropies is not None]:
            sums["loss"] = sums["loss"] - self.entropy * torch.cat(entropies).sum()
        if values := [each.values for each in scores if each.values is not None]:
            sums["value_loss"] = (torch.cat(values) - _joined([s.returns for s in sequences], now)).square().sum() / 2
            sums["loss"] = sums["loss"] + sums["value_loss"]
        return sums
