"""BM25 search as Lucene does it.

bm25s cannot round document lengths as Lucene does, and without that many result pages come out in another order.
"""

import re
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import Stemmer

from agentr.envs.builtin.ranking import best_hits
from agentr.envs.builtin.webshop.products import Product

MAX_HITS = 50
_K1, _B = 0.9, 0.4
_EXACT_LENGTHS = 24
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be but by for if in into is it no not of on or such that the their then there these they "
        "this to was will with",
    )
)
# Unicode's word boundaries, closely enough: each ideograph or emoji is a word of its own.
_IDEOGRAPH = "\u3040-\u309f\u3400-\u9fff"
_EMOJI = (
    "\xa9\xae\u203c\u2049\u2122\u2139\u2194-\u2199\u21a9\u21aa\u231a\u231b\u23e9-\u23f3\u25aa\u25ab\u25b6\u25c0"
    "\u25fb-\u25fe\u2600-\u2605\u2607-\u2612\u2614-\u2685\u2690-\u2705\u2708-\u2712\u2714\u2716\u271d\u2721\u2728"
    "\u2733\u2734\u2744\u2747\u274c\u274e\u2753-\u2755\u2757\u2763-\u2767\u2795-\u2797\u27a1\u27b0\u27bf\u2b05-\u2b07"
    "\u2b1b\u2b1c\u2b50\u2b55\U0001f000-\U0001faff"
)
_RUN = f"[^\\W{_IDEOGRAPH}\xb2\xb3\xb9\xbc-\xbe\u2460-\u24ff\u2776-\u2793]+"
_JOIN = "(?<=[^\\W\\d_])[.':\u2019](?=[^\\W\\d_])|(?<=\\d)[.,;'\u2019\uff0c\uff1b](?=\\d)"
_WORD = re.compile(f"{_RUN}(?:(?:{_JOIN}){_RUN})*|[{_IDEOGRAPH}{_EMOJI}]")


def _term(word: str) -> str:
    """Give a word's stem, or nothing for a stop word."""
    if word.endswith(("'s", "\u2019s")):
        word = word[:-2]
    if word in _STOP_WORDS or not word.strip("_"):
        return ""
    if len(word) <= 2:  # Lucene leaves short words alone
        return word
    return str(Stemmer.Stemmer("porter", 0).stemWord(word))  # cheap to make, and not to be shared between threads


@lru_cache(maxsize=2**18)
def _terms(chunk: str) -> tuple[str, ...]:
    return tuple(filter(None, map(_term, _WORD.findall(chunk))))


def analyse(text: str) -> list[str]:
    # No word spans a space, and most chunks between spaces have been seen before.
    return list(chain.from_iterable(map(_terms, text.lower().split())))


def _document(product: Product) -> str:
    options = ", and ".join(f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], options])


def _stored_length(length: int) -> int:
    """Lucene keeps a length in one byte: four significant bits of what exceeds 24."""
    excess = length - _EXACT_LENGTHS
    if excess < 0:
        return length
    lost_bits = max(0, excess.bit_length() - 4)
    return _EXACT_LENGTHS + (excess >> lost_bits << lost_bits)


class SearchIndex:
    """For each term, the products that hold it and their ready-made scores."""

    def __init__(self, products: Sequence[Product]) -> None:
        self._products = sorted(products, key=lambda product: product.asin)  # so that ties go by asin
        self._terms: dict[str, int] = {}
        terms, frequencies, sizes, lengths = array("i"), array("f"), [], []
        for product in self._products:
            counts = Counter(analyse(_document(product)))
            terms.extend([self._terms.setdefault(term, len(self._terms)) for term in counts])
            frequencies.extend(counts.values())
            sizes.append(len(counts))
            lengths.append(counts.total())
        by_term = np.argsort(terms, kind="stable")
        self._holders = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)[by_term]
        spread = np.bincount(terms)
        self._starts = np.concatenate([[0], np.cumsum(spread)])
        documents = np.count_nonzero(lengths)
        rarity = np.log1p((documents - spread + 0.5) / (spread + 0.5)).astype(np.float32)
        relative = (
            np.array([_stored_length(length) for length in lengths], np.float32) * documents / max(1, sum(lengths))
        )
        frequency = np.asarray(frequencies)[by_term]
        saturation = (_K1 * (1 - _B + _B * relative)).astype(np.float32)[self._holders]
        self._scores = np.repeat(rarity, spread) * frequency / (frequency + saturation)
        self.search = lru_cache(maxsize=4096)(self._search)  # replay repeats its searches

    def _search(self, query: str) -> tuple[Product, ...]:
        scores = np.zeros(len(self._products))
        for term, repeats in Counter(analyse(query)).items():
            if (number := self._terms.get(term)) is not None:
                span = slice(self._starts[number], self._starts[number + 1])
                scores[self._holders[span]] += repeats * self._scores[span]
        return tuple(self._products[hit] for hit in best_hits(scores, MAX_HITS))
