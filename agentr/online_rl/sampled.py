"""Rows of the very ids that were sampled. Decoding a reply and encoding it again could give others."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agentr.errors import BackendError
from agentr.samplers.base import Completion
from agentr.training.examples import Example, Floats, Tokens


def joined(parts: Iterable[Any]) -> Floats:
    return np.concatenate(list(parts), dtype=np.float32)


def sampled_example(samples: Sequence[Completion], group: str = "") -> Example:
    """Make a row that trains the sampled ids. Turns share a sequence while each prompt extends the last reply."""
    sequences: list[Tokens] = []
    ids: list[int] = []
    trained: list[int] = []
    for sample in samples:
        prompt, reply = list(sample.prompt_ids), list(sample.token_ids)
        if not (prompt and reply and len(reply) == len(sample.logprobs)):
            raise BackendError("The backend did not give the sampled ids, each with its log-probability.")
        if prompt[: len(ids)] != ids:
            sequences.append(Tokens(np.array(ids, dtype=np.int32), np.array(trained)))
            trained = []
        ids = prompt + reply
        trained += range(len(prompt), len(ids))
    example = Example((*sequences, Tokens(np.array(ids, dtype=np.int32), np.array(trained))), group)
    return with_values(example, sampled=joined(sample.logprobs for sample in samples))


def with_values(example: Example, **arrays: NDArray[Any] | None) -> Example:
    """Hand each sequence its part of arrays that run over all of the row's trained tokens."""
    sequences, start = [], 0
    for sequence in example.sequences:
        end = start + len(sequence.trained)
        own: dict[str, Any] = {n: a[start:end].astype(np.float32) for n, a in arrays.items() if a is not None}
        sequences.append(replace(sequence, **own))
        start = end
    assert all(array is None or len(array) == start for array in arrays.values())
    return replace(example, sequences=tuple(sequences))
