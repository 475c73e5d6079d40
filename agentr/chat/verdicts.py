"""The judge's question, and the verdict in its answer.

A verdict is the word after the last `Judgement:`. Anything else, such as `not good` or an answer cut by length, is
unparsed and never a cut. There is a warning when over a fifth are unparsed, or all are alike.
"""

import re
from typing import Literal, NamedTuple, cast

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import answer_start

Label = Literal["good", "bad", "uncertain", "unparsed"]

QUESTION = "Did that step help? Say why, then a last line: Judgement: Good, Bad or Uncertain."

_LABEL = re.compile(r"judge?ment[*_` ]{0,4}:", re.IGNORECASE)
_WORD = r"[\s*_`\"'<>\[\]()]{0,12}(good|bad|uncertain)(?![^\W_])"
_VERDICT = re.compile(_WORD, re.IGNORECASE | re.ASCII)
_MORE_CHOICES = re.compile(rf"[\s*_`\"']{{0,6}}(?:\?|(?:,? ?or\b|[,/|]){_WORD})", re.IGNORECASE)


class Verdict(NamedTuple):
    label: Label
    reason: str = ""


def judge_request(history: Conversation) -> Conversation:
    """The actor's own conversation, through the step's observation, plus the question: it shares their prefix."""
    observation = history.messages[-1]
    if observation.tool_call_id:  # a call must keep its result
        return history.followed_by(Message("user", QUESTION))
    return history.before(-1).followed_by(Message("user", f"{observation.content}\n\n{QUESTION}"))


def parse_verdict(text: str, *, cut_short: bool = False) -> Verdict:
    """The word right after the last label decides. Anything else is unparsed, and so never a cut."""
    start = answer_start(text)
    answer = "" if start is None else text[start:]
    labels = list(_LABEL.finditer(answer))
    word = _VERDICT.match(answer, labels[-1].end()) if labels and not cut_short else None
    if word is None or _MORE_CHOICES.match(answer, word.end()):
        return Verdict("unparsed", " ".join(text.split())[:200])
    reason = answer[: labels[-1].start()].strip("*_`# \n") or answer[word.end() :].strip("*_`.,:- \n")
    return Verdict(cast(Label, word[1].lower()), " ".join(reason.split()))


def format_verdict(verdict: Verdict) -> str:
    return f"{verdict.reason}\nJudgement: {verdict.label.capitalize()}"
