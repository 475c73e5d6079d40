"""A turn as trees and transcripts store it. A field at its default is left out.

A turn has `from_tool` if its reply's text holds a call, so that the observation is a result. `recorded` is what an
unrepeatable tool or another model returned. `prompt` is the next prompt of an agent's program, where that did not
extend this turn: `kept` messages of the opening, then `messages`, and `tools` if they changed. A turn of a log has
`answers`, the messages that followed it.
"""

from operator import attrgetter
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import format_reply
from agentr.chat.turns import Turn
from agentr.chat.usage import Usage
from agentr.store.messages import Stored, StoredCall, StoredMessage, Tools, message_fields


class _Prompt(Stored):
    kept: NonNegativeInt
    messages: list[StoredMessage]
    tools: Tools | None = None

    def conversation(self, opening: Conversation) -> Conversation:
        messages = (*opening.messages[: self.kept], *(message.message() for message in self.messages))
        if not messages:
            raise ValueError("a turn's prompt is empty")
        return Conversation(messages, opening.tools if self.tools is None else tuple(self.tools))


def _as_tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


class _Unchanged(Stored):
    """The fields of `Turn` that are stored under their own names, as they are. Declare a new one here alone."""

    reward: float = 0.0
    """This step's reward."""
    outcome: float = 0.0
    """The episode's outcome so far."""
    done: bool = False
    reflection: bool = False
    """The reply was a reflection turn."""
    from_tool: bool = False
    recorded: str = ""
    reason: str = ""
    usage: Annotated[Usage, BeforeValidator(_as_tuple)] | None = None
    masked: bool = False


_UNCHANGED = tuple(_Unchanged.model_fields)
_unchanged_values = attrgetter(*_UNCHANGED)


def _unchanged_of(turn: Turn | _Unchanged) -> dict[str, Any]:
    return dict(zip(_UNCHANGED, _unchanged_values(turn), strict=True))


class StoredTurn(_Unchanged):
    reply: str | None = None
    """What the model wrote. It is left out where that is just `Action: ` and the action."""
    action: str | None
    """What the reply did, or null."""
    observation: str
    """The answer to it."""
    reasoning_content: str = ""
    """The reply's reasoning."""
    tool_calls: list[StoredCall] | None = None
    """The reply's calls."""
    results: list[str] | None = None
    """With several calls, one result for each."""
    refused: bool = False
    """The step held no action, or the environment rejected it."""
    prompt: _Prompt | None = None
    answers: list[StoredMessage] | None = None

    def turn(self, opening: Conversation, *, ended: bool = False, answers: tuple[Message, ...] | None = None) -> Turn:
        """Rebuild the turn, with what its file holds apart from it: a tree's `ended`, or a log's `answers`."""
        if self.answers is not None:
            answers = tuple(map(StoredMessage.message, self.answers))
        fields = _unchanged_of(self)
        fields["done"] |= ended
        fields["answers"] = answers
        reply, results = self.reply, tuple(self.results or ())
        if reply is None:
            if self.action is None:
                raise ValueError("a turn has neither a reply nor an action")
            reply = format_reply(self.action)
        if self.tool_calls:
            if answers is None and len(self.tool_calls) != (len(results) or 1):
                raise ValueError("a turn lacks a result for each of its calls")
            fields["calls"] = tuple(call.call() for call in self.tool_calls)
        if self.prompt:
            fields["prompt"] = self.prompt.conversation(opening)
        valid, reasoning = not self.refused, self.reasoning_content
        return Turn(reply, self.action, self.observation, valid=valid, reasoning=reasoning, results=results, **fields)


def turn_fields(turn: Turn, opening: Conversation) -> dict[str, Any]:
    """Return what `StoredTurn` reads back."""
    fields: dict[str, Any] = {"reply": turn.reply, "action": turn.action, "observation": turn.observation}
    if turn.action is not None and turn.reply == format_reply(turn.action):
        del fields["reply"]
    if turn.answers is not None:
        fields["answers"] = list(map(message_fields, turn.answers))
    optional = {
        "reasoning_content": turn.reasoning,
        "tool_calls": [{"function": call.as_dict()["function"]} for call in turn.calls],
        "results": list(turn.results),
        "refused": not turn.valid,
        **_unchanged_of(turn),
        "usage": turn.usage and list(turn.usage),
        "prompt": turn.prompt and _prompt_fields(turn.prompt, opening),
    }
    return fields | without_empty(optional)


def without_empty(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _prompt_fields(prompt: Conversation, opening: Conversation) -> dict[str, Any]:
    pairs = list(zip(prompt.messages, opening.messages, strict=False))
    kept = next((index for index, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    fields = {"kept": kept, "messages": list(map(message_fields, prompt.messages[kept:]))}
    if prompt.tools != opening.tools:
        fields["tools"] = list(prompt.tools)
    return fields
