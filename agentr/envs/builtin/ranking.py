"""The order of search results, for the environments that search."""

import numpy as np
from numpy.typing import NDArray


def best_hits(scores: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """Rank the `count` best documents that score at all. Unlike in bm25s's own top-k, ties keep their order."""
    hits = np.flatnonzero(scores)
    if len(hits) > count:
        hits = hits[scores[hits] >= np.partition(scores[hits], -count)[-count]]
    return hits[np.argsort(-scores[hits], kind="stable")[:count]]
