"""Replies that call a tool or give an answer.

However a model spells its reply, the action has one spelling, so that equal calls merge in a tree:
`<tool_call>JSON</tool_call>`, `<answer>text</answer>`, or the reflection's word.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from agentr.chat.calls import STANDARD, Call, CallSyntax, Found, JsonSyntax
from agentr.chat.grammar import Grammar
from agentr.chat.replies import NOTHING, Reply, answer_start, parse_reply
from agentr.chat.tooling import tools_message, with_protocol
from agentr.types import Message

_ONE_LINE = JsonSyntax("<tool_call>", "</tool_call>")
_UNREADABLE = re.compile(r"<unreadable_call>(.*)</unreadable_call>", re.DOTALL)
_INVENTED = "<tool_response>"


class Answer(NamedTuple):
    text: str


def call_action(call: Call | str) -> str:
    """A call's action. For one that could not be read, it holds what is wrong."""
    if isinstance(call, str):
        return f"<unreadable_call>{call}</unreadable_call>"
    return _ONE_LINE.write(Call(call.name, dict(sorted(call.arguments.items()))))


def answer_action(text: str) -> str:
    return f"<answer>{text}</answer>"


def read_action(action: str) -> tuple[str, Call | Answer | str | None]:
    """The reasoning that a demonstration put first, and a call, an answer, what is wrong with a call, or nothing."""
    start = (answer_start(action) or 0) if action.startswith("<think>") else 0
    reasoning, rest = action[:start], action[start:].strip()
    if rest == NOTHING:
        return reasoning, None
    if unreadable := _UNREADABLE.fullmatch(rest):
        return reasoning, unreadable[1]
    if rest.startswith("<tool_call>") and (found := STANDARD.find(rest, {})):
        return reasoning, found.call
    tagged = rest.startswith("<answer>") and rest.endswith("</answer>")
    return reasoning, Answer(rest[len("<answer>") : -len("</answer>")].strip() if tagged else rest)


@dataclass(frozen=True)
class ToolGrammar(Grammar):
    """The first call or answer outside the reasoning block is the action, and what follows it is cut off."""

    schemas: tuple[dict[str, Any], ...]
    reflection_action: str = "wait"
    answer_tags: bool = False  # an answer needs its tags; otherwise any reply without a call is one
    reports_nothing: bool = False  # a reply with neither reaches the environment
    syntax: CallSyntax = STANDARD
    adaptable: bool = True  # to the model's chat template
    native: bool = False  # the chat template lists the tools and marks their results
    listed: bool = True  # False if the instructions themselves say how to call

    def __post_init__(self) -> None:
        answer = "<answer>your answer</answer>" if self.answer_tags else "your answer"
        object.__setattr__(self, "no_action", f"No action found. Call a tool, or reply with {answer}.")
        object.__setattr__(self, "stop", (*self.syntax.stop, *["</answer>"] * self.answer_tags))

    def fitted(self, syntax: CallSyntax) -> Self:
        return replace(self, syntax=syntax, native=True)

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return {schema["function"]["name"]: schema["function"]["parameters"] for schema in self.schemas}

    def preamble(self, instructions: str) -> tuple[Message, ...]:
        if not (self.schemas and self.listed):
            return super().preamble(instructions)
        if self.native:
            return (tools_message(self.schemas), *super().preamble(instructions))
        return (with_protocol(instructions, self.schemas),)

    def calls_tool(self, action: str) -> bool:
        return self.listed and (action == self.reflection_action or isinstance(read_action(action)[1], Call | str))

    def write(self, action: str, thought: str = "") -> str:
        reasoning, content = ("", Call(action, {})) if action == self.reflection_action else read_action(action)
        if isinstance(content, Call):
            text = self.syntax.write(content)
        elif isinstance(content, Answer):
            text = answer_action(content.text) if self.answer_tags else content.text
        else:
            text = action.removeprefix(reasoning).strip()
        return "\n".join(filter(None, (reasoning, thought, text)))

    def parse(self, text: str, cut_short: bool = False) -> Reply:
        text = text.strip()
        start = answer_start(text)
        if start is None:
            return self._nothing(text, truncated=True)
        reasoning, rest = text[:start], text[start:]
        found = self._first_call(rest)
        opening = rest.find("<answer>")
        closing = rest.find("</answer>", max(opening, 0))
        if 0 <= opening < closing and (found is None or opening < found.start):
            first, end = opening, closing + len("</answer>")
            action = answer_action(rest[opening + len("<answer>") : closing].strip())
        elif found and not (cut_short and isinstance(found.call, str) and found.end == len(rest)):
            first, end = found.start, found.end
            reflects = isinstance(found.call, Call) and found.call.name == self.reflection_action
            action = self.reflection_action if reflects else call_action(found.call)
        elif not cut_short and (parse_reply(text).action or "").rstrip(".").lower() == self.reflection_action.lower():
            return parse_reply(text)._replace(action=self.reflection_action)
        elif cut_short or self.answer_tags or not rest.partition(_INVENTED)[0].strip():
            return self._nothing(text, truncated=cut_short)
        else:
            first = end = len(rest.partition(_INVENTED)[0])
            action = answer_action(rest[:end].strip())
        lead, invented, _ = rest[:first].partition(_INVENTED)  # a result that the model made up is never trained
        kept = (reasoning + lead + rest[first:end]).rstrip()
        return Reply(kept, action, trimmed=bool(invented or rest[end:].strip()))

    def _first_call(self, text: str) -> Found | None:
        """In the model's own syntax or in Agent-R1's. Where both begin alike, the one that can be read."""
        calls = (syntax.find(text, self._parameters) for syntax in dict.fromkeys((self.syntax, STANDARD)))
        return min(filter(None, calls), key=lambda found: (found.start, isinstance(found.call, str)), default=None)

    def _nothing(self, text: str, *, truncated: bool) -> Reply:
        return Reply(text, NOTHING if self.reports_nothing else None, truncated=truncated)
