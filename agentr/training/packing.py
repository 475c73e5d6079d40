"""Pack sequences that share prefixes into one tree, laid out depth first, so that each token is computed once."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from agentr.model.attention import Indices, Segment, shared_length
from agentr.training.examples import Tokens

Unit = tuple[Tokens, ...]  # sequences that an objective needs in one pass
Batch = list[Unit]


def unit_tokens(unit: Unit) -> int:
    return sum(len(sequence.ids) for sequence in unit)


@dataclass(frozen=True)
class Pack:
    tokens: Indices
    depths: Indices
    segments: list[Segment]
    paths: list[Indices]  # for each sequence, in the order given, the places of its tokens


def pack_tree(sequences: Sequence[Tokens]) -> Pack:
    """Merge sequences into one tree. A sequence's last token predicts nothing, so it is left out."""
    tokens, depths, segments = [], [], []
    paths = [np.empty(0, dtype=np.int64)] * len(sequences)
    last_ids, path, size = np.empty(0, dtype=np.int32), np.empty(0, dtype=np.int64), 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].ids[:-1].tobytes()):
        ids = sequences[index].ids[:-1]
        shared = shared_length(last_ids, ids)
        new = len(ids) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + new)])
        if new:
            tokens.append(ids[shared:])
            depths.append(np.arange(shared, len(ids)))
            segments.append(Segment(path, new))
        last_ids, size = ids, size + new
    return Pack(np.concatenate(tokens).astype(np.int64), np.concatenate(depths), segments, paths)


def split_packed(units: Sequence[Unit], budget: int) -> list[Batch]:
    """Split into batches whose trees hold at most `budget` tokens. A unit that is larger goes alone."""
    batches: list[Batch] = []
    last, size = np.empty(0, dtype=np.int32), 0
    for unit in sorted(units, key=lambda unit: unit[0].ids.tobytes()):
        first = unit[0].ids
        alone = len(first) + sum(len(other.ids) - shared_length(first, other.ids) for other in unit[1:])
        added = alone - shared_length(last, first)
        if not batches or size + added > budget:
            batches.append([])
            size, added = 0, alone
        batches[-1].append(unit)
        last, size = first, size + added
    return batches


def _width(unit: Unit) -> int:
    return max(len(sequence.ids) for sequence in unit)


def split_padded(units: Sequence[Unit], budget: int) -> list[Batch]:
    """Split into batches of separate rows that hold at most `budget` tokens, padding included."""
    batches: list[Batch] = []
    rows = 0
    for unit in sorted(units, key=_width):
        if not batches or (rows + len(unit)) * _width(unit) > budget:
            batches.append([])
            rows = 0
        batches[-1].append(unit)
        rows += len(unit)
    return batches


def shard_batches(
    units: Sequence[Unit], split: Callable[[Sequence[Unit], int], list[Batch]], budget: int, world_size: int
) -> list[list[Batch]]:
    """Deal batches to several processes: as few rounds as the budget allows, made as even as they can be.

    No rank has more batches than the first.
    """
    room = -(-len(split(units, budget)) // world_size) * world_size
    least = bisect_left(range(budget), True, lo=1, key=lambda smaller: len(split(units, smaller)) <= room)
    batches = split(units, least)
    return [batches[rank::world_size] for rank in range(world_size)]
