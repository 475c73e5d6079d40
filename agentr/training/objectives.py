"""What the trainer minimises. An objective returns sums, which are divided once by the whole step's count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from agentr.training.examples import Example, Floats, Tokens
from agentr.training.packing import Unit
from agentr.training.scoring import Reading, Scores

Sums = dict[str, Tensor]  # "loss", and anything else worth a mean


class Objective(Protocol):
    @property
    def reading(self) -> Reading: ...

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        """Yield the sequences that must be scored together."""

    def count(self, examples: Sequence[Example]) -> float: ...

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        """Sum the loss over a batch. `scores` has one entry for each sequence of each unit."""


def _joined(arrays: Sequence[Floats | None], like: Tensor) -> Tensor:
    given = [array for array in arrays if array is not None]
    assert len(given) == len(arrays), "a sequence lacks what its objective needs"
    return torch.from_numpy(np.concatenate(given)).to(like.device)


class Sft:
    """The weighted mean negative log-likelihood of the trained tokens."""

    reading = Reading()

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        return ((sequence,) for example in examples for sequence in example.sequences)

    def _weights(self, sequence: Tokens) -> Floats:
        if sequence.weights is None:
            return np.ones(len(sequence.trained), dtype=np.float32)
        return sequence.weights

    def count(self, examples: Sequence[Example]) -> float:
        return sum(float(self._weights(sequence).sum()) for (sequence,) in self.units(examples))

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        logprobs = torch.cat([each.logprobs for each in scores])
        weights = _joined([self._weights(sequence) for (sequence,) in units], logprobs)
        return {"loss": -(logprobs * weights).sum()}


@dataclass(frozen=True)
class Dpo:
    """Direct preference optimisation, on pairs of a chosen and a rejected sequence that carry their `reference`.

    The preference alone can be met while both replies grow less likely, so `sft` weighs the chosen one's mean loss.
    """

    beta: float
    sft: float = 0.0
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
        likelihoods = torch.stack([each.logprobs.mean() for each in scores[::2]])
        return {"loss": -(logsigmoid(self.beta * (chosen - rejected)) + self.sft * likelihoods).sum()}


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
        """Leave out the sequences that have no gradient to give, unless that holds for them all. They still count."""
        sequences = [sequence for example in examples for sequence in example.sequences]
        if not (self.kl or self.entropy):
            informative = [s for s in sequences if s.returns is not None or s.weights is None or s.weights.any()]
            sequences = informative or sequences[:1]
        return ((sequence,) for sequence in sequences)

    def count(self, examples: Sequence[Example]) -> float:
        return sum(example.trained_tokens for example in examples)

    def sums(self, units: Sequence[Unit], scores: Sequence[Scores]) -> Sums:
        sequences = [sequence for (sequence,) in units]
        now = torch.cat([each.logprobs for each in scores])
        before = now.detach()
        if sequences[0].before is not None:
            before = _joined([s.before for s in sequences], now)
        advantages = _joined([s.weights for s in sequences], now)
        ratio = (now - before).exp()
        unclipped = ratio * advantages
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high) * advantages
        sums = {
            "loss": -torch.minimum(unclipped, clipped).sum(),
            "clipped_share": (clipped < unclipped).sum(),
            "logprob_gap": (before - _joined([s.sampled for s in sequences], now)).abs().sum(),
            "scored_share": now.new_tensor(len(now)),
        }
        if self.kl:
            drift = (_joined([s.reference for s in sequences], now) - now).clamp(max=20)
            sums["kl"] = (drift.exp() - drift - 1).sum()  # the k3 estimator
            sums["loss"] = sums["loss"] + self.kl * sums["kl"]
        entropies = [each.entropies for each in scores if each.entropies is not None]
        values = [each.values for each in scores if each.values is not None]
        if entropies:
            sums["loss"] = sums["loss"] - self.entropy * torch.cat(entropies).sum()
        if values:
            sums["value_loss"] = (torch.cat(values) - _joined([s.returns for s in sequences], now)).square().sum() / 2
            sums["loss"] = sums["loss"] + sums["value_loss"]
        return sums
