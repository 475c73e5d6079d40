"""Find the action in an actor's reply.

- Markdown around the label or the action is removed, but symbols inside the action stay.
- Only the first action counts. Whatever follows it, such as an invented `Observation:`, never enters the history, and
  is counted as `replies_trimmed`. An action inside `<think>` is not run.
- A reply with no action, or with one that `sampling.max_tokens` cut off, is refused with a reminder. Like a reflection,
  it uses a turn and does not step the environment.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from agentr.chat.calls import STANDARD
from agentr.chat.messages import Call
from agentr.chat.usage import Usage

NOTHING = "<nothing>"  # the action of a reply that held none, for an environment that scores such replies
OVERFLOW = "<context_overflow/>"  # the action of a turn whose prompt was too long, as its program is told
_LABEL = re.compile(
    r"(?:(?<![^\n])[ \t>#-]{0,8}(?P<open>[*_`]{0,3})(?i:action)|(?<![\w*])(?P<inline>[*_`]{0,3})Action)"
    r"(?: ?\d{1,4})?(?P<close>[*_`]{0,3})[ \t]{0,3}[:\uff1a]"
)
_ACTION_WORD = re.compile("[Aa](?i:ction)")
_MOST_MARKS = 8 + 3  # that `_LABEL` takes before that word
_OTHER_LABEL = re.compile(r"[*_#> ]{0,8}(?:observation|thought|action)(?: ?\d{1,4})?[*_]{0,3}[:\uff1a]", re.IGNORECASE)
_SAME_LINE_ROUND = re.compile(r"\s[*_]{0,3}(?:Observation|Thought|Action)(?: ?\d{1,4})?[*_]{0,3}[:\uff1a]")
_INVENTED = re.compile(r"^[*_#> ]{0,8}observation(?: ?\d{1,4})?[*_]{0,3}[:\uff1a].*\n", re.IGNORECASE | re.MULTILINE)
_FENCE = re.compile(r"```[\w-]*")


class Reply(NamedTuple):
    text: str  # what enters the history: the reply up to the end of its first action
    action: str | None
    trimmed: bool = False  # text after the action, or an invented observation, was removed
    truncated: bool = False  # the length limit cut the reply before it held a whole action
    reasoning: str = ""  # from the model's reasoning channel; it is not in `text`
    calls: tuple[Call, ...] = ()  # nor are these
    usage: Usage | None = None  # only of a reply that a model sampled for a program's call

    @property
    def whole(self) -> str:
        """All of it as one text, for an environment that scores a reply's form and for a person to read."""
        return with_reasoning(self.reasoning, STANDARD.appended(self.text, self.calls))

    @property
    def empty(self) -> bool:
        return self.action in (None, NOTHING)


def with_reasoning(reasoning: str, text: str) -> str:
    """Put `text` after a `<think>` block, if there is any reasoning. The reasoning cannot close that block itself."""
    if not reasoning:
        return text
    return "<think>{}</think>{}".format(reasoning.replace("</think>", "<\u200b/think>"), text)


def split_reasoning(text: str) -> tuple[str, str]:
    """Split an opening `<think>` block from the text after it. A block that never closes holds all the rest."""
    if not text.lstrip().startswith("<think>"):
        return "", text
    reasoning, _, rest = text.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip("\n"), rest.lstrip("\n")


def answer_start(text: str) -> int | None:
    """Find where the text after any reasoning block starts; None if the block never closes."""
    closed = text.find("</think>")
    if closed >= 0:
        return closed + len("</think>")
    return None if "<think>" in text else 0


@lru_cache(maxsize=256)  # the rollouts from one state mostly give the same few replies
def parse_reply(text: str, *, cut_short: bool = False) -> Reply:
    """Take the first action outside the reasoning block. `cut_short` says that the length limit ended the text."""
    text = text.lstrip().rstrip(" \t")
    if not cut_short:  # otherwise a last line break shows that the action is whole
        text = text.rstrip()
    start = answer_start(text)
    if start is None:
        return Reply(text.strip(), None, truncated=True)
    reasoning, answer = text[:start], text[start:]
    label = _label_in(answer)
    if label is None:
        return Reply(text.strip(), None, truncated=cut_short)
    action, end = _action_after(answer, label)
    if cut_short and end >= len(answer):
        return Reply(text.strip(), None, truncated=True)
    if not action:
        return Reply(text.strip(), None)
    thought, invented = _INVENTED.subn("", answer[: label.start()])
    kept = reasoning + thought + answer[label.start() : end]
    return Reply(kept.rstrip(), action, trimmed=bool(invented or answer[end:].strip()))


def _label_in(answer: str) -> re.Match[str] | None:
    """Find the action's label. One that opens a line wins over one that a thought mentions in passing."""
    word = _ACTION_WORD.search(answer)  # far quicker to look for than a label
    if word is None:
        return None
    labels = _LABEL.finditer(answer, max(0, word.start() - _MOST_MARKS))
    return min(labels, key=lambda found: found["inline"] is not None, default=None)


def _action_after(answer: str, label: re.Match[str]) -> tuple[str, int]:
    """Find the action that follows a label, and where it ends."""
    position = label.end()
    emphasis = label["open"] or label["inline"] or ""
    if label["close"]:
        emphasis = ""
    elif answer.startswith(emphasis, position):
        position, emphasis = position + len(emphasis), ""
    fenced = False
    for line in answer[position:].split("\n"):
        next_round = _SAME_LINE_ROUND.search(line)
        if next_round:
            line = line[: next_round.start()]
        position += len(line) + 1
        action = line.strip()
        if _FENCE.fullmatch(action):
            fenced = True
        elif _OTHER_LABEL.match(action) or (next_round and not action):
            break
        elif action:
            if fenced and answer.startswith("```", position):
                position += len("```\n")
            return _unwrap(action.removesuffix(emphasis)), position - 1
    return "", len(answer)


def _unwrap(action: str) -> str:
    for mark in ("**", "```", "`"):
        if len(action) > 2 * len(mark) and action.startswith(mark) and action.removesuffix(".").endswith(mark):
            action = action.removesuffix(".")[len(mark) : -len(mark)].strip()
    return action


def format_reply(action: str, thought: str = "") -> str:
    return f"Thought: {thought}\nAction: {action}" if thought else f"Action: {action}"
