"""One rank's work in training. Every process runs each method at the same time.

Only process 0 has an optimiser at work. It sends out the weights before each call, and the gradients are summed there.
"""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from peft import PeftConfig
from torch import Tensor
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from agentr.config import Engine, Settings, Train
from agentr.errors import UsageError
from agentr.model.loading import choose_device
from agentr.model.memory import free_memory
from agentr.training.distributed.rank import RankInfo
from agentr.training.examples import Example, Tokens
from agentr.training.objectives import Objective, Sft
from agentr.training.packing import Batch
from agentr.training.trainable import load_trainable
from agentr.training.trainer import Trainer

_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_DUMMY = Example((Tokens(np.arange(16, dtype=np.int32), np.array([15])),))
_SAMPLED_WEIGHTS = 64


class BatchShard(NamedTuple):
    batches: Sequence[Batch]
    dummy_passes: int  # they count for nothing: under FSDP, each process needs the others in every pass


class ShardResult(NamedTuple):
    result: Any
    computed_tokens: int


def device_of(engine: Engine, info: RankInfo) -> torch.device:
    """Each process of a machine takes the next GPU, counting from engine.device."""
    kind, _, first = (choose_device(engine).type if engine.device == "auto" else engine.device).partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (first or "0").isdecimal():
        raise UsageError(f"Several processes train on cuda, cuda:N or cpu, not on {kind}. Set engine.device.")
    if (needed := int(first or 0) + info.local_world_size) > (found := torch.cuda.device_count()):
        raise UsageError(
            f"{info.local_world_size} processes on a machine need GPUs up to cuda:{needed - 1}, and it shows "
            f"{found}. Lower --num_processes, or check CUDA_VISIBLE_DEVICES and engine.device."
        )
    return torch.device("cuda", int(first or 0) + info.local_rank)


def _fingerprint(adapted: Any) -> str:
    """Of every shape and dtype, and of the start of each frozen weight."""
    hashed = blake2b(digest_size=16)
    for name, each in adapted.named_parameters():
        hashed.update(f"{name} {each.shape} {each.dtype}".encode())
        if not each.requires_grad:
            hashed.update(each.flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy().tobytes())
    return hashed.hexdigest()


class Worker:
    trainer: Trainer

    def __init__(self, info: RankInfo, store: Store) -> None:
        self._info, self._store = info, store
        self._adapted: Any = None
        self._device = torch.device("cpu")

    def load(self, settings: Settings, start: Path | PeftConfig | None, seed: int) -> str:
        """Apart from `join`, since a download may take longer than a collective waits."""
        self._device = device_of(settings.engine, self._info)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        engine = settings.engine.model_copy(update={"device": str(self._device)})
        settings = settings.model_copy(update={"engine": engine})
        self._adapted = load_trainable(settings, start, seed, on_host=self._info.sharded)
        return _fingerprint(self._adapted)

    def join(self, group: str, make: Callable[[Any, Train], Trainer], settings: Train) -> bool:
        """The process group lasts only as long as the trainer. Returns whether rows are packed."""
        info, on_gpu, hook = self._info, self._device.type == "cuda", sys.excepthook
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=PrefixStore(group, self._store),
            rank=info.rank,
            world_size=info.world_size,
            timeout=_COLLECTIVE_TIMEOUT,
            device_id=self._device if on_gpu else None,
        )
        sys.excepthook = hook  # torch wraps it once more for each group
        if info.sharded:
            from agentr.training.distributed.sharding import shard_base

            shard_base(self._adapted.get_base_model(), self._device, info.world_size)
        self.trainer = make(self._adapted, settings)
        return self.trainer.scorer.packed

    def close(self) -> None:
        if hasattr(self, "trainer"):
            vars(self.trainer).clear()  # the caller's name for it outlives the block
            del self.trainer
            dist.destroy_process_group()
        self._adapted = None
        free_memory()

    def score(self, shard: BatchShard, temperature: float) -> ShardResult:
        trainer, before = self.trainer, self.trainer.scorer.computed_tokens
        self._broadcast_weights()
        scored = trainer.score_batches(shard.batches, temperature)
        trainer.score_batches([[_DUMMY.sequences]] * shard.dummy_passes, temperature)
        return ShardResult(scored, trainer.scorer.computed_tokens - before)

    def backward(self, shard: BatchShard, objective: Objective, count: float) -> ShardResult:
        trainer, before = self.trainer, self.trainer.scorer.computed_tokens
        self._broadcast_weights()
        means = trainer.backward_batches(shard.batches, objective, count)
        parameters = list(trainer.parameters.values())
        gradients = _take_gradients(parameters)
        trainer.backward_batches([[_DUMMY.sequences]] * shard.dummy_passes, Sft(), 1)
        _take_gradients(parameters)
        self._reduce_gradients(parameters, gradients)
        return ShardResult(means, trainer.scorer.computed_tokens - before)

    @torch.no_grad()
    def _broadcast_weights(self) -> None:
        parameters = list(self.trainer.parameters.values())
        flat = torch.cat([each.flatten() for each in parameters])
        dist.broadcast(flat, src=0)
        if self._info.rank:
            for each, weights in zip(parameters, flat.split([each.numel() for each in parameters]), strict=True):
                each.copy_(weights.view_as(each))

    def _reduce_gradients(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        """A weight that no process used keeps no gradient, as in one process: the optimiser would act on a zero."""
        pairs = zip(parameters, gradients, strict=True)
        pieces = [each.new_zeros(each.numel()) if own is None else own.flatten() for each, own in pairs]
        used = torch.tensor([own is not None for own in gradients], dtype=torch.float32, device=self._device)
        flat = torch.cat([*pieces, used])
        dist.reduce(flat, dst=0)
        if self._info.rank == 0:
            *sums, used = flat.split([*map(len, pieces), len(used)])
            for each, total, users in zip(parameters, sums, used.tolist(), strict=True):
                each.grad = total.view_as(each).to(each.dtype) if users else None


def _take_gradients(parameters: Sequence[Tensor]) -> list[Tensor | None]:
    gradients = [each.grad for each in parameters]
    for each in parameters:
        each.grad = None
    return gradients
