"""Families that mark reasoning and calls with tokens of their own: Gemma 4, Mistral and gpt-oss.

Their replies are translated into the form that the rest of Agent-R reads: a `<think>` block, text, and `<tool_call>`
blocks. transformers' response parser finds the parts. The arguments are read here, so that a malformed call can be
refused to the model, where that parser would raise.

Gemma 4 and gpt-oss have no place for text beside a call, so it joins the reasoning. gpt-oss takes one call in a turn,
so several become a turn each. Where Gemma 4's prompt closes the thought channel, reasoning in training rows is left out
and counted.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from agentr.chat.calls import STANDARD, call_of, read_json_at, to_json, unread_call
from agentr.chat.messages import Call, Message
from agentr.chat.replies import with_reasoning

CALLS_LEFT_OUT = "cut: calls after the first of a last turn, since the chat template writes one call a turn"

_GEMMA_QUOTE = '<|"|>'
_GEMMA_KEY = re.compile(r'(?<=[{,])\s*([^\s{}\[\],:"][^{}\[\],:"]*):')
_HARMONY_START = r"<\|start\|>assistant"
_HARMONY_HEADER = r"(?:[^<]|<\|(?:channel|constrain)\|>){0,100}<\|message\|>"
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def _standard_call(name: str, arguments: str) -> str:
    """Write a call in Agent-R1's syntax. Arguments that cannot be read stay so."""
    arguments = arguments.strip()
    try:
        value, end = read_json_at(arguments, 0)
    except ValueError:
        return unread_call(name, arguments)
    return STANDARD.write(Call(name, value)) + arguments[end:]


