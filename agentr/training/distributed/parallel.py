"""The trainer that every process runs. A step's rows are shared out, and torch joins the gradients."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from agentr.config import Train
from agentr.errors import UsageError
from agentr.model.memory import needing_memory
from agentr.training.distributed.calls import Calls
from agentr.training.examples import Tokens
from agentr.training.objectives import Objective, Sft
from agentr.training.packing import Batch, Unit, shard_batches, unit_tokens
from agentr.training.scoring import Scorer
from agentr.training.trainer import Scored, Trainer

_WEIGHTLESS = math.inf  # as a step's count, it makes a pass add nothing to the gradients


class ParallelTrainer(Trainer):
    method: str

    def __init__(self, calls: Calls, device: torch.device, adapted: Any, settings: Train, **options: Any) -> None:
        self._calls, self._device = calls, device
        super().__init__(adapted, settings, **options)

    def _shares(self, units: Sequence[Unit]) -> list[list[Batch]]:
        return shard_batches(units, self.scorer.batches, self.settings.batch_tokens, self._calls.size)

    def _gather(self, compute: Callable[[], Any]) -> list[Any]:
        """Collect each process's result. Each then knows the work of them all, and the rows that any left out."""
        before = self.scorer.computed_tokens
        own = (compute(), self.scorer.computed_tokens - before, self.passes.left_out)
        results, tokens, left_out = zip(*self._calls.gather(own), strict=True)
        self.scorer.computed_tokens = before + sum(tokens)
        self.passes.left_out.update(*left_out)
        return list(results)

    def _score_share(self, shares: list[list[Batch]], temperature: float) -> dict[Tokens, Scored]:
        raise NotImplementedError

    def _backward_share(self, shares: list[list[Batch]], objective: Objective, count: float) -> dict[str, float]:
        raise NotImplementedError

    def score(self, sequences: Sequence[Tokens], temperature: float = 1.0, *, starting: bool = False) -> list[Scored]:
        return self._score_together(sequences, temperature, starting)

    def _score_together(self, sequences: Sequence[Tokens], temperature: float, starting: bool) -> list[Scored]:
        with self._calls.together("_score_together", sequences, temperature, starting):
            return super().score(sequences, temperature, starting=starting)

    def _score(self, units: Sequence[Unit], temperature: float) -> dict[Tokens, Scored]:
        def own() -> dict[int, Scored]:
            found = self._score_share(self._shares(units), temperature)
            return {index: found[sequence] for index, (sequence,) in enumerate(units) if sequence in found}

        return {units[index][0]: scored for found in self._gather(own) for index, scored in found.items()}

    def _backward(self, units: Sequence[Unit], objective: Objective, count: float) -> dict[str, float]:
        size = self._calls.size
        with self._calls.together("_backward", units, objective, count):
            # torch takes the mean over the processes, so each divides its sums by its own part of the count.
            shares = self._gather(lambda: self._backward_share(self._shares(units), objective, count / size))
        means: dict[str, float] = defaultdict(float)
        for name, value in (entry for share in shares for entry in share.items()):
            means[name] += value / size
        return dict(means)

    def update(self, rate: float, critic_rate: float = 0.0) -> float:
        with self._calls.together("update", rate, critic_rate):
            return super().update(rate, critic_rate)

    def _restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Tell the other processes the shapes, and then send one tensor at a time. Only process 0 reads the file."""
        with self._calls.together("_restore", {name: tensor.to("meta") for name, tensor in tensors.items()}):
            super()._restore(tensors)

    def _placed(self, tensor: Tensor, like: Tensor) -> Tensor:
        whole = torch.empty_like(tensor, device="cpu")
        if self._calls.rank == 0:
            whole.copy_(tensor)
        dist.broadcast(whole, src=0)
        if isinstance(like, DTensor):
            return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
        return super()._placed(whole, like)


class _WithSpareWeight(torch.nn.Module):
    """DDP must look for unused weights, such as an expert that got no token, and it warns if there are none."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self.scorer, self.spare = scorer, torch.nn.Parameter(torch.zeros(1, device=scorer.model.device))

    def forward(self, *arguments: Any) -> Any:
        return self.scorer(*arguments)


