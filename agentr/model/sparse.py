"""Attention that reads keys and values where they lie, for a CPU's queries that share few of them.

A dense block first copies its keys together, which takes longer than one query's attention to them. Here the scores
are a sampled matrix product and the output is a weighted embedding bag: both kernels take the places of their rows.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from agentr.model.attention import Indices
from agentr.model.blocks import Block

# Measured costs, in units of one query's attention to one key here.
_DENSE_BLOCK, _DENSE_KEY, _DENSE_PAIR = 800, 1.5, 0.2
_LEAST_FILL = 0.75  # paths are padded to the longest of their bucket


def is_cheaper_sparse(block: Block) -> bool:
    pairs = sum(len(segment.keys) * segment.queries for segment, _ in block.segments)
    return pairs < _DENSE_BLOCK + block.keys * (_DENSE_KEY + _DENSE_PAIR * block.queries)


def sparse_buckets(blocks: Sequence[Block]) -> list["SparseBucket"]:
    """The blocks' queries, in groups whose paths have similar lengths."""
    paths: dict[int, Indices] = {}
    for block in blocks:
        ends = (keys[: len(keys) - back] for (keys, queries), _ in block.segments for back in reversed(range(queries)))
        paths |= enumerate(ends, block.start)
    groups: list[list[int]] = []
    for place in sorted(paths, key=lambda place: -len(paths[place])):
        if not groups or len(paths[place]) < _LEAST_FILL * len(paths[groups[-1][0]]):
            groups.append([])
        groups[-1].append(place)
    # In the row's order, neighbours read the same keys.
    return [SparseBucket({place: paths[place] for place in sorted(group)}) for group in groups]


class SparseBucket:
    """`paths` gives each query's keys, by the query's place in the flat row."""

    def __init__(self, paths: dict[int, Indices]) -> None:
        self.places = torch.tensor(list(paths))
        self._paths = list(paths.values())
        self._patterns: dict[int | None, tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """From all queries, as (tokens, heads, size), to this bucket's (queries, key heads, group, size)."""
        heads, size = query.shape[1:]
        if window not in self._patterns:
            self._patterns[window] = self._pattern(heads, keys, window)
        scores, padding = self._patterns[window]
        rows = query.index_select(0, self.places).view(-1, size).to(keys.dtype)
        torch.sparse.sampled_addmm(scores, rows, keys.view(-1, size).T, beta=0, alpha=scale, out=scores)
        weights = scores.values().view(len(self.places), heads, -1).add_(padding).softmax(dim=-1)
        output = embedding_bag(
            scores.col_indices(),
            values.flatten(0, 1),
            scores.crow_indices(),
            mode="sum",
            per_sample_weights=weights.view(-1).to(values.dtype),
            include_last_offset=True,
        )
        return output.view(len(self.places), len(keys), -1, values.shape[-1])

    def _pattern(self, heads: int, keys: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """A sparse matrix with a row for each query and head, and what hides its padding."""
        key_heads, capacity, _ = keys.shape
        paths = [path[-window:] if window else path for path in self._paths]
        width = max(map(len, paths))
        slots = np.empty((len(paths), 1, width), dtype=np.int32)
        padding = np.zeros(slots.shape, dtype=np.float32)
        for row, path in enumerate(paths):
            slots[row, 0, : len(path)], slots[row, 0, len(path) :] = path, path[-1]
            padding[row, 0, len(path) :] = -1e30  # finite, since the next product multiplies what it overwrites by 0
        offsets = (np.arange(heads, dtype=np.int32) // (heads // key_heads) * capacity)[:, None]
        columns = torch.from_numpy((slots + offsets).ravel())
        starts = torch.arange(0, len(columns) + 1, width, dtype=torch.int32)
        shape = (len(paths) * heads, key_heads * capacity)
        # A row's columns repeat and are not sorted. Neither kernel minds, which the engine's probe confirms.
        with warnings.catch_warnings(action="ignore"):  # "sparse CSR support is in beta"
            scores = torch.sparse_csr_tensor(
                starts, columns, keys.new_zeros(len(columns)), shape, check_invariants=False
            )
        return scores, torch.from_numpy(padding)
