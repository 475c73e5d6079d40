"""The trainer of process 0, which deals each call's batches out to all the processes."""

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
from agentr.training.distributed.rank import Done, Part, Share
from agentr.training.examples import Tokens
from agentr.training.objectives import Objective
from agentr.training.packing import Batch, Unit, deal
from agentr.training.trainer import Scored, Trainer, by_sequence

log = logging.getLogger(__name__)


class LeadingTrainer(Trainer):
    """Updates, states and saved adapters are process 0's alone, and so the same as with one process."""

    def __init__(self, leader: Leader, part: Part, adapted: Any, settings: Train, *, critic: bool) -> None:
        super().__init__(adapted, settings, critic=critic)
        self._leader, self._part = leader, part

    def _spread(self, method: str, units: Sequence[Unit], *arguments: Any) -> list[tuple[list[Batch], Any]]:
        """Each process's batches, and what it made of them."""
        seat = self._leader.seat
        hands = deal(units, self.scorer.batches, self.settings.batch_tokens, seat.size)
        shares = [Share(hand, len(hands[0]) - len(hand) if seat.sharded else 0) for hand in hands]
        done: list[Done] = self._leader.together(self._part, method, [(share, *arguments) for share in shares])
        self.scorer.computed_tokens += sum(each.computed_tokens for each in done[1:])
        return [(hand, each.result) for hand, each in zip(hands, done, strict=True)]

    def _score(self, units: Sequence[Unit], temperature: float) -> dict[Tokens, Scored]:
        found: dict[Tokens, Scored] = {}
        for batches, scored in self._spread("score", units, temperature):
            found |= by_sequence(batches, scored)
        return found

    def _backward(self, units: Sequence[Unit], objective: Objective, count: float) -> dict[str, float]:
        means: dict[str, float] = defaultdict(float)
        for _, own in self._spread("backward", units, objective, count):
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
def open_leading(leader: Leader, settings: Settings, start: Path | None, seed: int, critic: bool) -> Iterator[Trainer]:
    seat, others = leader.seat, leader.seat.size - 1
    part, group = Part(seat, leader.store), uuid4().hex
    together = partial(leader.together, part)
    # Other settings may hold keys.
    needed = Settings(
        model=settings.model, engine=settings.engine.model_copy(update={"vllm": {}}), train=settings.train
    )
    shape = None if start is None else _shape_of(start)
    try:
        loaded = together("load", [(needed, start, seed)] + [(needed, shape, seed)] * others)
        _require_alike(loaded, f"loaded different weights for {settings.model}")
        makers = [partial(LeadingTrainer, leader, part, critic=critic)] + [partial(Trainer, critic=critic)] * others
        packed = together("join", [(group, make, settings.train) for make in makers])
        _require_alike(packed, "differ on whether rows can be packed")
        log.info("%d processes train, by %s.", seat.size, "FSDP" if seat.sharded else "DDP")
        yield part.trainer
    finally:
        if leader.whole:
            together("close", [()] * seat.size)
