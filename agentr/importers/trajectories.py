"""Turn a logged conversation into a `Trajectory`, and tell which of its steps failed.

A step has failed if the log marks its result as an error, or if the result reads like one, or if
the user's pattern is found in whatever answered it.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from agentr.chat.failures import is_error
from agentr.chat.messages import Call, Message
from agentr.chat.replies import parse_reply
from agentr.chat.turns import Turn
from agentr.importers.fields import SkippedRow
from agentr.importers.stretches import Stretch, as_prompt
from agentr.trajectory import Trajectory
from agentr.types import Task

_LABEL = re.compile(r"\s*[*#]{0,4} ?observation(?: ?\d{1,4})?\**[:\uff1a]\**", re.IGNORECASE)
_SORTED = json.JSONEncoder(sort_keys=True)
_TAGGED = re.compile(r"<(tool_response|tool_result|information|interpreter|observation)>")


def trajectory_of(
    task: Task, stretches: Sequence[Stretch], outcome: float | None, errors: re.Pattern[str] | None
) -> Trajectory:
    """Split each stretch at its replies. The turn before a stretch holds that stretch's prompt."""
    if not stretches:
        raise SkippedRow("episode without a reply")
    turns: list[Turn] = []
    for stretch in stretches:
        if turns:
            turns[-1] = replace(turns[-1], prompt=as_prompt(stretch))
        messages = stretch.conversation.messages
        starts = [index for index in range(stretch.start, len(messages)) if messages[index].role == "assistant"]
        bounds = pairwise([*starts, len(messages)])
        turns += (_turn(messages[start], messages[start + 1 : end], errors) for start, end in bounds)
    return Trajectory(task, None, as_prompt(stretches[0]), tuple(turns), outcome)


def _turn(reply: Message, answers: tuple[Message, ...], errors: re.Pattern[str] | None) -> Turn:
    marked = reply.failed or any(answer.failed for answer in answers)
    failed = marked or any(is_error(text, errors) for text in _results(reply, answers))
    if errors and not failed:  # the user's own pattern counts in whatever role the result came
        failed = any(errors.search(answer.content.strip()) for answer in answers)
    return Turn(
        reply.content,
        _action(reply),
        "\n".join(answer.content for answer in answers),
        valid=not failed,
        reasoning=reply.reasoning,
        calls=tuple(Call(call.name, call.arguments) for call in reply.tool_calls),
        answers=tuple(answer._replace(failed=False) if answer.failed else answer for answer in answers),
        masked=not reply.loss,
    )


def _action(reply: Message) -> str:
    """Name what the agent chose. Replies with the same calls or action are one choice, whatever their thoughts."""
    if reply.tool_calls:
        return _SORTED.encode([(call.name, call.arguments) for call in reply.tool_calls])
    if "Action Input" in reply.content or not _names_an_action(reply):
        return reply.content.strip()
    return parse_reply(reply.content).action or ""


def _names_an_action(reply: Message) -> bool:
    return "action" in reply.content.lower() and parse_reply(reply.content).action is not None


def _results(reply: Message, answers: Sequence[Message]) -> Iterator[str]:
    """Yield what tools or an environment said. A person who quotes an error does not make the reply a failed call."""
    for answer in answers:
        text = answer.content
        if label := _LABEL.match(text):
            yield text[label.end() :]
        elif tag := _TAGGED.match(text.lstrip()):
            yield from (block.partition(f"</{tag[1]}>")[0] for block in text.split(tag[0])[1:])
        elif answer.role == "tool" or _names_an_action(reply):
            yield text
