"""What the trainer minimises. An objective returns sums, which are divided once by the whole step's count."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor
from torch.nn.functional import logsigmoid

from agentr.training.examples import Example
from agentr.training.packing import Unit

Scored = Callable[[Sequence[Unit]], Iterable[tuple[Unit, list[Tensor]]]]


class Objective(Protocol):
    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        """The sequences that must be scored together."""

    def prepare(self, examples: Sequence[Example], score: Scored) -> None:
        """Called before any update, with the starting model."""

    def count(self, examples: Sequence[Example]) -> int: ...

    def loss(self, unit: Unit, logprobs: list[Tensor]) -> Tensor: ...


class Sft:
    """The mean negative log-likelihood of the trained tokens."""

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        return ((sequence,) for example in examples for sequence in example.sequences)

    def prepare(self, examples: Sequence[Example], score: Scored) -> None:
        """It needs no reference."""

    def count(self, examples: Sequence[Example]) -> int:
        return sum(example.trained_tokens for example in examples)

    def loss(self, unit: Unit, logprobs: list[Tensor]) -> Tensor:
        return -logprobs[0].sum()


class Dpo:
    """Direct preference optimisation. The reference is the model as it was when training began."""

    def __init__(self, beta: float) -> None:
        self._beta = beta
        self._reference: dict[int, float] = {}

    def units(self, examples: Sequence[Example]) -> Iterator[Unit]:
        return (example.sequences for example in examples)

    def prepare(self, examples: Sequence[Example], score: Scored) -> None:
        for unit, logprobs in score(list(self.units(examples))):
            self._reference[id(unit)] = float(_margin(logprobs))

    def count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def loss(self, unit: Unit, logprobs: list[Tensor]) -> Tensor:
        return -logsigmoid(self._beta * (_margin(logprobs) - self._reference[id(unit)]))


def _margin(logprobs: list[Tensor]) -> Tensor:
    chosen, rejected = logprobs
    return chosen.sum() - rejected.sum()
