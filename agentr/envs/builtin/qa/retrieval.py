"""Where passages come from: BM25 over the pooled paragraphs, or the user's retrieval server.

By default, BM25 (bm25s; k1 0.9, b 0.4) ranks the paragraphs of all questions of both splits. That pool is far smaller
than the Wikipedia that the papers search, so scores cannot be compared with theirs. The index is built in memory at
each start. Reading and indexing 100,000 paragraphs took 10 s of CPU time and 420 MB, on 2 virtual cores of an Intel
Xeon (Ice Lake).

`url` names a server in the style of Search-R1's:

    POST /retrieve   {"queries": ["..."], "topk": 3, "return_scores": true}
                     {"result": [[{"document": {"contents": "TITLE, a line end, then TEXT"}, "score": 1.5}]]}

A passage may instead have `title` and `text`, with or without `document` around it. An answer may have 16 MB. Results
are recorded, so replay does not ask again. A failing server fails the task, and is never scored. It was tested against
a stand-in.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol
from urllib.parse import urlsplit

import orjson

from agentr.envs.builtin.qa.metrics import words
from agentr.envs.builtin.qa.questions import Passage
from agentr.envs.builtin.ranking import best_hits
from agentr.errors import EnvironmentFault

MAX_REPLY_BYTES = 16_000_000


class Retriever(Protocol):
    async def search(self, query: str, count: int) -> Sequence[Passage]: ...


class Bm25:
    def __init__(self, passages: Sequence[Passage]) -> None:
        import bm25s
        from bm25s.stopwords import STOPWORDS_EN

        self._passages = passages
        self._stop_words = frozenset(STOPWORDS_EN)
        self._numbers: dict[str, int] = {}
        documents = [
            [self._numbers.setdefault(term, len(self._numbers)) for term in self._terms(f"{title} {title} {text}")]
            for title, text in passages  # the title counts twice, since queries mostly name things
        ]
        self._index = bm25s.BM25(k1=0.9, b=0.4)
        self._index.index((documents, dict(self._numbers)), show_progress=False)
        self._best = lru_cache(maxsize=16_384)(self._rank)  # replay repeats its searches

    async def search(self, query: str, count: int) -> Sequence[Passage]:
        return self._best(query, count)

    def _terms(self, text: str) -> list[str]:
        return [word for word in words(text) if word not in self._stop_words]

    def _rank(self, query: str, count: int) -> tuple[Passage, ...]:
        if not (known := [self._numbers[term] for term in self._terms(query) if term in self._numbers]):
            return ()
        scores = self._index.get_scores_from_ids(known)
        return tuple(self._passages[hit] for hit in best_hits(scores, count))


class RetrievalServer:
    """Speaks Search-R1's `/retrieve`. Its failures are faults, never an observation that the model is blamed for."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("url may hold no key or query. Put the key in api_key, which is never stored.")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must look like http://HOST:PORT/retrieve.")
        self._url = url
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def search(self, query: str, count: int) -> Sequence[Passage]:
        import aiohttp

        body = {"queries": [query], "topk": count, "return_scores": True}
        received = bytearray()
        try:
            async with aiohttp.request(
                "POST", self._url, json=body, headers=self._headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise self._fault(f"answered with status {response.status}")
                async for chunk in response.content.iter_any():
                    received += chunk
                    if len(received) > MAX_REPLY_BYTES:
                        raise self._fault(f"sent more than {MAX_REPLY_BYTES:,} bytes")
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise self._fault(f"cannot be reached ({type(error).__name__})") from error
        try:
            (hits,) = orjson.loads(received)["result"]
            if not isinstance(hits, list):
                raise TypeError
            return [_passage(hit.get("document", hit)) for hit in hits[:count]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._fault('did not answer with {"result": [[passages]]}') from error

    def _fault(self, what: str) -> EnvironmentFault:
        return EnvironmentFault(
            f"The retrieval server at {self._url} {what}. Check envs.qa.url; see docs/environments.md."
        )


def _passage(document: Any) -> Passage:
    if "text" in document:
        title, text = document.get("title") or "", document["text"]
    elif "\n" in document["contents"]:  # the title in quotes, then the text
        title, text = document["contents"].split("\n", 1)
    else:
        title, text = "", document["contents"]
    return Passage(title.strip().strip('"'), " ".join(text.split()))
