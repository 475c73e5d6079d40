"""The queries of a demonstration. Each uses only words that the model has been shown by then.

A demonstration searches for one supporting paragraph after another, then gives the right answer, even if no search
showed it. A query uses only words from the question and earlier results: a paragraph's title, MuSiQue's sub-question,
or the question. Which of these to use is decided by trying them, so a model will do worse.

`protocol = "tags"` and `terse = true` make a demonstration's replies 13 tokens on average, against 26. The table below
is for 200 questions of HotpotQA's dev set, in a pool of the paragraphs of 300 HotpotQA and 100 MuSiQue questions.
Tokens are SmolLM2's, with 5 added for each message's header.

The two shares say how often the question itself, and the demonstration, retrieve the answer.

    searches  passages  passage_characters           by the question  by the demonstration  tokens
    1         1         300                          29.5%            29.5%                 172
    1         2         300                          38.5%            33.0%                 245
    1         3         200                          38.5%            30.5%                 260
    2         1         300                          29.5%            58.0%                 231
    4         3         600, and the default prompt  51.0%            80.5%                 838
"""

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
        missing = [hop for hop in question.hops if hop.title not in titles]
        if not missing and not holds_answer(text, question.answers):
            missing = list(question.hops[-1:])  # a title may have several paragraphs, so the last hop stays open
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
