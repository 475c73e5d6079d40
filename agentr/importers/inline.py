"""Calls and results that a file wrote inside a message's text, as calls and messages of their own."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from agentr.chat.calls import STANDARD, FieldSyntax
from agentr.chat.messages import Call, Message, Schema
from agentr.chat.replies import answer_start
from agentr.importers.fields import Fields, SkippedRow, decoded
from agentr.importers.tools import UNREADABLE_CALL, calls_of

_LABEL = r"^[ \t*#]{{0,8}}(?:{})(?: ?\d{{1,4}})?\**[:\uff1a]"
_ACTION = re.compile(_LABEL.format("Action|Action Input"), re.MULTILINE | re.IGNORECASE)
_NEXT_LABEL = _LABEL.format("Thought|Action|Final Answer")
_TAGGED_ACTION = re.compile(r"</(?:tool_call|search|code|action)>")
_OBSERVATIONS = re.compile(
    rf"(?:{_LABEL.format('Observation')}|(?<=[}}\]]) ?Observation:).*?(?={_NEXT_LABEL}|\Z)"
    r"|<(tool_response|tool_result|information|interpreter|observation)>.*?(?:</\1>|\Z)",
    re.MULTILINE | re.DOTALL | re.IGNORECASE,
)
_NEXT_RESULT = re.compile(r"</tool_response>\s*<tool_response>")
_SYNTAXES = (
    STANDARD,
    FieldSyntax(  # Qwen3-Coder
        "<tool_call>\n<function=",
        ">\n<parameter=",
        ">\n",
        "\n</parameter>\n<parameter=",
        "\n</parameter>\n</function>\n</tool_call>",
        ">\n</function>\n</tool_call>",
    ),
    FieldSyntax(  # GLM
        "<tool_call>",
        "\n<arg_key>",
        "</arg_key>\n<arg_value>",
        "</arg_value>\n<arg_key>",
        "</arg_value>\n</tool_call>",
        "\n</tool_call>",
    ),
)


def without_inline_observations(messages: Sequence[Message], notes: Counter[str]) -> list[Message]:
    """Move an observation that follows an action in one reply into a user's turn, as it would be in play."""
    pieces: list[Message] = []
    for message in messages:
        # What a model imagines while it reasons is no observation. Tagged results are real there too.
        text = message.content
        if message.role != "assistant" or not ("</" in text or "observation" in text.lower()):
            pieces.append(message)
            continue
        acted = _TAGGED_ACTION.search(text), _ACTION.search(text, answer_start(text) or 0)
        ends = [found.end() for found in acted if found]
        if ends:
            pieces += _split(message, _OBSERVATIONS.finditer(text, min(ends)), notes)
        else:
            pieces.append(message)
    return pieces


def _split(message: Message, observations: Iterable[re.Match[str]], notes: Counter[str]) -> Iterator[Message]:
    text, start = message.content, 0
    for found in observations:
        notes["changed: observation moved out of an assistant turn"] += 1
        reply = text[start : found.start()].strip()
        if reply:
            yield message._replace(content=reply, tool_calls=())
            message = message._replace(reasoning="")
        if text[found.start() :].strip().lower() != "observation:":  # a bare label at the end was only a stop word
            yield Message("user", found[0].strip())
        start = found.end()
    if start == 0:
        yield message
    elif text[start:].strip() or message.tool_calls:
        yield message._replace(content=text[start:].strip())


def with_bare_results(messages: Sequence[Message], *, from_user: bool) -> list[Message]:
    """Strip results of their `<tool_response>` tags, which the template adds. Each block is a result of its own."""
    bare: list[Message] = []
    for message in messages:
        text = message.content.strip()
        is_result = message.role == "tool" or (from_user and message.role == "user" and len(bare) > 1)
        if is_result and text.startswith("<tool_response>") and text.endswith("</tool_response>"):
            blocks = _NEXT_RESULT.split(text.removeprefix("<tool_response>").removesuffix("</tool_response>"))
            answers = message.tool_call_id if len(blocks) == 1 else ""
            bare += (Message("tool", block.strip("\n"), tool_call_id=answers) for block in blocks)
        else:
            bare.append(message)
    return bare


def with_structured_calls(messages: Sequence[Message], tools: Sequence[Schema], notes: Counter[str]) -> list[Message]:
    """Parse calls that are written as text into `Call`s, so that each model trains them in its own syntax."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    structured: list[Message] = []
    for index, message in enumerate(messages):
        if message.role == "assistant" and not message.tool_calls:
            answered = index + 1 < len(messages) and messages[index + 1].role == "tool"
            if answered or index + 1 == len(messages):
                message = _with_calls(message, schemas, notes)
            calls = answered or "</tool_call>" in message.content or "Action Input:" in message.content
            if tools and calls and message.loss and not message.tool_calls:
                notes["kept: call as it was written, and not in the model's syntax"] += 1
        structured.append(message)
    return structured


def _with_calls(message: Message, schemas: Fields, notes: Counter[str]) -> Message:
    start = answer_start(message.content)
    if start is None:
        return message
    thought, answer = message.content[:start], message.content[start:]
    if "</tool_call>" not in answer and not answer.lstrip().startswith("<tool_call>"):
        bare = _bare_calls(answer, schemas)
        if not bare:
            return message
        return message._replace(content=thought, tool_calls=bare)
    texts: list[str] = []
    calls: list[Call] = []
    while "<tool_call>" in answer:
        text, opening, rest = answer.partition("<tool_call>")
        try:
            found, answer = _first_calls(opening + rest, schemas)
        except SkippedRow:
            if message.loss:
                raise
            return message  # a masked mistake stays as it was written
        texts.append(text)
        calls += found
    before, *after = *texts, answer
    moved = [text.strip() for text in after if text.strip()]
    notes["changed: text after a call moved before it"] += bool(moved)
    content = "\n".join(filter(None, [(thought + before).rstrip(), *moved]))
    return message._replace(content=content, tool_calls=tuple(calls))


def _first_calls(text: str, schemas: Fields) -> tuple[tuple[Call, ...], str]:
    """Parse the block at the start of `text`. Returns its calls, and the text after it."""
    for syntax in _SYNTAXES:
        try:
            found = syntax.find(text, schemas)
        except (AttributeError, TypeError):  # the file's schema is malformed, so the arguments' types are unknown
            raise SkippedRow(UNREADABLE_CALL) from None
        if found and found.start == 0 and isinstance(found.call, Call):
            return (found.call,), text[found.end :]
    block, closed, rest = text.removeprefix("<tool_call>").partition("</tool_call>")
    if not closed:
        raise SkippedRow(UNREADABLE_CALL)
    return calls_of(block), rest  # a list of calls, or Python's quotation marks


def _bare_calls(text: str, schemas: Fields) -> tuple[Call, ...]:
    """Read a reply that is nothing but JSON as calls, if it names only listed tools."""
    with suppress(SkippedRow):
        calls = calls_of(decoded(text))
        if all(call.name in schemas for call in calls):
            return calls
    return ()