class DdpTrainer(ParallelTrainer):
    """Each process holds the whole model."""

    method = "DDP"

    def _make_scorer(self, model: Any, critic: bool) -> Scorer:
        scorer = super()._make_scorer(model, critic)
        # The frozen weights have been compared and the others sent, so nothing is left to copy.
        self._ddp = DistributedDataParallel(
            _WithSpareWeight(scorer), init_sync=False, forward_sync_buffers=False, find_unused_parameters=True
        )
        return scorer

    def _module(self) -> torch.nn.Module:
        return self._ddp if torch.is_grad_enabled() else self.scorer

    def _own_units(self, shares: list[list[Batch]]) -> list[Unit]:
        return [unit for batch in shares[self._calls.rank] for unit in batch]

    def _score_share(self, shares: list[list[Batch]], temperature: float) -> dict[Tokens, Scored]:
        return Trainer._score(self, self._own_units(shares), temperature)

    def _backward_share(self, shares: list[list[Batch]], objective: Objective, count: float) -> dict[str, float]:
        """Work alone, so that passes may be redone, and then join the gradients in one short last pass."""
        with self._ddp.no_sync():
            means = Trainer._backward(self, self._own_units(shares), objective, count)
        short = Tokens(np.arange(16, dtype=np.int32), np.array([15]))
        self.backward_batches([[(short,)]], Sft(), _WEIGHTLESS)
        return means


class FsdpTrainer(ParallelTrainer):
    """Each process holds a slice of every weight, gradient and moment, and needs the others in every pass."""

    method = "FSDP"

    def _can_chunk(self) -> bool:
        return False  # the output layer is whole only during the model's own pass

    def _make_scorer(self, model: Any, critic: bool) -> Scorer:
        """Shard the model, which goes from host memory to the devices a layer at a time."""
        kinds = set(model._no_split_modules or ())
        embeddings = model.get_input_embeddings()  # they stay in the root, beside a head that may be tied to them
        layers = [m for m in model.modules() if type(m).__name__ in kinds and embeddings not in m.modules()]
        scalars = {each for each in model.parameters() if each.ndim == 0}
        if not layers or any(each.requires_grad for each in scalars):
            raise UsageError(f"FSDP cannot split the layers of {type(model).__name__}. Use --multi_gpu.")
        for each in scalars:
            each.data = each.data.to(self._device)
        mesh = init_device_mesh(self._device.type, (self._calls.size,))
        for module in (*reversed(layers), model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=scalars)
        model.set_reduce_scatter_unused_params(True)  # an expert may get no token in one process
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no logits are changed in place
        scorer = super()._make_scorer(model, critic)
        if scorer.critic is not None:
            fully_shard(scorer.critic, mesh=mesh, reshard_after_forward=True)
        return scorer

    def _fillers(self, shares: list[list[Batch]]) -> list[Batch]:
        """Repeat the step's shortest row until this process has as many batches as the first."""
        units = [unit for share in shares for batch in share for unit in batch]
        shortest = sorted(units, key=unit_tokens)[:1]
        return [shortest] * (len(shares[0]) - len(shares[self._calls.rank]))

    def _score_share(self, shares: list[list[Batch]], temperature: float) -> dict[Tokens, Scored]:
        with needing_memory("Lower train.batch_tokens, or use more processes."):
            found = self.score_batches(shares[self._calls.rank], temperature)
            self.score_batches(self._fillers(shares), temperature)
        return found

    def _backward_share(self, shares: list[list[Batch]], objective: Objective, count: float) -> dict[str, float]:
        with needing_memory("Lower train.batch_tokens, or use more processes."):
            means = self.backward_batches(shares[self._calls.rank], objective, count)
            self.backward_batches(self._fillers(shares), objective, _WEIGHTLESS)
        return means

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _on_host(self, tensor: Tensor) -> Tensor:
        whole = self._whole(tensor.detach())
        if self._calls.rank:
            return torch.empty(0)
        return super()._on_host(whole)

    def state(self) -> dict[str, Tensor]:
        with self._calls.together("state"):
            return super().state()

    def _weights_to_save(self) -> dict[str, Tensor]:
        with self._calls.together("_weights_to_save"):
            # A tied weight is named only once among the parameters, as it is in a model's file.
            trained = {name for name, each in self.adapted.named_parameters() if each.requires_grad}
            kept = trained | {name for name, _ in self.adapted.named_buffers()}
            return {name: self._on_host(each) for name, each in self.adapted.state_dict().items() if name in kept}
