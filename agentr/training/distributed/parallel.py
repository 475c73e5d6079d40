"""The trainer of process 0, which shards each call's batches over all the ranks."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

from peft import PeftConfig

from agentr.config import Settings, Train
from agentr.errors import UsageError
from agentr.model.source import adapter_config
from agentr.training.distributed.process_group import Leader
from agentr.training.distributed.worker import BatchShard, ShardResult, Worker
from agentr.training.examples import Tokens
from agentr.training.objectives import Objective
from agentr.training.packing import Batch, Unit, shard_batches
from agentr.training.trainer import Scored, Trainer, by_sequence

log = logging.getLogger(__name__)


class DistributedTrainer(Trainer):
    """Updates, states and saved adapters are process 0's alone, and so the same as with one process."""

    def __init__(self, leader: Leader, worker: Worker, adapted: Any, settings: Train, *, critic: bool) -> None:
        super().__init__(adapted, settings, critic=critic)
        self._leader, self._worker = leader, worker

    def _scatter(self, method: str, units: Sequence[Unit], *arguments: Any) -> list[tuple[list[Batch], Any]]:
        """Each process's batches, and what it made of them."""
        info = self._leader.info
        by_rank = shard_batches(units, self.scorer.batches, self.settings.batch_tokens, info.world_size)
        shards = [BatchShard(batches, len(by_rank[0]) - len(batches) if info.sharded else 0) for batches in by_rank]
        done: list[ShardResult] = self._leader.call_all(self._worker, method, [(shard, *arguments) for shard in shards])
        self.scorer.computed_tokens += sum(each.computed_tokens for each in done[1:])
        return [(batches, each.result) for batches, each in zip(by_rank, done, strict=True)]

    def _score(self, units: Sequence[Unit], temperature: float) -> dict[Tokens, Scored]:
        found: dict[Tokens, Scored] = {}
        for batches, scored in self._scatter("score", units, temperature):
            found |= by_sequence(batches, scored)
        return found

    def _backward(self, units: Sequence[Unit], objective: Objective, count: float) -> dict[str, float]:
        means: dict[str, float] = defaultdict(float)
        for _, own in self._scatter("backward", units, objective, count):
            for name, value in own.items():
                means[name] += value
        return dict(means)


def _shape_of(start: Path) -> PeftConfig:
    """All that the others need of an adapter, so that their machines need not see the run folder."""
    adapter_config(start)
    try:
        config = PeftConfig.from_pretrained(str(start))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The adapter {start} cannot be used: {str(error)[:300]}") from error
    config.inference_mode = False
    return config


def _require_alike(answers: Sequence[object], difference: str) -> None:
    for rank, answer in enumerate(answers):
        if answer != answers[0]:
            raise UsageError(
                f"Processes 0 and {rank} {difference}. Give every machine the same model files, packages and kind of "
                "device."
            )


@contextmanager
def open_distributed(
    leader: Leader, settings: Settings, start: Path | None, seed: int, critic: bool
) -> Iterator[Trainer]:
    info, others = leader.info, leader.info.world_size - 1
    worker, group = Worker(info, leader.store), uuid4().hex
    call_all = partial(leader.call_all, worker)
    # Other settings may hold keys.
    needed = Settings(
        model=settings.model, engine=settings.engine.model_copy(update={"vllm": {}}), train=settings.train
    )
    shape = None if start is None else _shape_of(start)
    try:
        loaded = call_all("load", [(needed, start, seed)] + [(needed, shape, seed)] * others)
        _require_alike(loaded, f"loaded different weights for {settings.model}")
        distributed = partial(DistributedTrainer, leader, worker, critic=critic)
        makers = [distributed] + [partial(Trainer, critic=critic)] * others
        packed = call_all("join", [(group, make, settings.train) for make in makers])
        _require_alike(packed, "differ on whether rows can be packed")
        log.info("%d processes train, by %s.", info.world_size, "FSDP" if info.sharded else "DDP")
        yield worker.trainer
    finally:
        if leader.intact:
            call_all("close", [()] * info.world_size)
