"""The one shape of a conversation, in requests, trees, samples and files. It is OpenAI's, plus two flags."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

Schema = dict[str, Any]  # of one tool: {"type": "function", "function": {"name", "description", "parameters"}}
Rewrite = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call. The `id` ties it to its result in a conversation, and is empty anywhere else."""

    name: str
    arguments: dict[str, Any] = field(hash=False)
    id: str = ""

    def as_dict(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Message(NamedTuple):
    role: str  # system, user, assistant or tool
    content: str
    loss: bool = False  # it is trained; only an assistant's message can be
    reasoning: str = ""  # what the model wrote in its reasoning channel, before the content
    tool_calls: tuple[Call, ...] = ()
    tool_call_id: str = ""  # on a tool's result: the call that it answers
    reflection: bool = False  # the assistant admits an error here
    failed: bool = False  # on a result in a log that marks it as an error; it is not stored
    template: str = ""  # on a prompt's first message: the chat template's arguments that its call set, as JSON

    def as_chat(self) -> dict[str, Any]:
        """Return the fields that a chat template takes: no flags, nothing unset, and arguments as objects."""
        fields: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.reasoning:
            fields["reasoning_content"] = self.reasoning
        if self.tool_calls:
            fields["tool_calls"] = [call.as_dict() for call in self.tool_calls]
        if self.tool_call_id:
            fields["tool_call_id"] = self.tool_call_id
        return fields

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form: `as_chat`, with `loss`, and with `reflection` and `template` if they are set."""
        fields = {"role": self.role, "content": self.content, "loss": self.loss} | self.as_chat()
        if self.reflection:
            fields["reflection"] = True
        if self.template:
            fields["template"] = self.template
        return fields

    def rewritten(self, rewrite: Rewrite) -> "Message":
        """Apply `rewrite` to every text in the message."""
        content, reasoning = rewrite(self.content), self.reasoning and rewrite(self.reasoning)
        if content == self.content and reasoning == self.reasoning and not self.tool_calls:
            return self
        calls = (Call(rewrite(call.name), rewrite_json(call.arguments, rewrite), call.id) for call in self.tool_calls)
        return self._replace(content=content, reasoning=reasoning, tool_calls=tuple(calls))

    def answering(self, id: str) -> "Message":
        """Return this result as the answer to the call `id`."""
        return self if id == self.tool_call_id else self._replace(tool_call_id=id)


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Schema, ...] = field(default=(), hash=False)
    group: str = field(default="", compare=False)  # its environment and task, where known: such rows share a prefix
    steps: tuple[int, ...] = field(default=(), compare=False)  # in a row: the actor's step that each reply is, or 0

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.tool_calls or message.role == "tool" for message in self.messages)

    @property
    def calls_are_text(self) -> bool:
        """Whether some result answers no structured call. Its call is then in the text of a reply, as in some logs."""
        return any(message.role == "tool" and not message.tool_call_id for message in self.messages)

    def before(self, index: int) -> Self:
        return self._holding(self.messages[:index])

    def with_template(self, template: str) -> Self:
        """Put the chat template's arguments on the first message, and on no other."""
        messages = (each._replace(template="" if index else template) for index, each in enumerate(self.messages))
        return self._holding(tuple(messages))

    def followed_by(self, *messages: Message) -> Self:
        return self._holding((*self.messages, *messages))

    def _holding(self, messages: tuple[Message, ...]) -> Self:
        return type(self)(messages, self.tools, self.group, self.steps)  # `replace` is too slow for every turn


@dataclass(frozen=True, slots=True)
class PreferencePair:
    """A better and a worse reply to one prompt."""

    prompt: Conversation
    chosen: Message
    rejected: Message


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> Schema:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def without_system_role(messages: Iterable[Message]) -> list[Message]:
    """Open the user's turn with the instructions, for a template or a server that has no system role."""
    folded: list[Message] = []
    follows_system = False
    for message in messages:
        if follows_system and message.role in ("system", "user"):
            folded[-1] = _extended(folded[-1], message)
        elif message.role == "system":
            folded.append(Message("user", message.content))
        else:
            folded.append(message)
        follows_system = message.role == "system"
    return folded


def without_user_after_tool(messages: Iterable[Message]) -> list[Message]:
    """Add a user's message to the tool's result before it, for a template or a server that refuses that order."""
    folded: list[Message] = []
    for message in messages:
        if message.role == "user" and folded and folded[-1].role == "tool":
            message = _extended(folded.pop(), message)
        folded.append(message)
    return folded


def _extended(first: Message, second: Message) -> Message:
    return first._replace(content=f"{first.content}\n\n{second.content}")


def call_id(number: int) -> str:
    """The id of a conversation's nth call. It is nine letters and digits, the only form that Mistral takes."""
    return f"call{number:05d}"


def with_ids(calls: Iterable[Call], earlier: int) -> tuple[Call, ...]:
    """Number the calls of a reply, after the `earlier` ones of its conversation."""
    return tuple(Call(call.name, call.arguments, call_id(number)) for number, call in enumerate(calls, earlier + 1))


def rewrite_json(value: Any, rewrite: Rewrite) -> Any:
    """Apply `rewrite` to every string, keys included."""
    if isinstance(value, str):
        return rewrite(value)
    if isinstance(value, dict):
        return {rewrite(key): rewrite_json(item, rewrite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rewrite_json(item, rewrite) for item in value]
    return value
