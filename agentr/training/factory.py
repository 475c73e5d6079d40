"""Opens the trainer that suits how the command was launched: on one process, or on several."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from agentr.config import ModelSpec
from agentr.model.memory import needing_memory, reserving
from agentr.training.distributed.launch import current_group
from agentr.training.plan import fitted_to_memory
from agentr.training.trainable import load_trainable, training_dtype
from agentr.training.trainer import LESS_MEMORY, Trainer


@contextmanager
def open_trainer(spec: ModelSpec, start: Path | None, seed: int, *, critic: bool = False) -> Iterator[Trainer]:
    """Load the model with the adapter `start`, or a new one, and give its memory back when the block ends."""
    spec, group = fitted_to_memory(spec), current_group()
    with ExitStack() as held:
        with needing_memory(f"{spec.model} does not fit. {LESS_MEMORY}"):
            if group is None:
                trainer = _load_trainer(spec, start, seed, critic)
                held.callback(trainer.close)
            else:
                trainer = held.enter_context(group.lead(spec, start, seed, critic))
        held.enter_context(reserving(trainer.scorer.model.device, trainer.working_bytes()))
        yield trainer


def _load_trainer(spec: ModelSpec, start: Path | None, seed: int, critic: bool) -> Trainer:
    adapted = load_trainable(spec, start, seed)
    return Trainer(adapted, spec.train, critic=critic, dtype=training_dtype(spec.engine), kernels=spec.engine.kernels)
