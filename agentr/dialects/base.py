"""The protocol of an API dialect, and a model call in the terms that all dialects share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from agentr.chat.messages import Call, Conversation, Message, Schema, call_id
from agentr.chat.rules import Rules

Json = dict[str, Any]


class Refusal(ValueError):
    """What a dialect cannot read or honour. At the endpoint it is an HTTP error, and `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class ModelRequest(NamedTuple):
    prompt: Conversation
    rules: Rules


class ModelReply(NamedTuple):
    message: Message
    cut_short: bool = False  # by the length limit
    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0  # some providers hide the reasoning, and only count it
    unread_calls: str = ""  # as text, if any call is malformed; `message` then has none
    stopped_by: str = ""  # the request's stop string that ended it


class Dialect(Protocol):
    """One API as the endpoint serves it. Each episode has its own instance, so it may remember earlier replies."""

    route: ClassVar[str]  # below /v1

    def read_key(self, headers: Mapping[str, str]) -> str:
        """Return the API key that a request carries."""

    def read_request(self, body: Json) -> ModelRequest:
        """Read a request's body. Raises `Refusal`."""

    def write_reply(self, body: Json, reply: ModelReply, number: int) -> Json:
        """Answer the request `body` with the episode's nth reply."""

    def write_stream(self, body: Json, whole: Json) -> Iterator[bytes]:
        """Turn the result of `write_reply` into server-sent events."""

    def write_error(self, refusal: Refusal) -> Json:
        """Write the body of an HTTP error."""

    def overflow(self, detail: str) -> Refusal:
        """Say that a prompt is too long, in the words and with the code that the provider's clients look for."""


def refuse_unsupported(body: Json, harmless: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuse any field of `harmless` that is set, unless to one of its listed values, which ask for nothing."""
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise Refusal(f"Agent-R cannot honour `{name}`. Leave it out of the request.", name)


def objects_in(value: Any, param: str) -> list[Json]:
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise Refusal(f"`{param}` must be a list of objects.", param)
    return value or []


def prompt_of(messages: Iterable[Message], tools: tuple[Schema, ...], param: str) -> Conversation:
    """Make a conversation whose calls are numbered in order, as in every conversation of ours."""
    numbered: list[Message] = []
    unanswered: list[tuple[str, str]] = []  # the program's id and ours; programs reuse ids, so the latest come first
    count = 0
    for message in messages:
        if message.tool_calls:
            given = message.tool_calls
            calls = tuple(Call(call.name, call.arguments, call_id(n)) for n, call in enumerate(given, count + 1))
            unanswered[:0] = ((theirs.id, ours.id) for theirs, ours in zip(given, calls, strict=True))
            count += len(calls)
            message = message._replace(tool_calls=calls)
        elif message.role == "tool":
            ids = next((ids for ids in unanswered if ids[0] == message.tool_call_id), None)
            if ids is None:
                raise Refusal(f"The tool result {message.tool_call_id!r:.60} answers no call in `{param}`.", param)
            unanswered.remove(ids)
            message = message._replace(tool_call_id=ids[1])
        numbered.append(message)
    if not numbered:
        raise Refusal(f"`{param}` is empty.", param)
    return Conversation(tuple(numbered), tools)
