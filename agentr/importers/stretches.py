"""An episode's stretches: runs of replies in which each prompt extends the one before.

A trace holds each model call apart, with its whole prompt. A call joins the stretch that its prompt extends, and any
other call opens a stretch of its own. So each reply is trained on the prompt that it answered, and on no other, even
where several agents take turns or a program rebuilds its prompt.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from agentr.chat.messages import Conversation, Message, Schema
from agentr.importers.exchanges import object_in, reply_of, request_of
from agentr.importers.fields import BadRow, SkippedRow, word
from agentr.importers.logs import Part, Span
from agentr.importers.masks import masked, untrained
from agentr.importers.messages import read_messages
from agentr.importers.ordering import alternating, joined, with_results_matched
from agentr.importers.tools import tools_of

_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file", "input_file")
_UNKNOWN_MESSAGES = "messages in an unknown form"


class Stretch(NamedTuple):
    conversation: Conversation  # its results are matched with their calls
    start: int  # the index of its first own reply; all before that is the prompt


def whole_stretch(log: Conversation, *, copied: bool = False) -> Stretch:
    """Start at the first reply. With `copied`, the untrained ones that it opens with are an earlier stretch's."""
    replies = [index for index, message in enumerate(log.messages) if message.role == "assistant"]
    if not replies:
        raise SkippedRow("episode without a reply")
    return Stretch(log, next((index for index in replies if copied and log.messages[index].loss), replies[0]))


def stretches_of_parts(parts: Sequence[Part], notes: Counter[str]) -> list[Stretch]:
    """Read messages as they were sampled. No call or result is looked for inside a reply's text."""
    stretches: list[Stretch] = []
    for given, listed in parts:
        items = list(_without_media(given, notes))
        messages = alternating(masked(read_messages(items, "the log", notes), notes), notes, tools=False)
        if any(message.role == "assistant" for message in messages):
            whole = _matched(messages, tools_of({"tools": listed}), notes)
            stretches.append(whole_stretch(whole, copied=bool(stretches)))
    return stretches


def _without_media(items: Sequence[Any], notes: Counter[str]) -> Iterator[Any]:
    """Name each picture or file in its place. Later replies answered more than that text, so they are not trained."""
    seen: list[str] = []

    def named(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(named, part))
        if isinstance(part, dict) and part.get("type") in _MEDIA:
            seen.append(part["type"])
            return {"type": "text", "text": f"[{part['type']}]"}
        if isinstance(part, dict) and isinstance(part.get("content"), list):
            return part | {"content": named(part["content"])}
        return part

    for item in map(named, items):
        if seen and (word(item.get("role")) == "assistant" or item.get("type") == "function_call"):
            notes["not trained: reply to a prompt that held an image, a sound or a file"] += 1
            item = item | {"weight": 0}
        yield item


def _matched(messages: list[Message], tools: tuple[Schema, ...], notes: Counter[str]) -> Conversation:
    last = max(index for index, message in enumerate(messages) if message.role == "assistant")
    reply, answers = messages[last], messages[last + 1 :]
    if answers and sum(answer.role == "tool" for answer in answers) < len(reply.tool_calls):
        notes["cut: results of a last reply that was answered in part"] += 1
        messages = [*messages[:last], reply._replace(failed=reply.failed or any(each.failed for each in answers))]
    for index, message in enumerate(messages):
        if message.loss and not (message.content.strip() or message.tool_calls):
            notes["not trained: empty turn"] += 1
            messages[index] = message._replace(loss=False)
    return Conversation(tuple(with_results_matched(messages, notes)), tools)


class ModelCall(NamedTuple):
    prompt: list[Message]
    tools: tuple[Schema, ...]
    reply: Message | None  # None if the call failed


def model_call(span: Span, notes: Counter[str], before: Sequence[Message] = ()) -> ModelCall:
    """Read a model's span. `before` holds the messages that the server kept from earlier calls."""
    try:
        items, listed = request_of(span.request)
        messages = untrained(read_messages(items, "the request", notes))
        pieces = untrained(read_messages(reply_of(span.response), "the response", notes))
    except BadRow:  # a program may log anything as a call's input, and the other calls do not depend on it
        raise SkippedRow(_UNKNOWN_MESSAGES) from None
    system = list(takewhile(lambda message: message.role == "system", messages))
    if system:  # new instructions replace the earlier ones
        before = [message for message in before if message.role != "system"]
    prompt = alternating([*system, *before, *messages[len(system) :]], notes, tools=False)
    reply = None
    for piece in pieces:
        if piece.role == "assistant":
            reply = joined(reply, piece) if reply else piece
    return ModelCall(prompt, tools_of({"tools": listed or span.tools}), reply)


def gist(messages: Sequence[Message]) -> list[tuple[Any, ...]]:
    """Keep what must be equal for a prompt to repeat earlier messages. Programs drop reasoning and change ids."""
    return [
        (each.role, each.content.strip(), [(call.name, call.arguments) for call in each.tool_calls])
        for each in messages
    ]


@dataclass
class _Thread:
    """A stretch that may still grow."""

    messages: list[Message]
    tools: tuple[Schema, ...]
    start: int
    last: int  # the index of its last reply

    def change(self, index: int, **fields: Any) -> None:
        self.messages[index] = self.messages[index]._replace(**fields)


