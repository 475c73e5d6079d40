"""Divide a step's attention into tiles of queries, and each tile's keys into spans that it reads once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from agentr.model.attention import Indices, Segment, shared_length

TILE = 32  # queries


class Plan(NamedTuple):
    slots: Indices  # every segment's path, end to end
    depths: Indices  # of each query
    tiles: Indices  # rows of: first query, end of the queries, first span, end of the spans
    spans: Indices  # rows of: first query, end of the queries, the path's start in `slots`, first depth, end depth


class _Piece(NamedTuple):
    """Some of a segment's queries, and the path up to the last of them."""

    first: int
    end: int
    offset: int
    keys: Indices


def plan_spans(segments: Sequence[Segment]) -> Plan:
    tiles: list[tuple[int, int, int, int]] = []
    spans: list[tuple[int, int, int, int, int]] = []
    for pieces in _tiles(segments):
        first = len(spans)
        spans += _spans(pieces, [shared_length(one.keys, other.keys) for one, other in pairwise(pieces)], 0)
        tiles.append((pieces[0].first, pieces[-1].end, first, len(spans)))
    tiles.sort(key=lambda tile: tile[0] - tile[1])  # small ones last, so that the threads end together
    depths = [np.arange(len(keys) - queries, len(keys)) for keys, queries in segments]
    slots = np.concatenate([segment.keys for segment in segments])
    return Plan(slots, np.concatenate(depths), np.array(tiles), np.array(spans))


def _tiles(segments: Sequence[Segment]) -> Iterator[list[_Piece]]:
    tile: list[_Piece] = []
    place = offset = 0
    for keys, queries in segments:
        for start in range(len(keys) - queries, len(keys), TILE):
            path = keys[: start + TILE]
            piece = _Piece(place, place + len(path) - start, offset, path)
            if tile and (piece.end - tile[0].first > TILE or tile[0].keys[0] != path[0]):
                yield tile
                tile = []
            tile.append(piece)
            place = piece.end
        offset += len(keys)
    yield tile


def _spans(pieces: list[_Piece], shared: list[int], start: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield what all the pieces share from depth `start` on, and then the same for each branch."""
    end = min(shared, default=len(pieces[0].keys))
    if end > start:
        yield pieces[0].first, pieces[-1].end, pieces[0].offset, start, end
    if shared:
        forks = [0, *(index for index, length in enumerate(shared, 1) if length == end), len(pieces)]
        for first, last in pairwise(forks):
            yield from _spans(pieces[first:last], shared[first : last - 1], end)
