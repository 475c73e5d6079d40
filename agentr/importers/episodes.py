"""Logged episodes: whole conversations with a reward, in any dialect, and which of their calls failed.

A call has failed if its result:

- is marked with `is_error`, `isError` or `status: "error"`;
- opens like an error: `Error:`, `KeyError:`, `Traceback`, `An error occurred` and similar words;
- is a JSON object with an `error`, with `status: "error"`, or with `success` or `ok` false;
- matches your own pattern, such as `--errors '^(DENIED|No such)'`.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from agentr.chat.calls import json_or_text
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import parse_reply
from agentr.importers import shapes
from agentr.importers.conversations import SUCCESS_KEYS, VERDICT_KEYS, env_and_task, read_each, whole_conversation
from agentr.importers.counts import ReadCounts
from agentr.importers.fields import Fields, SkippedRow, fields_of, number_of

NO_REWARD = "no reward or success field"
_ERROR_TEXT = re.compile(
    r"error(?:\s*(?:[:!(\[]|[-.]\s|\.?$)|\s+(?:\d{3}|code|executing|calling|invoking|running|while|when|during)\b)"
    r"|[\w.]{0,80}(?:error|exception)[:(]"
    r"|\[error\]|<(?:tool_use_)?error>|mcp error\b"
    r"|traceback \(most recent call last\)"
    r"|an (?:unexpected )?error (?:has )?occurred"
    r"|(?:tool|function|code|command) (?:call |execution )?failed",
    re.IGNORECASE,
)
_LABEL = re.compile(r"\s*[*#]{0,4} ?observation(?: ?\d{1,4})?\**[:\uff1a]\**", re.IGNORECASE)
_TAGGED = re.compile(r"<(tool_response|tool_result|information|interpreter|observation)>")


class LoggedStep(NamedTuple):
    reply: Message
    answers: tuple[Message, ...]  # all that came before the next reply: results, or what the user said
    failed: bool  # some call of the reply gave an error


@dataclass(frozen=True, slots=True)
class LoggedEpisode:
    env: str  # these two are empty if the log does not name them
    task: str
    reward: float | None  # on the log's own scale
    success: bool | None  # where the log says so
    opening: Conversation  # all before the first reply
    steps: tuple[LoggedStep, ...]


def read_episodes(source: str, counts: ReadCounts, errors: re.Pattern[str] | None = None) -> Iterator[LoggedEpisode]:
    """Failed episodes too. A result in which `errors` is found is an error, besides the usual forms."""
    return read_each(source, counts, partial(_episode, errors=errors))


def _episode(row: Fields, notes: Counter[str], errors: re.Pattern[str] | None) -> LoggedEpisode:
    if shapes.side_keys(row):
        raise SkippedRow("preference row")
    flags = [flag for key in (*SUCCESS_KEYS, *VERDICT_KEYS) if (flag := number_of(row.get(key))) in (0, 1)]
    success = all(flags) if flags else None
    reward = None if row.get("reward", "") == "" else number_of(row["reward"])
    if reward is not None and not math.isfinite(reward):
        raise SkippedRow("reward that is not a number")
    crashed = success is False or (reward is not None and reward <= 0)
    if crashed and not any(row.get(key) for key in (*shapes.LISTS, *shapes.REPLIES, "answers")):
        raise SkippedRow("failed episode without messages")
    whole = whole_conversation(row, notes)  # before the next check, so that a file of another kind is an error
    if reward is None and success is None:
        raise SkippedRow(NO_REWARD)
    messages = whole.messages
    starts = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not starts:
        raise SkippedRow("episode without a reply")
    steps = tuple(
        _step(messages[start], messages[start + 1 : end], errors) for start, end in pairwise([*starts, len(messages)])
    )
    return LoggedEpisode(*env_and_task(row), reward, success, replace(whole, messages=messages[: starts[0]]), steps)


def _step(reply: Message, answers: tuple[Message, ...], errors: re.Pattern[str] | None) -> LoggedStep:
    marked = any(answer.failed for answer in answers)
    return LoggedStep(reply, answers, marked or any(is_error(text, errors) for text in _results(reply, answers)))


def _results(reply: Message, answers: Sequence[Message]) -> Iterator[str]:
    """What tools or an environment said. A person who quotes an error does not make the reply a failed call."""
    for answer in answers:
        text = answer.content
        if label := _LABEL.match(text):
            yield text[label.end() :]
        elif tag := _TAGGED.match(text.lstrip()):
            yield from (block.partition(f"</{tag[1]}>")[0] for block in text.split(tag[0])[1:])
        elif answer.role == "tool" or parse_reply(reply.content).action is not None:
            yield text


def is_error(result: str, errors: re.Pattern[str] | None = None) -> bool:
    """Only how a result opens counts, or its top-level fields: a page or a file may well mention an error."""
    text = result.strip()
    if errors and errors.search(text):
        return True
    value = json_or_text(text) if text.startswith(("{", '"')) else text
    if not isinstance(value, dict):
        return bool(_ERROR_TEXT.match(str(value)))
    fields = fields_of(value, "a result")
    return (
        any(fields.get(key) for key in ("error", "is_error", "iserror"))
        or any(fields.get(key) is False for key in ("success", "ok"))
        or str(fields.get("status")).lower() == "error"
    )