def stretches_of_spans(spans: Sequence[Span], notes: Counter[str]) -> list[Stretch]:
    threads: list[_Thread] = []
    replies: list[tuple[_Thread, int]] = []  # in the order of time
    stored: dict[str, list[Message]] = {}  # by the id of a response
    unread = ""
    for span in _without_graders(sorted(spans, key=lambda span: (span.start, span.kind == "model")), notes):
        if span.kind != "model":
            if span.failed:
                _mark_failed(replies, span)
            continue
        previous = object_in(span.request).get("previous_response_id")
        own: Counter[str] = Counter()
        try:
            if previous and previous not in stored:
                raise SkippedRow("prompt that continues a response which is not in the log")
            call = model_call(span, own, stored[previous] if previous else ())
        except SkippedRow as reason:
            unread = str(reason)
            notes[f"left out: model call ({reason})"] += 1
            _doubt_latest(replies, notes)
            continue
        notes |= own  # every prompt repeats the one before, so the counts are not added up
        if call.reply is None or not call.prompt:
            notes["left out: model call that gave no reply"] += 1
        elif thread := _add_call(threads, call, call.reply, notes):
            replies.append((thread, thread.last))
            if object_in(span.response).get("object") == "response":
                stored[object_in(span.response).get("id", "")] = [*call.prompt, call.reply]
    if not threads:
        raise SkippedRow(unread or "trace without a model call")
    notes["kept: prompt that does not extend an earlier one, and opens a row of its own"] += len(threads) - 1
    return [Stretch(_matched(thread.messages, thread.tools, notes), thread.start) for thread in threads]


def _doubt_latest(replies: Sequence[tuple[_Thread, int]], notes: Counter[str]) -> None:
    """Mask the latest reply if it made a call, since its result may have been in the prompt that cannot be read."""
    for thread, index in replies[-1:]:
        if thread.messages[index].loss and thread.messages[index].tool_calls:
            notes["not trained: call whose result cannot be read"] += 1
            thread.change(index, loss=False)


def _without_graders(spans: Sequence[Span], notes: Counter[str]) -> Iterator[Span]:
    """Leave out all that ran under an evaluator or a guardrail. It is not the agent, and may know the answer."""
    by_id = {span.id: span for span in spans if span.id}
    for span in spans:
        above, seen = span, {span.id}
        while above.kind != "grader" and above.parent in by_id and above.parent not in seen:
            seen.add(above.parent)
            above = by_id[above.parent]
        if above.kind != "grader":
            yield span
        elif span.kind == "model":
            notes["left out: model call of an evaluator or a guardrail"] += 1


def _mark_failed(replies: Sequence[tuple[_Thread, int]], span: Span) -> None:
    """Blame the reply whose call a failed span ran: by the call's id, by the tool's name, or else the latest."""
    latest = [(thread, index, thread.messages[index].tool_calls) for thread, index in reversed(replies)]
    found = [each for each in latest if span.call_id and any(call.id == span.call_id for call in each[2])]
    found = found or [each for each in latest if any(call.name == span.name for call in each[2])]
    if not found and span.kind == "tool":
        found = latest
    for thread, index, _ in found[:1]:
        thread.change(index, failed=True)


def _add_call(threads: list[_Thread], call: ModelCall, reply: Message, notes: Counter[str]) -> _Thread | None:
    """Add a call to the thread that it extends, or to a new one. Return None if it was recorded twice."""
    asked, reply = gist(call.prompt), reply._replace(loss=True)
    for thread in reversed(threads):
        size = thread.last + 1
        if len(asked) == thread.last and asked == gist(thread.messages[: thread.last]):
            if gist([reply]) == gist(thread.messages[thread.last : size]):
                return None
            notes["not trained: reply to a prompt that was then sent again"] += thread.messages[thread.last].loss
            thread.change(thread.last, loss=False)
        elif thread.tools == call.tools and len(asked) > size and asked[:size] == gist(thread.messages[:size]):
            echoed = call.prompt[thread.last].tool_calls  # the results name the calls by these ids
            thread.change(thread.last, tool_calls=echoed)
            thread.messages[size:] = [*call.prompt[size:], reply]
            thread.last = len(call.prompt)
            return thread
    for thread in threads:
        if len(thread.messages) == thread.last + 1:
            _add_answers(thread, call.prompt, latest=thread is threads[-1])
    threads.append(_Thread([*call.prompt, reply], call.tools, len(call.prompt), len(call.prompt)))
    return threads[-1]


def _add_answers(thread: _Thread, prompt: Sequence[Message], *, latest: bool) -> None:
    """Find in a rebuilt prompt what came of a thread's last reply. That only tells whether the reply failed."""
    reply, asked = thread.messages[-1], thread.messages[-2]
    for index in reversed(range(len(prompt))):
        if gist([prompt[index]]) == gist([reply]):
            thread.change(thread.last, tool_calls=prompt[index].tool_calls)
            thread.messages += takewhile(lambda message: message.role != "assistant", prompt[index + 1 :])
            return
    before, after = asked.content.splitlines(), prompt[-1].content.splitlines()
    if latest and not reply.tool_calls and asked.role == prompt[-1].role == "user" and before[:1] == after[:1]:
        known = Counter([*before, *reply.content.splitlines()])  # the program keeps the history in one message
        added = []
        for line in after:
            known[line] -= 1
            if known[line] < 0 and line.strip():
                added.append(line)
        if added:
            thread.messages.append(Message("user", "\n".join(added)))


def as_prompt(stretch: Stretch) -> Conversation:
    whole = stretch.conversation
    messages = (message._replace(loss=False, failed=False) for message in whole.messages[: stretch.start])
    return replace(whole, messages=tuple(messages))
