"""The one trainer: scores, gradients and updates for any objective."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peft.helpers import disable_input_dtype_casting
from torch import Tensor

from agentr.config import Train
from agentr.cpu import prepare_training
from agentr.model.memory import OutOfMemory, free_bytes, free_memory, needing_memory, reuse_freed_memory
from agentr.training.examples import Example, Floats, Tokens
from agentr.training.objectives import Objective
from agentr.training.packing import Batch, Unit
from agentr.training.passes import PassPlanner
from agentr.training.scoring import Reading, Scorer, Scores
from agentr.training.trainable import save_trained, without_wrapper

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")
_STATE_BYTES = 12  # for each trained weight: its gradient and two moments, in float32
LESS_MEMORY = (
    'Lower train.rank, run pip install ".[4bit]" and set train.load_in_4bit=true, or split the model over several GPUs '
    "with --use_fsdp."
)


class NoRowFits(OutOfMemory):
    """Every row of a step was left out, so there is no gradient to apply."""


class Scored(NamedTuple):
    logprobs: Floats
    values: Floats | None


def _sequences(batch: Batch) -> list[Tokens]:
    return [sequence for unit in batch for sequence in unit]


class Trainer:
    def __init__(
        self,
        adapted: Any,
        settings: Train,
        *,
        critic: bool = False,
        dtype: torch.dtype | None = None,
        kernels: str = "auto",
    ) -> None:
        """`dtype` is what the passes compute in, where that is not the dtype of the model's weights."""
        self.adapted = adapted
        self.settings = settings
        model = without_wrapper(adapted)
        self._dtype = dtype or model.dtype
        self._autocast = self._dtype == torch.bfloat16
        self._cpu_layout = None
        if settings.packing:  # before the scorer, which may shard the weights that the probe needs whole
            self._cpu_layout = prepare_training(model, kernels, self._dtype)
        self.scorer = self._make_scorer(model, critic)
        self.parameters = {name: each for name, each in self.scorer.named_parameters() if each.requires_grad}
        self._state_bytes = _STATE_BYTES * sum(self._local(each).numel() for each in self.parameters.values())
        room = (free_bytes(model.device) - self._state_bytes) / 2
        self.passes = PassPlanner(self.scorer, settings, room, may_chunk=self._can_chunk())
        reuse_freed_memory()
        model.train()
        for module in model.modules():  # a shared prefix could not have a dropout mask for each row
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        self._policy = [each for name, each in self.parameters.items() if name.startswith("model.")]
        self._starting = [self._local(each.detach()).to("cpu", copy=True) for each in self._policy]
        groups = [{"params": self._policy}]
        if self.scorer.critic:
            groups.append({"params": list(self.scorer.critic.parameters())})
        self._optimiser = torch.optim.AdamW(groups, weight_decay=0.0, fused=True)  # it needs no copy of the weights

    def close(self) -> None:
        """Give the memory back, even though a caller may still hold the trainer."""
        vars(self).clear()
        free_memory()

    def working_bytes(self) -> int:
        """Estimate the memory that steps will need beside the weights."""
        self.passes.make_room([])
        return self._state_bytes + self.passes.pass_bytes(self.passes.batch_tokens)

    def count_left_out(self, examples: Sequence[Example]) -> int:
        """Count the rows of which a sequence has not fitted in memory."""
        return sum(not self.passes.fits(example.sequences) for example in examples)

    def score(self, sequences: Sequence[Tokens], temperature: float = 1.0, *, starting: bool = False) -> list[Scored]:
        """Score without gradients. With `starting`, use the weights as they were loaded, not any restored since."""
        with ExitStack() as held:
            if starting:
                held.enter_context(self._holding(self._starting))
            found = self._score([(sequence,) for sequence in sequences], temperature)
        for sequence in set(sequences) - found.keys():  # it was left out, and will be in every backward pass too
            zeros = np.zeros(len(sequence.trained), dtype=np.float32)
            found[sequence] = Scored(zeros, zeros if self.scorer.critic else None)
        return [found[sequence] for sequence in sequences]

    def _score(self, units: Sequence[Unit], temperature: float) -> dict[Tokens, Scored]:
        return self.passes.run(units, lambda batches: self.score_batches(batches, temperature))

    def score_batches(self, batches: Sequence[Batch], temperature: float) -> dict[Tokens, Scored]:
        """Score in this process alone."""
        found = {}
        with torch.no_grad(), self._computing():
            for batch in batches:
                for sequence, each in zip(_sequences(batch), self._forward(batch, Reading(temperature)), strict=True):
                    values = None if each.values is None else each.values.float().cpu().numpy()
                    found[sequence] = Scored(each.logprobs.cpu().numpy(), values)
        return found

    def backward(self, examples: Sequence[Example], objective: Objective) -> dict[str, float]:
        """Add one step's gradients, and return its means. Neither depends on the batches or the processes.

        A row that does not fit in memory is left out. The others keep their weights in the gradient.
        """
        units, count = list(objective.units(examples)), objective.count(examples)
        means = self._backward(units, objective, count)
        left_out = [Example(unit) for unit in units if not self.passes.fits(unit)]
        if not left_out:
            return means
        if len(left_out) == len(units):
            raise NoRowFits(f"No row of a step fits in memory. Lower train.max_length. Or: {LESS_MEMORY}")
        share = 1 - objective.count(left_out) / count
        return {name: mean / share for name, mean in means.items()}

    def _backward(self, units: Sequence[Unit], objective: Objective, count: float) -> dict[str, float]:
        earlier = {each: each.grad for each in self.parameters.values() if each.grad is not None}

        def attempt(batches: Sequence[Batch]) -> dict[str, float]:
            self._optimiser.zero_grad()  # an attempt that ran out of memory has left some of its own
            for each, gradient in earlier.items():
                each.grad = gradient.clone()
            return self.backward_batches(batches, objective, count)

        return self.passes.run(units, attempt)

    def backward_batches(self, batches: Sequence[Batch], objective: Objective, count: float) -> dict[str, float]:
        """Add gradients in this process alone. `count` is the whole step's."""
        means: dict[str, float] = defaultdict(float)
        with self._computing():
            for batch in batches:
                self.passes.make_room(batch)
                sums = objective.sums(batch, self._forward(batch, objective.reading))
                (sums["loss"] / count).backward()
                for name, total in sums.items():
                    means[name] += total.item() / count
        return dict(means)

    def update(self, rate: float, critic_rate: float = 0.0) -> float:
        """Apply and clear the gradients. Returns the policy's norm before clipping; if not finite, nothing moves."""
        norms = []
        with needing_memory(f"The optimiser's state does not fit. {LESS_MEMORY}"):
            for group, own_rate in zip(self._optimiser.param_groups, (rate, critic_rate), strict=False):
                group["lr"] = own_rate
                norm = torch.nn.utils.clip_grad_norm_(group["params"], self.settings.max_grad_norm)
                norms.append(float(self._whole(norm)))
            if math.isfinite(sum(norms)):
                self._optimiser.step()
            else:
                norms[0] = math.nan
        self._optimiser.zero_grad()
        return norms[0]

    def state(self) -> dict[str, Tensor]:
        """Return the trained weights, the critic and the optimiser's moments."""
        tensors: dict[str, Tensor] = dict(self.parameters)
        for name, each in self.parameters.items():
            tensors |= {f"{name}:{kind}": moment for kind, moment in self._optimiser.state.get(each, {}).items()}
        return {name: self._on_host(tensor) for name, tensor in tensors.items()}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take on a state. Raises `ValueError`, and changes nothing, if it is another model's."""
        shapes = {name: tensor.shape for name, tensor in tensors.items() if ":" not in name}
        if shapes != {name: each.shape for name, each in self.parameters.items()}:
            raise ValueError("its weights are not this adapter's")
        for name, each in self.parameters.items():
            keys = (f"{name}:{kind}" for kind in _MOMENTS)
            found = [tensors[key].shape for key in keys if key in tensors]
            if found and found != [(), each.shape, each.shape]:
                raise ValueError(f"the optimiser's state for {name} is damaged")
        self._restore(tensors)

    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        for name, each in self.parameters.items():
            each.detach().copy_(self._placed(tensors[name], each))
            if f"{name}:step" in tensors:
                moments = {"step": self._placed(tensors[f"{name}:step"], torch.empty(0)).to(each.device)}
                moments |= {kind: self._placed(tensors[f"{name}:{kind}"], each) for kind in _MOMENTS[1:]}
                self._optimiser.state[each] = moments

    def save(self, folder: Path) -> None:
        save_trained(self.adapted, folder, self._weights_to_save())

    def _computing(self) -> AbstractContextManager[None]:
        # Under autocast the adapter computes in the model's dtype, so peft's copy of each input is wasted.
        uncast: AbstractContextManager[None] = disable_input_dtype_casting(self.adapted, active=self._autocast)
        return uncast

    def _forward(self, batch: Batch, reading: Reading) -> list[Scores]:
        self.passes.batch = batch
        with torch.autocast(self.scorer.model.device.type, torch.bfloat16, enabled=self._autocast):
            scores: list[Scores] = self._module()(_sequences(batch), reading)
        return scores

    @contextmanager
    def _holding(self, weights: Sequence[Tensor]) -> Iterator[None]:
        held = [self._local(each.detach()) for each in self._policy]
        own = [each.to("cpu", copy=True) for each in held]
        try:
            _copy(held, weights)
            yield
        finally:
            _copy(held, own)

    # Several processes override the rest, since each may hold only a slice of a tensor.

    def _make_scorer(self, model: Any, critic: bool) -> Scorer:
        return Scorer(model, self.settings.packing, critic=critic, dtype=self._dtype, layout=self._cpu_layout)

    def _can_chunk(self) -> bool:
        return self.scorer.can_chunk()

    def _module(self) -> torch.nn.Module:
        return self.scorer

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor

    def _on_host(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to("cpu", copy=True).contiguous()

    def _placed(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.to(like.device, copy=True)

    def _weights_to_save(self) -> dict[str, Tensor] | None:
        """Gather the weights that `save` writes. None stands for the model's own."""
        return None


def _copy(targets: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    for target, weight in zip(targets, weights, strict=True):
        target.copy_(weight)