def _gemma_call(found: Mapping[str, str]) -> str:
    """Translate `call:NAME{key:value}`, where a string lies between two quote tokens and has no escapes."""
    name, brace, rest = found["body"].partition("{")
    pieces = (brace + rest).split(_GEMMA_QUOTE)
    pieces[::2] = (_GEMMA_KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", piece) for piece in pieces[::2])
    pieces[1::2] = map(to_json, pieces[1::2])
    return _standard_call(name.strip().removeprefix("call:"), "".join(pieces))


def _mistral_calls(found: Mapping[str, str]) -> str:
    """Translate each `NAME[ARGS]JSON`, perhaps with an id. Models before 2025 write one JSON list of them all."""
    written: list[str] = []
    for body in found["body"].strip().split("[TOOL_CALLS]"):
        listed = _listed_calls(body)
        if listed:
            written += map(STANDARD.write, listed)
        else:
            head, _, arguments = body.partition("[ARGS]")
            written.append(_standard_call(head.partition("[CALL_ID]")[0].strip(), arguments))
    return "\n".join(written)


def _listed_calls(text: str) -> list[Call]:
    if not text.startswith("["):
        return []
    try:
        listed = read_json_at(text, 0)[0]
    except ValueError:
        return []
    calls = [call for call in map(call_of, listed) if isinstance(call, Call)]
    return calls if len(calls) == len(listed) else []


def _harmony_call(found: Mapping[str, str]) -> str:
    return _standard_call(found["name"].removeprefix("functions."), found["body"])


@dataclass(frozen=True, eq=False)
class Markup:
    opening: str  # of the reasoning, as the chat template writes it
    closing: str
    marks: tuple[str, ...]  # text that holds any of these is in this markup
    regions: Mapping[str, Any] = field(default_factory=dict)  # fields of a transformers response template
    read_call: Callable[[Mapping[str, str]], str] | None = None
    call_end: str | None = None  # the token that ends a turn of calls, where it is not the usual one
    text_beside_call: bool = True  # otherwise the template has room for it only in the reasoning
    several_calls: bool = True  # otherwise the template writes the first call of a turn, and drops the others

    def arranged(self, message: Message) -> Message:
        """Move text beside a call to the reasoning. Gemma would end its turn on it, and gpt-oss refuses it."""
        if self.text_beside_call or not message.tool_calls:
            return message
        return message._replace(content="", reasoning="\n".join(filter(None, (message.reasoning, message.content))))

    def translate(self, raw: str) -> str:
        """Put a reply in the standard form. A reasoning block that the reply never closed stays open."""
        from transformers.utils.chat_parsing import parse_response

        parts = parse_response(raw, _response_template(self), prefix="")
        reasoning = "\n".join(parts.get("reasoning", ())).strip()
        texts = ["".join(parts.get("text", ())), *parts.get("messages", ())]
        if self.read_call:
            texts += map(self.read_call, parts.get("calls", ()))
        answer = "\n".join(text for text in texts if text.strip())
        if not answer and raw.rfind(self.opening.strip()) > raw.rfind(self.closing.strip()):
            return with_reasoning(reasoning or " ", "").removesuffix("</think>")
        return with_reasoning(reasoning, answer)


@cache
def _response_template(markup: Markup) -> dict[str, Any]:
    reasoning = {"open": markup.opening.strip(), "close": markup.closing.strip()}
    regions = {"reasoning": reasoning, "text": {}, **markup.regions}
    unchanged = {"repeats": True, "content": "text", "content_args": {"strip": False}}
    # The anchor is required, and used only on a prefix, of which none is passed.
    return {"start_anchor": "\0", "fields": {name: unchanged | region for name, region in regions.items()}}


THINK_TAGS = Markup("<think>", "</think>", ())  # the standard form, which needs no translation
GEMMA = Markup(
    "<|channel>thought\n",
    "\n<channel|>",
    ("<|channel>", "<|tool_call>"),
    {
        "reasoning": {"open_pattern": r"<\|channel>(?:thought)?", "close": "<channel|>"},
        "calls": {"open": "<|tool_call>", "close": "<tool_call|>", "transform": {"body": "{content}"}},
    },
    _gemma_call,
    call_end="<|tool_response>",
    text_beside_call=False,
)
MISTRAL = Markup(
    "[THINK]",
    "[/THINK]",
    ("[THINK]", "[TOOL_CALLS]"),
    {"calls": {"open": "[TOOL_CALLS]", "transform": {"body": "{content}"}}},
    _mistral_calls,
)
HARMONY = Markup(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    ("<|channel|>",),
    {
        "reasoning": {
            "open_pattern": rf"(?:{_HARMONY_START})?<\|channel\|>analysis *<\|message\|>",
            "close": "<|end|>",
        },
        "messages": {
            "open_pattern": rf"(?:{_HARMONY_START})?<\|channel\|>(?:final|commentary)(?! *to=){_HARMONY_HEADER}",
            "close": ["<|end|>", "<|return|>"],
        },
        "calls": {  # the recipient comes before the channel or after it
            "open_pattern": rf"(?:^|{_HARMONY_START}|(?:{_HARMONY_START})?<\|channel\|>\w+) *to=(?P<name>[^\s<]*)"
            rf"(?:{_HARMONY_HEADER})?",
            "close": ["<|call|>", "<|end|>"],
            "transform": {"name": "{name}", "body": "{content}"},
        },
    },
    _harmony_call,
    call_end="<|call|>",
    text_beside_call=False,
    several_calls=False,
)


def markup_in(text: str) -> Markup | None:
    """Find the markup that a chat template, or a reply, is written in."""
    return next((markup for markup in (GEMMA, HARMONY, MISTRAL) if any(mark in text for mark in markup.marks)), None)


def markup_around(before: str, after: str) -> Markup | None:
    """Infer any other family's markup from the tags that its template writes on each side of the reasoning."""
    openings, closing = list(_TAG.finditer(before)), _TAG.search(after)
    if not (openings and closing):
        return None
    return Markup(before[openings[-1].start() :], after[: closing.end()], (openings[-1][0], closing[0]))


def one_call_a_turn(messages: Sequence[Message], notes: Counter[str]) -> Iterator[Message]:
    """Give each further call of a turn a turn of its own, just before its result."""
    waiting: list[Message] = []
    for message in messages:
        if len(message.tool_calls) > 1:
            first, *further = message.tool_calls
            waiting = [Message("assistant", "", message.loss, tool_calls=(call,)) for call in further]
            yield message._replace(tool_calls=(first,))
            continue
        if message.role == "tool":
            yield from (turn for turn in waiting if turn.tool_calls[0].id == message.tool_call_id)
            waiting = [turn for turn in waiting if turn.tool_calls[0].id != message.tool_call_id]
        yield message
    if waiting:
        notes[CALLS_LEFT_OUT] += len(waiting)
