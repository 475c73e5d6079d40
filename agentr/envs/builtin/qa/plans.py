"""The queries of a demonstration. Each uses only words that the model has been shown by then."""

import re
from collections.abc import Awaitable, Callable, Iterator, Sequence

from agentr.envs.builtin.qa.metrics import holds_answer, words
from agentr.envs.builtin.qa.questions import Hop, Passage, Question

_QUALIFIER = re.compile(r"\s*\([^()]*\)$")


async def plan_queries(
    question: Question, search: Callable[[str], Awaitable[Sequence[Passage]]], limit: int
) -> list[str]:
    """Search for one supporting paragraph after another, while some query can reach one that is missing."""
    queries: list[str] = []
    seen: list[Passage] = []
    while len(queries) < limit:
        text = " ".join([question.text, *(f"{title} {body}" for title, body in seen)])
        titles = {passage.title for passage in seen}
        # A title may have several paragraphs, so the last hop stays open until the answer has been seen.
        missing = [hop for hop in question.hops if hop.title not in titles] or (
            [] if holds_answer(text, question.answers) else list(question.hops[-1:])
        )
        for hop, query in _candidates(question, missing, set(words(text))):
            found = await search(query)
            if any(passage.title == hop.title and passage not in seen for passage in found):
                queries.append(query)
                seen += found
                break
        else:
            break
    return queries or [question.text][:limit]


def _candidates(question: Question, missing: Sequence[Hop], known: set[str]) -> Iterator[tuple[Hop, str]]:
    """The most natural first: a name that was shown, then the dataset's sub-question, then the whole question."""
    names = [(hop, _QUALIFIER.sub("", hop.title)) for hop in missing]
    names = [(hop, name) for hop, name in names if words(name) and known.issuperset(words(name))]
    yield from names
    for hop in missing:
        if kept := [word for word in hop.question.split() if words(word) and known.issuperset(words(word))]:
            yield hop, " ".join(kept)
    yield from ((hop, question.text) for hop in missing)
    yield from ((hop, f"{name} {question.text}") for hop, name in names)
