"""The one trainer: scores, gradients and updates for any objective."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from agentr.config import Train
from agentr.model.fused import fuse
from agentr.model.memory import activation_bytes, free_bytes, reuse_freed_memory
from agentr.training.examples import Example, Floats, Tokens
from agentr.training.objectives import Objective
from agentr.training.packing import Batch, Unit
from agentr.training.scoring import Reading, Scorer, Scores
from agentr.training.trainable import save_trained, without_wrapper

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class Scored(NamedTuple):
    logprobs: Floats
    values: Floats | None


def _sequences(batch: Batch) -> list[Tokens]:
    return [sequence for unit in batch for sequence in unit]


def by_sequence(batches: Sequence[Batch], scored: Sequence[Scored]) -> dict[Tokens, Scored]:
    return dict(zip((sequence for batch in batches for sequence in _sequences(batch)), scored, strict=True))


class Trainer:
    def __init__(
        self, adapted: Any, settings: Train, *, critic: bool = False, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` is what the passes compute in, where that is not the dtype of the model's weights."""
        self.adapted = adapted
        self.settings = settings
        model = without_wrapper(adapted)
        self._autocast = (dtype or model.dtype) == torch.bfloat16
        self.scorer = Scorer(model, settings.packing, critic=critic)
        self._checkpointing = False
        self._activation_room = free_bytes(model.device) / 2
        if settings.gradient_checkpointing:
            self._enable_checkpointing()
        reuse_freed_memory()
        fuse(model)
        model.train()
        for module in model.modules():  # a shared prefix could not have a dropout mask for each row
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        self.parameters = {name: each for name, each in self.scorer.named_parameters() if each.requires_grad}
        self._policy = [each for name, each in self.parameters.items() if name.startswith("model.")]
        self._starting = [each.detach().to("cpu", copy=True) for each in self._policy]
        groups = [self._policy, *([list(self.scorer.critic.parameters())] if self.scorer.critic else [])]
        # The fused kernel needs no temporary copy of the weights, which matters when they are all trained.
        kernel: dict[str, Any] = {"fused" if settings.rank == "full" else "foreach": True}
        self._optimiser = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0.0, **kernel)

    def _enable_checkpointing(self) -> None:
        model = self.scorer.model
        if model.supports_gradient_checkpointing and not self._checkpointing:
            # transformers renamed it within the versions that vLLM and we support.
            (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        self._checkpointing = True

    def _make_room(self, batch: Batch) -> None:
        """From the first batch that may not fit, activations are computed again."""
        if self.settings.gradient_checkpointing is None:
            tokens = max(self.settings.batch_tokens, *(sum(len(each.ids) for each in unit) for unit in batch))
            if tokens * activation_bytes(self.scorer.model) > self._activation_room:
                self._enable_checkpointing()

    def _computing(self) -> AbstractContextManager[None]:
        # Under autocast the adapter computes in the model's dtype, so peft's copy of each input is wasted.
        uncast: AbstractContextManager[None] = disable_input_dtype_casting(self.adapted, active=self._autocast)
        return uncast

    def _forward(self, batch: Batch, reading: Reading) -> list[Scores]:
        with torch.autocast(self.scorer.model.device.type, torch.bfloat16, enabled=self._autocast):
            scores: list[Scores] = self.scorer(_sequences(batch), reading)
        return scores

    @contextmanager
    def _holding(self, weights: Sequence[Tensor]) -> Iterator[None]:
        own = [each.detach().clone() for each in self._policy]
        try:
            _copy(self._policy, weights)
            yield
        finally:
            _copy(self._policy, own)

    def score(self, sequences: Sequence[Tokens], temperature: float = 1.0, *, starting: bool = False) -> list[Scored]:
        """Without gradients. With `starting`, by the adapter as it was loaded, whatever has been restored since."""
        with self._holding(self._starting) if starting else nullcontext():
            found = self._score([(sequence,) for sequence in sequences], temperature)
        return [found[sequence] for sequence in sequences]

    def _score(self, units: Sequence[Unit], temperature: float) -> dict[Tokens, Scored]:
        batches = self.scorer.batches(units, self.settings.batch_tokens)
        return by_sequence(batches, self.score_batches(batches, temperature))

    def score_batches(self, batches: Sequence[Batch], temperature: float) -> list[Scored]:
        """In this process, and in the batches' order."""
        scored = []
        with torch.no_grad(), self._computing():
            for batch in batches:
                for each in self._forward(batch, Reading(temperature)):
                    values = None if each.values is None else each.values.float().cpu().numpy()
                    scored.append(Scored(each.logprobs.cpu().numpy(), values))
        return scored

    def backward(self, examples: Sequence[Example], objective: Objective) -> dict[str, float]:
        """Add one step's gradients, and return its means. Neither depends on the batches or the processes."""
        return self._backward(list(objective.units(examples)), objective, objective.count(examples))

    def _backward(self, units: Sequence[Unit], objective: Objective, count: float) -> dict[str, float]:
        return self.backward_batches(self.scorer.batches(units, self.settings.batch_tokens), objective, count)

    def backward_batches(self, batches: Sequence[Batch], objective: Objective, count: float) -> dict[str, float]:
        """In this process. `count` is the whole step's."""
        means: dict[str, float] = defaultdict(float)
        with self._computing():
            for batch in batches:
                self._make_room(batch)
                sums = objective.sums(batch, self._forward(batch, objective.reading))
                (sums["loss"] / count).backward()
                for name, total in sums.items():
                    means[name] += total.item() / count
        return dict(means)

    def update(self, rate: float, critic_rate: float = 0.0) -> float:
        """Apply and clear the gradients. Returns the policy's norm before clipping; if not finite, nothing moves."""
        norms = []
        for group, own_rate in zip(self._optimiser.param_groups, (rate, critic_rate), strict=False):
            group["lr"] = own_rate
            norms.append(float(torch.nn.utils.clip_grad_norm_(group["params"], self.settings.max_grad_norm)))
        if finite := math.isfinite(sum(norms)):
            self._optimiser.step()
        self._optimiser.zero_grad()
        return norms[0] if finite else math.nan

    def state(self) -> dict[str, Tensor]:
        """The adapter, the critic and the optimiser's moments."""
        tensors = {name: each.detach() for name, each in self.parameters.items()}
        for name, each in self.parameters.items():
            tensors |= {f"{name}:{kind}": moment for kind, moment in self._optimiser.state.get(each, {}).items()}
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Raises `ValueError`, and changes nothing, if the state is another model's."""
        shapes = {name: tensor.shape for name, tensor in tensors.items() if ":" not in name}
        if shapes != {name: each.shape for name, each in self.parameters.items()}:
            raise ValueError("its weights are not this adapter's")
        for name, each in self.parameters.items():
            found = [tensors[key].shape for kind in _MOMENTS if (key := f"{name}:{kind}") in tensors]
            if found and found != [(), each.shape, each.shape]:
                raise ValueError(f"the optimiser's state for {name} is damaged")
        _copy(list(self.parameters.values()), [tensors[name] for name in self.parameters])
        for name, each in self.parameters.items():
            if f"{name}:step" in tensors:
                moments = {kind: tensors[f"{name}:{kind}"].to(each.device, copy=True) for kind in _MOMENTS}
                if not self._optimiser.defaults["fused"]:  # only that kernel counts steps on the device
                    moments["step"] = moments["step"].cpu()
                self._optimiser.state[each] = moments

    def save(self, folder: Path) -> None:
        save_trained(self.adapted, folder)


@torch.no_grad()
def _copy(parameters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.copy_(weight)
