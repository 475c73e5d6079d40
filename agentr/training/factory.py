"""Opens the trainer that suits how the command was launched: on one process, or on several."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentr.config import ModelSpec
from agentr.model.memory import free_memory, needing_memory, reserving
from agentr.training.distributed.launch import current_group
from agentr.training.trainable import load_trainable, training_dtype
from agentr.training.trainer import LESS_MEMORY, Trainer


@contextmanager
def open_trainer(settings: ModelSpec, start: Path | None, seed: int, *, critic: bool = False) -> Iterator[Trainer]:
    group = current_group()
    opening = _alone if group is None else group.lead
    with ExitStack() as held:
        with needing_memory(f"{settings.model} does not fit. {LESS_MEMORY}"):
            trainer = held.enter_context(opening(settings, start, seed, critic))
        held.enter_context(reserving(trainer.scorer.model.device, trainer.working_bytes()))
        yield trainer


@contextmanager
def _alone(settings: ModelSpec, start: Path | None, seed: int, critic: bool) -> Iterator[Trainer]:
    dtype = training_dtype(settings.engine)
    kernels = settings.engine.kernels
    trainer = Trainer(
        load_trainable(settings, start, seed), settings.train, critic=critic, dtype=dtype, kernels=kernels
    )
    try:
        yield trainer
    finally:
        vars(trainer).clear()  # the caller's name for it outlives the block
        free_memory()
