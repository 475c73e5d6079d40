"""Messages in the order that chat templates expect: turns alternate, and each call is followed by its result.

Results are matched to the calls of the turn before them by id, by the tool's name, or else by position. A result that
is an object is shown as JSON. If the system message already lists the tools and asks for `<tool_call>` or `Action
Input`, the calls stay in that form and the tools are not listed again.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from agentr.chat.messages import Call, Message, call_id
from agentr.importers.fields import SkippedRow


def alternating(messages: Sequence[Message], notes: Counter[str], *, tools: bool) -> list[Message]:
    """Reorder into one system message at most, then user and assistant in turn.

    A result keeps its role if it follows a call, or if the row has `tools`.
    """
    turns: list[Message] = []
    for message in messages:
        begun = bool(turns) and turns[-1].role != "system"
        answers = begun and (tools or turns[-1].tool_calls or turns[-1].role == "tool")
        if (message.role == "tool" and not answers) or (message.role == "system" and begun):
            notes[f"changed: {message.role} turn given to the user"] += 1
            message = Message("user", message.content, failed=message.failed)
        if message.role == "assistant" and not begun:
            if message.tool_calls:
                raise SkippedRow("call before any user turn")
            notes["cut: assistant turn before any user turn"] += 1
        elif turns and _continues(turns[-1], message):
            notes["changed: two turns of one role joined"] += bool(turns[-1].content and message.content)
            turns[-1] = joined(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _continues(first: Message, second: Message) -> bool:
    """Whether two messages are one turn. Replies whose flags differ are not: one would get the wrong loss."""
    if (first.role, first.loss) != (second.role, second.loss) or first.role == "tool":
        return False
    return bool(second.tool_calls) or not (first.tool_calls and second.content.strip())


def joined(first: Message, second: Message) -> Message:
    return first._replace(
        content="\n\n".join(filter(None, (first.content, second.content))),
        reasoning="\n\n".join(filter(None, (first.reasoning, second.reasoning))),
        tool_calls=first.tool_calls + second.tool_calls,
        reflection=first.reflection or second.reflection,
        failed=first.failed or second.failed,
    )


def with_results_matched(messages: Sequence[Message], notes: Counter[str]) -> list[Message]:
    """Number the calls, and put their results in the calls' order. Only the last turn's calls may lack results.

    A file's ids count within one turn only, since logs use them again.
    """
    matched: list[Message] = []
    waiting: dict[str, Call] = {}  # the last turn's calls as the file wrote them, by their new ids
    numbered = 0
    for is_result, group in groupby(messages, key=lambda message: message.role == "tool"):
        if is_result:
            matched += _answers(waiting, list(group), notes)
            waiting = {}
            continue
        for message in group:
            if waiting:
                raise SkippedRow("call without a result")
            if not message.tool_calls:
                matched.append(message)
                continue
            waiting = {call_id(number): call for number, call in enumerate(message.tool_calls, numbered + 1)}
            numbered += len(waiting)
            calls = tuple(Call(call.name, call.arguments, id) for id, call in waiting.items())
            matched.append(message._replace(tool_calls=calls))
    return matched


def _answers(calls: dict[str, Call], results: list[Message], notes: Counter[str]) -> list[Message]:
    if not calls:  # the call is text in a syntax that is unknown here
        return [result._replace(tool_call_id="") for result in results]
    if len(results) == 1 < len(calls) and not results[0].tool_call_id:  # as LLaMA-Factory writes them
        notes["kept: one result for several calls"] += 1
        return [results[0]._replace(tool_call_id=next(iter(calls)))]
    found: dict[str, Message] = {}
    # Results that name their call choose first.
    for result in sorted(results, key=lambda result: not result.tool_call_id):
        unanswered = [id for id in calls if id not in found]
        named = [id for id in unanswered if result.tool_call_id in {calls[id].id, calls[id].name} - {""}]
        by_place = [id for id in unanswered if not (result.tool_call_id and calls[id].id)]
        candidates = named or by_place
        if not candidates:
            raise SkippedRow("result that answers no call")
        found[candidates[0]] = result._replace(tool_call_id=candidates[0])
    if len(found) < len(calls):
        raise SkippedRow("call without a result")
    return [found[id] for id in calls]
