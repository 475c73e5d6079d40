"""Replies that call tools or give an answer.

However a model spells its reply, the action has one spelling, so that equal calls merge in a tree:
`<tool_call>JSON</tool_call>` for each call, `<answer>text</answer>`, or the reflection's word.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from agentr.chat.calls import BARE, STANDARD, BadCall, CallSyntax, Found, JsonSyntax
from agentr.chat.grammar import Grammar
from agentr.chat.messages import Call, Conversation, Message, Schema
from agentr.chat.replies import NOTHING, Reply, answer_start, format_reply, parse_reply
from agentr.chat.text_protocol import with_protocol

MAX_CALLS = 64  # in one reply
_ONE_LINE = JsonSyntax("<tool_call>", "</tool_call>")
_UNREADABLE = re.compile(r"<unreadable_call>(.*)</unreadable_call>", re.DOTALL)
_FENCED = re.compile(r"\A```(?:json)?(.*)```\Z", re.DOTALL)
_THINK_TAG = re.compile(r"</?think>")
_INVENTED = "<tool_response>"


class Answer(NamedTuple):
    text: str


def call_action(*calls: Call) -> str:
    """Write the action of one or more calls. It holds no ids, and its keys are sorted."""
    return "".join(
        _ONE_LINE.write(Call(call.name, json.loads(json.dumps(call.arguments, sort_keys=True)))) for call in calls
    )


def answer_action(text: str) -> str:
    return f"<answer>{text}</answer>"


def read_action(action: str) -> tuple[str, list[Call] | Answer | BadCall | None]:
    """Split an action into the reasoning that a demonstration put first, and what it does, if anything."""
    start = 0
    if action.startswith("<think>"):
        start = answer_start(action) or 0
    reasoning, rest = action[:start], action[start:].strip()
    if rest == NOTHING:
        return reasoning, None
    unreadable = _UNREADABLE.fullmatch(rest)
    if unreadable:
        return reasoning, BadCall(unreadable[1])
    if rest.startswith("<tool_call>"):
        return reasoning, _checked(_find_calls(rest, [STANDARD], {}))
    if rest.startswith("<answer>") and rest.endswith("</answer>"):
        rest = rest.removeprefix("<answer>").removesuffix("</answer>").strip()
    return reasoning, Answer(rest)


def _find_calls(text: str, syntaxes: Sequence[CallSyntax], parameters: dict[str, Any]) -> list[Found]:
    """Find the first call, and those that follow it with nothing in between."""
    calls: list[Found] = []
    offset = 0
    while len(calls) <= MAX_CALLS:
        candidates = filter(None, (syntax.find(text[offset:], parameters) for syntax in syntaxes))
        # Where two syntaxes begin alike, take the one that can be read.
        found = min(candidates, key=lambda found: (found.start, isinstance(found.call, BadCall)), default=None)
        if found is None or (calls and text[offset : offset + found.start].strip()):
            break
        calls.append(Found(offset + found.start, offset + found.end, found.call))
        offset += found.end
    return calls


def _checked(found: Sequence[Found]) -> list[Call] | BadCall:
    """Return the calls. One that cannot be read refuses them all, so that no turn is played by half."""
    calls = []
    for each in found:
        if isinstance(each.call, BadCall):
            return each.call
        calls.append(each.call)
    if len(calls) > MAX_CALLS:
        return BadCall(f"a reply may hold up to {MAX_CALLS} calls")
    return calls


@dataclass(frozen=True)
class ToolGrammar(Grammar):
    """The first calls or answer outside the reasoning block are the action, and what follows is cut off.

    A `structured` grammar puts tools, calls and results in their own fields of the conversation, and leaves their
    spelling to the sampler and the chat template. Otherwise they are text, the same for every model.
    """

    schemas: tuple[Schema, ...]
    reflection_action: str = "wait"
    answer_tags: bool = False  # an answer needs its tags; otherwise any reply without a call is one
    reports_nothing: bool = False  # a reply with neither reaches the environment
    syntax: CallSyntax = STANDARD  # of calls as text
    structured: bool = True
    listed: bool = True  # False if the instructions themselves say how to call

    def __post_init__(self) -> None:
        answer = "your answer"
        stop = (_INVENTED,) if self.structured else self.syntax.stop
        if self.answer_tags:
            answer, stop = answer_action(answer), (*stop, "</answer>")
        object.__setattr__(self, "no_action", f"No action found. Call a tool, or reply with {answer}.")
        object.__setattr__(self, "stop", stop)

    @cached_property
    def _parameters(self) -> dict[str, Any]:
        return {schema["function"]["name"]: schema["function"]["parameters"] for schema in self.schemas}

    def opening(self, instructions: str, observation: str) -> Conversation:
        if self.structured:
            return replace(super().opening(instructions, observation), tools=self.schemas)
        if self.schemas and self.listed:
            return Conversation((with_protocol(instructions, self.schemas), Message("user", observation)))
        return super().opening(instructions, observation)

    def calls_tool(self, action: str) -> bool:
        content = read_action(action)[1]
        if self.structured:  # a reflection or an unreadable call is plain text, which no result can answer
            return isinstance(content, list)
        return self.listed and (action == self.reflection_action or isinstance(content, list | BadCall))

    def write(self, action: str, thought: str = "") -> str:
        reasoning, content = read_action(action)
        if action == self.reflection_action:
            if self.structured:  # a call to a tool that is not listed would be refused by strict servers
                return format_reply(action, thought)
            content = [Call(action, {})]
        if isinstance(content, list):
            text = self.syntax.appended("", content)
        elif isinstance(content, Answer) and self.answer_tags:
            text = answer_action(content.text)
        elif isinstance(content, Answer):
            text = content.text
        else:
            text = action.removeprefix(reasoning).strip()
        return "\n".join(filter(None, (reasoning, thought, text)))

    def reply_for(self, action: str, thought: str = "") -> Reply:
        reasoning, content = read_action(action)
        if self.structured and isinstance(content, list):
            return Reply("\n".join(filter(None, (reasoning, thought))), action, calls=tuple(content))
        return super().reply_for(action, thought)

    def parse_message(self, message: Message, cut_short: bool = False, syntax: CallSyntax | None = None) -> Reply:
        if self.structured and 0 < len(message.tool_calls) <= MAX_CALLS:
            lead, invented, _ = message.content.partition(_INVENTED)
            return self._calling(lead, message.tool_calls)._replace(reasoning=message.reasoning, trimmed=bool(invented))
        grammar = replace(self, syntax=syntax) if syntax else self
        return Grammar.parse_message(grammar, message, cut_short)

    def parse(self, text: str, cut_short: bool = False) -> Reply:
        text = text.strip()
        start = self._answer_start(text)
        if start is None:
            return self._nothing(text, truncated=True)
        reasoning, rest = text[:start], text[start:]
        found = self._calls_in(rest)
        if cut_short and found and isinstance(found[-1].call, BadCall) and found[-1].end == len(rest):
            found = []  # the calls before it may depend on the one that was cut
        opening = rest.find("<answer>")
        closing = rest.find("</answer>", max(opening, 0))
        calls: list[Call] | BadCall = []
        if 0 <= opening < closing and (not found or opening < found[0].start):
            first, end = opening, closing + len("</answer>")
            action = answer_action(rest[opening + len("<answer>") : closing].strip())
        elif found:
            first, end, calls = found[0].start, found[-1].end, _checked(found)
            action = self._action(calls)
        elif not cut_short and (parse_reply(text).action or "").rstrip(".").lower() == self.reflection_action.lower():
            return parse_reply(text)._replace(action=self.reflection_action)
        elif cut_short or self.answer_tags or not rest.partition(_INVENTED)[0].strip():
            return self._nothing(text, truncated=cut_short)
        else:
            first = end = len(rest.partition(_INVENTED)[0])
            action = answer_action(rest[:end].strip())
        lead, invented, _ = rest[:first].partition(_INVENTED)  # a result that the model made up is never trained
        trimmed = bool(invented or rest[end:].strip())
        if self.structured and calls and isinstance(calls, list):
            return self._calling(reasoning + lead, calls)._replace(trimmed=trimmed)
        return Reply((reasoning + lead + rest[first:end]).rstrip(), action, trimmed=trimmed)

    def _action(self, calls: Sequence[Call] | BadCall) -> str:
        if isinstance(calls, BadCall):
            return f"<unreadable_call>{calls.reason}</unreadable_call>"
        if [call.name for call in calls] == [self.reflection_action]:
            return self.reflection_action
        return call_action(*calls)

    def _calling(self, lead: str, calls: Sequence[Call]) -> Reply:
        action = self._action(calls)
        if action == self.reflection_action:
            return Reply(f"{lead.strip()}\n{format_reply(action)}".lstrip(), action)
        return Reply(lead.strip(), action, calls=tuple(Call(call.name, call.arguments) for call in calls))

    def _answer_start(self, text: str) -> int | None:
        """Find the end of the reasoning block. A tag inside a call's argument neither opens nor closes one."""
        tag = _THINK_TAG.search(text)
        if tag:
            readable = (found for found in self._calls_in(text) if isinstance(found.call, Call))
            if any(found.start < tag.start() < found.end for found in readable):
                return 0
        return answer_start(text)

    def _calls_in(self, text: str) -> list[Found]:
        """Find calls in the model's own syntax or in Agent-R1's, or as a JSON object that is the whole reply."""
        inner = _FENCED.sub(r"\1", text.strip()).strip()
        if inner.startswith("{"):
            match BARE.find(inner, {}):
                case Found(0, end, Call() as call) if end == len(inner) and call.name in self._parameters:
                    return [Found(0, len(text), call)]
        found = _find_calls(text, list(dict.fromkeys((self.syntax, STANDARD))), self._parameters)
        return found if self.syntax.allows_several else found[:1]

    def _nothing(self, text: str, *, truncated: bool) -> Reply:
        return Reply(text, NOTHING if self.reports_nothing else None, truncated=truncated)
