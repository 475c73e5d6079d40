"""Opens the trainer that suits how the command was launched: on one process, or on several."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentr.config import Settings
from agentr.model.memory import free_memory
from agentr.training.distributed.launch import current_leader
from agentr.training.trainable import load_trainable, training_dtype
from agentr.training.trainer import Trainer


@contextmanager
def open_trainer(settings: Settings, start: Path | None, seed: int, *, critic: bool = False) -> Iterator[Trainer]:
    leader = current_leader()
    if leader is not None:
        from agentr.training.distributed.parallel import open_distributed

        with open_distributed(leader, settings, start, seed, critic) as distributed:
            yield distributed
        return
    dtype = training_dtype(settings.engine)
    trainer = Trainer(load_trainable(settings, start, seed), settings.train, critic=critic, dtype=dtype)
    try:
        yield trainer
    finally:
        vars(trainer).clear()  # the caller's name for it outlives the block
        free_memory()
