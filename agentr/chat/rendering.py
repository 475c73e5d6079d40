"""Messages to text through a model's chat template. Each template is probed for what it refuses or leaves out."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from agentr.chat.calls import PROBE_CALL
from agentr.chat.markup import GEMMA, HARMONY, MISTRAL, markup_around, markup_in
from agentr.chat.messages import (
    Call,
    Message,
    Schema,
    call_id,
    tool_schema,
    without_system_role,
    without_user_after_tool,
)
from agentr.errors import TemplateRefusal

QUESTION = Message("user", "PROBE-1")
ANSWER = Message("assistant", "PROBE-2")
DIALOGUE = (
    QUESTION,
    ANSWER,
    Message("user", " PROBE-3 \n"),
    Message("assistant", "PROBE-4"),
    Message("user", "PROBE-5"),
)
_RESULT = Message("tool", "PROBE-3", tool_call_id=call_id(1))
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A text."} for key in PROBE_CALL.arguments},
}
_TOOL = tool_schema(PROBE_CALL.name, "PROBE-6", _PARAMETERS)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_AS_PART = "content"  # Mistral's templates take reasoning as a part of the content


def calling(arguments: dict[str, Any]) -> Message:
    return Message("assistant", "", tool_calls=(Call(PROBE_CALL.name, arguments, call_id(1)),))


def _pinned_to(today: date, source: str) -> dict[str, Any]:
    """Return arguments that stop the template's clock. It takes only plain data, so its calls become look-ups."""
    dates: list[str] = []

    def look_up(call: re.Match[str]) -> str:
        dates.append(today.strftime(call[2]))
        return f"pinned_dates[{len(dates) - 1}]"

    pinned = _CLOCK_CALL.sub(look_up, source)
    return {"chat_template": pinned, "pinned_dates": dates, "date_string": today.strftime("%d %b %Y")}


class Renderer:
    def __init__(self, tokenizer: Any, today: date, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        source, tool_source = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[_TOOL])
        self._options = _pinned_to(today, source) | dict(options)
        self._tool_options = _pinned_to(today, tool_source) | dict(options)
        self.markup = markup_in(source + tool_source)
        self._reasoning_key, before, after = self._find_reasoning_key()
        self.reasons_in_tags = before.rstrip().endswith("<think>")
        if self.markup is None and not self.reasons_in_tags:
            self.markup = markup_around(before, after)

    @property
    def shows_reasoning(self) -> bool:
        return self._reasoning_key is not None

    @cached_property
    def header(self) -> str:
        """The text before the assistant's own, in a conversation of `QUESTION` and any reply."""
        texts = [self.render([QUESTION], generate=True), self.render([QUESTION, ANSWER], generate=False)]
        return commonprefix(texts)  # noqa: RUF071  (these are no paths)

    def render(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, generate: bool) -> str:
        roles = {message.role for message in messages}
        if "system" in roles and not self._shows_system:
            messages = without_system_role(messages)
        if "tool" in roles and not self._takes_user_after_tool:
            messages = without_user_after_tool(messages)
        return self._apply(self._turns(messages), tools, generate=generate)

    def around(self, reply: Message) -> str:
        """Render a trial of tool use, with `reply` as the assistant's turn."""
        return self.render([QUESTION, reply, _RESULT], [_TOOL], generate=True)

    def _turns(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """Write messages as this template takes them."""
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = []
        for message in messages:
            if self.markup:
                message = self.markup.arranged(message)
            turn = message.as_chat()
            if self.markup is MISTRAL and message.role == "assistant" and not (message.content or message.tool_calls):
                turn["content"] = " "  # it refuses an empty reply, which a model may well have sampled
            if turn.pop("reasoning_content", "") and self._reasoning_key:
                turn |= _reasoning_fields(self._reasoning_key, message.reasoning, turn["content"])
            if message.tool_call_id:
                turn["name"] = names.get(message.tool_call_id, "")
            turns.append(turn)
        return turns

    def _apply(self, turns: list[dict[str, Any]], tools: Sequence[Schema], *, generate: bool) -> str:
        if self.markup is HARMONY:  # its template fails on a tool that has no description
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        options = self._options
        if tools:
            options = self._tool_options | {"tools": list(tools)}
        try:
            return str(
                self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=generate, **options)
            )
        except (TemplateError, TypeError) as error:
            raise TemplateRefusal(self._tokenizer.name_or_path, str(error)) from error

    def _tried(self, messages: Sequence[Message], tools: Sequence[Schema] = ()) -> str:
        """Render messages just as they are, or return nothing if the template refuses them."""
        try:
            return self._apply(self._turns(messages), tools, generate=True)
        except TemplateRefusal:
            return ""

    @cached_property
    def _shows_system(self) -> bool:
        return "PROBE-0" in self._tried([Message("system", "PROBE-0"), *DIALOGUE])

    @cached_property
    def _takes_user_after_tool(self) -> bool:
        return bool(self._tried([QUESTION, calling(PROBE_CALL.arguments), _RESULT, QUESTION], [_TOOL]))

    def _find_reasoning_key(self) -> tuple[str | None, str, str]:
        """Find the field from which the template takes reasoning, and what it writes before and after it."""
        keys = ["reasoning_content", "thinking", "reasoning"]
        if self.markup is MISTRAL:
            keys.append(_AS_PART)
        for key in keys:
            answer = {"role": "assistant", "content": "PROBE-2"} | _reasoning_fields(key, "PROBE-7", "PROBE-2")
            try:
                text = self._apply([{"role": "user", "content": "PROBE-1"}, answer], (), generate=False)
            except TemplateRefusal:
                continue
            before, found, after = text.partition("PROBE-1")[2].partition("PROBE-7")
            if found and (key != _AS_PART or before.endswith(MISTRAL.opening)):
                return key, before, after.partition("PROBE-2")[0]
        if self.markup is GEMMA:  # its earlier templates write reasoning only beside a call, or not at all
            return "reasoning", "", ""
        return None, "", ""


def _reasoning_fields(key: str, reasoning: str, content: str) -> dict[str, Any]:
    if key == _AS_PART:
        return {key: [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]}
    return {key: reasoning}
