"""One record of HotpotQA (as its authors or the Hub lay it out), of MuSiQue or of FlashRAG, as a `Question`."""

import re
from collections import Counter
from typing import Any, NamedTuple

from agentr.files import sanitize
from agentr.importers.fields import BadRow, SkippedRow, decoded, fields_of, shown, shown_keys, weight_of
from agentr.seeds import digest

_ANSWER_KEYS = ("answer", "answers", "golden_answers", "answer_aliases")


class Passage(NamedTuple):
    title: str
    text: str


class Hop(NamedTuple):
    """A supporting paragraph, and the dataset's own question for it, if it has one."""

    title: str
    question: str = ""


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...]
    hops: tuple[Hop, ...]
    passages: tuple[Passage, ...]
    guess: tuple[str, str] | None = None  # a blind query and answer, to demonstrate the format and nothing more


def read_question(value: Any, notes: Counter[str]) -> Question:
    row = fields_of(value, "a row")
    if "question" not in row:
        raise BadRow(f"expected question and answer, but the row has {shown_keys(row)}")
    text = _text(row["question"], "question")
    if not weight_of(row.get("answerable", True), "answerable"):
        raise SkippedRow("marked as unanswerable")
    given = [answer for key in _ANSWER_KEYS for answer in _answers(row.get(key, []), key)]
    answers = tuple(dict.fromkeys(filter(None, (_text(answer, "an answer") for answer in given))))
    if not (text and answers):
        raise SkippedRow("no question or no answer")
    passages, hops = _musique(row) if "paragraphs" in row else _hotpot(_with_flashrag_context(row))
    titles = {passage.title for passage in passages}
    notes["kept, though a supporting paragraph is absent"] += bool(titles) and any(h.title not in titles for h in hops)
    name = _text(row.get("_id", row.get("id", "")), "the id") or digest(text)
    return Question(name, text, answers, tuple(dict.fromkeys(hops)), tuple(passages))


def _answers(value: Any, key: str) -> list[Any]:
    """One answer or a list. A table holds a list as text, but a lone `answer` may just look like one."""
    listed = value if key == "answer" else decoded(value)
    if isinstance(listed, dict) and "text" in listed:  # SQuAD's
        listed = listed["text"]
    return listed if isinstance(listed, list) else [value]


def _with_flashrag_context(row: dict[str, Any]) -> dict[str, Any]:
    """FlashRAG keeps a dataset's other columns under `metadata`. Its 2WikiMultihopQA calls the sentences `content`."""
    metadata = row.get("metadata")
    if not isinstance(metadata, dict) or not isinstance(metadata.get("context"), dict):
        return row
    context = metadata["context"]
    sentences = context.get("sentences") or context.get("content")
    if not sentences:
        return row
    facts = metadata.get("supporting_facts") or []
    return {"context": context | {"sentences": sentences}, "supporting_facts": facts} | row


def _hotpot(row: dict[str, Any]) -> tuple[list[Passage], list[Hop]]:
    passages = []
    for title, sentences in _pairs(row.get("context", []), "context", "sentences"):
        parts = [sentences] if isinstance(sentences, str) else _list(sentences, "a paragraph's sentences")
        text = " ".join(filter(None, (_text(part, "a sentence") for part in parts)))
        passages.append(Passage(_text(title, "a title"), text))
    facts = _pairs(row.get("supporting_facts", []), "supporting_facts", "sent_id")
    return passages, [Hop(_text(title, "a title")) for title, _ in facts]


def _musique(row: dict[str, Any]) -> tuple[list[Passage], list[Hop]]:
    paragraphs = [fields_of(item, "a paragraph") for item in _list(row["paragraphs"], "paragraphs")]
    passages = [
        Passage(_text(item.get("title", ""), "a title"), _text(item.get("paragraph_text"), "paragraph_text"))
        for item in paragraphs
    ]
    titles = {_text(item.get("idx", place), "idx"): passages[place].title for place, item in enumerate(paragraphs)}
    steps = [fields_of(item, "a step") for item in _list(row.get("question_decomposition", []), "the decomposition")]
    answers = {f"#{number}": _text(step.get("answer", ""), "an answer") for number, step in enumerate(steps, 1)}
    hops = []
    for step in steps:
        asked = re.sub(r"#\d+", lambda found: answers.get(found[0], ""), _text(step.get("question", ""), "a question"))
        if idx := _text(step.get("paragraph_support_idx", ""), "paragraph_support_idx"):
            hops.append(Hop(titles.get(idx, f"paragraph {idx}"), asked))  # one that is absent is counted as such
    marks = (weight_of(item.get("is_supporting", False), "is_supporting") for item in paragraphs)
    return passages, hops or [Hop(passage.title) for passage, marked in zip(passages, marks, strict=True) if marked]


def _pairs(value: Any, what: str, second: str) -> list[Any]:
    """A list of pairs, or the Hub's two parallel lists."""
    if isinstance(value, dict):
        columns = [_list(fields_of(value, what).get(key), f"{what}.{key}") for key in ("title", second)]
        if len(columns[0]) != len(columns[1]):
            raise BadRow(f"{what}.title and {what}.{second} differ in length")
        return list(zip(*columns, strict=True))
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in _list(value, what)):
        raise BadRow(f"each item of {what} must be a pair that starts with a title")
    return list(value)


def _list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list, not {shown(value)}")
    return value


def _text(value: Any, what: str) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{what} must be text, not {shown(value)}")
    return " ".join(sanitize(str(value)).split())
