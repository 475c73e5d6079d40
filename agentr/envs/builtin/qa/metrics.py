"""HotpotQA's exact match and F1. With several accepted answers the best one counts, as in MuSiQue."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_CLOSED_ANSWERS = ("yes", "no", "noanswer")


def normalise(text: str) -> str:
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, accepted: Sequence[str]) -> float:
    return float(normalise(answer) in map(normalise, accepted))


def f1(answer: str, accepted: Sequence[str]) -> float:
    return max(_f1(normalise(answer), normalise(gold)) for gold in accepted)


def _f1(answer: str, gold: str) -> float:
    if answer != gold and (answer in _CLOSED_ANSWERS or gold in _CLOSED_ANSWERS):
        return 0.0
    given, wanted = Counter(answer.split()), Counter(gold.split())
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def holds_answer(passage: str, accepted: Sequence[str]) -> bool:
    """As whole words, and never for yes or no: a bare substring test would find "no" in "known"."""
    text = f" {' '.join(words(passage))} "
    phrases = (" ".join(words(gold)) for gold in accepted if normalise(gold) not in _CLOSED_ANSWERS)
    return any(phrase and f" {phrase} " in text for phrase in phrases)
