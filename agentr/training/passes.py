"""Keeping forward and backward passes within the device's memory."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from agentr.config import Train
from agentr.model.memory import OutOfMemory, free_memory, needing_memory
from agentr.model.sizes import activation_bytes, pass_bytes
from agentr.training.packing import Batch, Unit, unit_tokens
from agentr.training.scoring import Scorer

log = logging.getLogger(__name__)
T = TypeVar("T")


class PassPlanner:
    """Chooses the size of passes, and what they compute twice: ahead by an estimate, and again if memory runs out.

    None of that changes a gradient. Only a row that does not fit alone does, since it is left out.
    """

    def __init__(self, scorer: Scorer, settings: Train, room: float, *, may_chunk: bool) -> None:
        """`room` is what a pass may take, by the estimate, before anything is computed twice."""
        self.batch_tokens = settings.batch_tokens
        self.left_out: set[bytes] = set()  # the ids of the sequences that did not fit
        self.batch: Batch = []  # the one that is being computed
        self._scorer = scorer
        self._room = room
        self._may_checkpoint = settings.gradient_checkpointing is not False
        self._checkpointing = False
        self._may_chunk = may_chunk
        if settings.gradient_checkpointing:
            self._enable_checkpointing()

    def fits(self, unit: Unit) -> bool:
        return not self.left_out or all(sequence.ids.tobytes() not in self.left_out for sequence in unit)

    def pass_bytes(self, tokens: int) -> int:
        """Estimate the peak of a pass, as it would be computed now."""
        return pass_bytes(self._scorer.model, tokens, checkpointing=self._checkpointing, chunking=self._scorer.chunking)

    def make_room(self, batch: Batch) -> None:
        """Turn checkpointing and chunking on, from the first batch that may not fit without them."""
        tokens = max([self.batch_tokens, *map(unit_tokens, batch)])
        if tokens * activation_bytes(self._scorer.model) > self._room:
            self._enable_checkpointing()
        if self.pass_bytes(tokens) > self._room:
            self._enable_chunking()

    def run(self, units: Sequence[Unit], compute: Callable[[list[Batch]], T]) -> T:
        """Compute the units in batches. If memory runs out, start again in a way that needs less, and keep to it."""
        while True:
            self.batch = []
            try:
                with needing_memory("The gradients do not fit. Lower train.rank."):
                    return compute(self._scorer.batches(list(filter(self.fits, units)), self.batch_tokens))
            except OutOfMemory as error:
                if not self.batch:
                    raise
                self._need_less(error)
            free_memory()  # only now, since the error held on to the failed pass's activations

    def _need_less(self, error: OutOfMemory) -> None:
        if len(self.batch) > 1:
            self.batch_tokens = max(1, self.batch_tokens // 2)
            while len(self._scorer.batches(self.batch, self.batch_tokens)) == 1:
                self.batch_tokens //= 2
            log.warning("Memory ran out, so the step is redone with train.batch_tokens = %d.", self.batch_tokens)
        elif self._enable_checkpointing():
            log.warning("Memory ran out, so the step is redone with train.gradient_checkpointing = true.")
        elif self._enable_chunking():
            log.warning("Memory ran out, so the step is redone with the output layer in chunks.")
        else:
            longest = max(self.batch[0], key=lambda sequence: len(sequence.ids))
            self.left_out.add(longest.ids.tobytes())
            log.warning("A row of %d tokens does not fit, and is left out. %s", len(longest.ids), error.reason)

    def _enable_checkpointing(self) -> bool:
        """Return whether this changed anything."""
        model = self._scorer.model
        if not (self._may_checkpoint and model.supports_gradient_checkpointing):
            return False
        # transformers renamed it within the versions that vLLM and we support.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        self._checkpointing, self._may_checkpoint = True, False
        return True

    def _enable_chunking(self) -> bool:
        """Return whether this changed anything."""
        if self._scorer.chunking or not self._may_chunk:
            return False
        self._scorer.chunking = True
        return True
