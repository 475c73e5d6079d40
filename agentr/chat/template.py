"""A conversation to token ids through the model's own chat template, the same in sampling and in training."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from agentr.chat.calls import PROBE_CALL, STANDARD, CallSyntax, syntax_of
from agentr.chat.messages import Call, Conversation, Message, Schema, call_id, rewrite_json
from agentr.chat.replies import split_reasoning
from agentr.chat.text_protocol import escaped_result, spelled_out
from agentr.errors import TemplateRefusal, UsageError

ESCAPED = "changed: control-token text defused"
REASONING_LEFT_OUT = "cut: reasoning, for which the chat template has no place"
TEXT_LEFT_OUT = "cut: text beside a call, for which the chat template has no place"

_PROBE = (
    Message("user", "PROBE-1"),
    Message("assistant", "PROBE-2"),
    Message("user", " PROBE-3 \n"),
    Message("assistant", "PROBE-4"),
    Message("user", "PROBE-5"),
)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEXT_TAGS = {f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")}
_PROTOCOL_TAGS = re.compile(r"(</?tools>)")  # special tokens in Granite, and our own words in a system message
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A text."} for key in PROBE_CALL.arguments},
}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE_CALL.name, "description": "PROBE-6", "parameters": _PROBE_PARAMETERS},
}


def _pinned_to(today: date, source: str) -> dict[str, Any]:
    """Arguments that stop the template's clock. It takes only plain data, so its calls become look-ups."""
    dates: list[str] = []

    def look_up(call: re.Match[str]) -> str:
        dates.append(today.strftime(call[2]))
        return f"pinned_dates[{len(dates) - 1}]"

    pinned = _CLOCK_CALL.sub(look_up, source)
    return {"chat_template": pinned, "pinned_dates": dates, "date_string": today.strftime("%d %b %Y")}


@dataclass(slots=True)
class Row:
    """One token sequence. `trained[i]` says whether predicting `ids[i]` carries loss."""

    ids: list[int]
    trained: list[bool]


class ChatTemplate:
    """`today` is pinned by the run, since some templates print the date. `options` go to the template.

    `tools` is the setting `sampling.tools`: whether the template or the text protocol writes tools and calls.
    """

    def __init__(
        self, tokenizer: Any, today: date, options: Mapping[str, Any] | None = None, tools: str = "auto"
    ) -> None:
        if not tokenizer.chat_template:
            raise UsageError(f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model.")
        self.tokenizer = tokenizer
        self._wanted_protocol = tools
        self._options = _pinned_to(today, tokenizer.get_chat_template()) | dict(options or {})
        self._tool_options = _pinned_to(today, tokenizer.get_chat_template(tools=[_PROBE_TOOL])) | dict(options or {})
        self._controls: re.Pattern[str] | None = None
        self._reasoning_key, self._reasons_in_tags = self._find_reasoning_key()
        self._fold_system = False
        self._fold_system = not self._shows_system()
        probe = self._render(_PROBE, generate=True)
        added = {token.content: token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        controls = {text for text, token in added.items() if token.special or text in probe} - _TEXT_TAGS
        if controls:
            self._controls = re.compile("|".join(map(re.escape, sorted(controls, key=lambda c: (-len(c), c)))))
        self.terminator = self._find_terminator()
        self.opens_reasoning = probe.rstrip().endswith("<think>")
        self._piece_ids = lru_cache(maxsize=16_384)(lambda text: tuple(self._tokenise(text)))
        self._piecewise = True
        self._piecewise = self._encode(probe) == self._tokenise(probe)

    @property
    def stop_ids(self) -> set[int]:
        ends = map(self.tokenizer.convert_tokens_to_ids, (self.terminator, self._call_terminator))
        return {token for token in (*ends, self.tokenizer.eos_token_id) if token is not None}

    @property
    def thinks(self) -> bool:
        """Whether a `<think>` block is this model's reasoning channel. In any other model's reply it is plain text."""
        return self.opens_reasoning or self._reasons_in_tags

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How this template writes a tool call. None if it has no tools, or none that plain text can call."""
        try:
            before, _, after = self._around(Message("assistant", "PROBE-2")).partition("PROBE-2")
            rendered = [self._around(_calling(arguments)) for arguments in (PROBE_CALL.arguments, {})]
        except UsageError:
            return None
        before = before.rstrip()
        if "PROBE-6" not in before or "PROBE-3" not in after:
            return None
        if not all(whole.startswith(before) and whole.endswith(after) for whole in rendered):
            return None
        written, bare = (whole[len(before) : -len(after)].strip() for whole in rendered)
        return syntax_of(written, bare) if self._defuse(written) == written else None

    @cached_property
    def native_syntax(self) -> CallSyntax | None:
        """The template's own syntax where that is in use, or None for the text protocol."""
        if self._wanted_protocol == "native" and self.call_syntax is None:
            raise UsageError(
                f"sampling.tools is native, but the chat template of {self.tokenizer.name_or_path} writes no tool "
                "calls that Agent-R can read. Set it to auto or text."
            )
        return self.call_syntax if self._wanted_protocol in ("auto", "native") else None

    def prompt(self, conversation: Conversation) -> list[int]:
        """The ids from which the assistant's next turn is sampled."""
        prepared = self._prepared(conversation, Counter())
        return self._encode(self._render(prepared.messages, prepared.tools, generate=True))

    def decode(self, ids: Sequence[int]) -> str:
        """A sampled reply's text, with the `<think>` that the prompt wrote for it, if it did."""
        text: str = self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self._controls:
            text = self._controls.sub("", text)
        return f"<think>{text}" if self.opens_reasoning and not text.lstrip().startswith("<think>") else text

    def rows(self, conversation: Conversation, notes: Counter[str] | None = None) -> list[Row]:
        """Sequences in which each trained turn follows exactly the prompt that a sampler would get.

        Turns share a row while each prompt extends the last. A template that rewrites history gives several.
        `notes` gains whatever was changed or left out. Raises `TemplateRefusal`.
        """
        notes = Counter() if notes is None else notes
        prepared = self._prepared(conversation, notes)
        rows: list[Row] = []
        for index, message in enumerate(prepared.messages):
            if not message.loss:
                continue
            prompt, reply = self._turn(prepared.before(index), message, notes)
            if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
                rows.append(Row([], []))
            row = rows[-1]
            row.trained += [False] * (len(prompt) - len(row.ids)) + [True] * len(reply)
            row.ids = prompt + reply
        return rows

    def _prepared(self, conversation: Conversation, notes: Counter[str]) -> Conversation:
        """With outside text defused, and tools in the protocol that is in use."""

        def defuse(text: str) -> str:
            defused = self._defuse(text)
            if len(defused) > len(text):
                notes[ESCAPED] += len(defused) - len(text)
            return defused

        def prepare(message: Message) -> Message:
            if message.role == "system":
                pieces = _PROTOCOL_TAGS.split(message.content)
                pieces[::2] = map(defuse, pieces[::2])
                return message._replace(content="".join(pieces))
            if message.role == "tool" and (escaped := escaped_result(message.content)) != message.content:
                notes[ESCAPED] += len(escaped) - len(message.content)
                message = message._replace(content=escaped)
            if message.role == "assistant" and self._reasons_in_tags and not message.reasoning:
                reasoning, content = split_reasoning(message.content)  # newer templates read only the field
                message = message._replace(reasoning=reasoning, content=content)
            return message.rewritten(defuse)

        tools = tuple(rewrite_json(conversation.tools, defuse))
        prepared = replace(conversation, messages=tuple(map(prepare, conversation.messages)), tools=tools)
        return spelled_out(prepared) if prepared.uses_tools and self.native_syntax is None else prepared

    def _turn(self, history: Conversation, message: Message, notes: Counter[str]) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of the assistant's turn after it, through its terminator."""
        before = self._render(history.messages, history.tools, generate=True)
        whole = self._render([*history.messages, message], history.tools, generate=False)
        terminator = self._call_terminator if message.tool_calls else self.terminator
        reply, ended, _ = whole[len(before) :].rpartition(terminator)
        reasoning, content = message.reasoning.strip(), message.content.strip()
        if message.tool_calls:
            complete = all(reply.count(call.name) >= _times_called(call, message) for call in message.tool_calls)
        else:
            complete = content in reply
        complete &= not self.thinks or reasoning in reply
        if not (whole.startswith(before) and ended and complete) or terminator in reply:
            reply = self._as_sampled(message)  # the template drops a part, or has no terminator here
        for part, reason in ((reasoning, REASONING_LEFT_OUT), (content, TEXT_LEFT_OUT)):
            if part not in reply.replace("<think>", "") and part not in f"<think>{reply}":
                notes[reason] += 1
        prompt = self._encode(before)
        joined = self._encode(before + reply + terminator)
        if joined[: len(prompt)] == prompt:
            return prompt, joined[len(prompt) :]
        return prompt, self._tokenise(reply + terminator)  # the reply's start merged with the role header

    def _as_sampled(self, message: Message) -> str:
        text = message.content
        if message.tool_calls:
            text = (self.call_syntax or STANDARD).appended(text, message.tool_calls)
        if message.reasoning and self.thinks:
            opening = "" if self.opens_reasoning else "<think>\n"
            return f"{opening}{message.reasoning}\n</think>\n\n{text}"
        if self.opens_reasoning:
            return text.removeprefix("<think>") if "</think>" in text else f"</think>\n\n{text}"
        return text

    def _render(self, messages: Sequence[Message], tools: Sequence[Schema] = (), *, generate: bool) -> str:
        names = {call.id: call.name for message in messages for call in message.tool_calls}
        turns = [self._fields(message, names) for message in messages]
        if self._fold_system and len(turns) > 1 and turns[0]["role"] == "system":
            turns[:2] = [{"role": "user", "content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}]
        return self._apply(turns, tools, generate=generate)

    def _fields(self, message: Message, call_names: Mapping[str, str]) -> dict[str, Any]:
        """A message as chat templates take it."""
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning and self._reasoning_key:
            fields[self._reasoning_key] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [call.as_dict() for call in message.tool_calls]
        if message.tool_call_id:
            fields |= {"tool_call_id": message.tool_call_id, "name": call_names.get(message.tool_call_id, "")}
        return fields

    def _apply(self, turns: list[dict[str, Any]], tools: Sequence[Schema], *, generate: bool) -> str:
        options = self._tool_options | {"tools": list(tools)} if tools else self._options
        try:
            return str(
                self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=generate, **options)
            )
        except (TemplateError, TypeError) as error:
            raise TemplateRefusal(self.tokenizer.name_or_path, str(error)) from error

    def _around(self, reply: Message) -> str:
        """A trial of tool use, with `reply` as the assistant's turn."""
        result = Message("tool", "PROBE-3", tool_call_id=call_id(1))
        return self._render([_PROBE[0], reply, result], [_PROBE_TOOL], generate=True)

    def _shows_system(self) -> bool:
        try:
            return "PROBE-0" in self._render([Message("system", "PROBE-0"), *_PROBE], generate=True)
        except UsageError:
            return False

    def _find_reasoning_key(self) -> tuple[str | None, bool]:
        """The field from which the template takes reasoning, and whether it writes that in a `<think>` block."""
        for key in _REASONING_KEYS:
            turns = [
                {"role": "user", "content": "PROBE-1"},
                {"role": "assistant", "content": "PROBE-2", key: "PROBE-7"},
            ]
            before, found, _ = self._apply(turns, (), generate=False).partition("PROBE-7")
            if found:
                return key, before.rstrip().endswith("<think>")
        return None, False

    def _defuse(self, text: str) -> str:
        """Break up control-token text with a zero-width space, so that it can never become a turn boundary."""
        return self._controls.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text) if self._controls else text

    def _find_terminator(self) -> str:
        for messages in (_PROBE[:2], _PROBE[:3]):  # some templates give it to the next message
            after = self._render(messages, generate=False).partition("PROBE-2")[2].partition("PROBE-3")[0]
            if self._controls and (found := self._controls.search(after)):
                return found[0]
        if not self.tokenizer.eos_token:
            raise UsageError(f"{self.tokenizer.name_or_path} has no token that ends a turn.")
        return str(self.tokenizer.eos_token)

    @cached_property
    def _call_terminator(self) -> str:
        """What ends a turn that calls a tool. GLM has a token of its own for that."""
        if self.call_syntax is None or self._controls is None:
            return self.terminator
        after = self._around(_calling(PROBE_CALL.arguments)).rpartition("probe value")[2]
        found = self._controls.search(after)
        return found[0] if found else self.terminator

    def _tokenise(self, text: str) -> list[int]:
        # The template writes any BOS itself.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _encode(self, text: str) -> list[int]:
        """Tokenise only the turns not seen lately: no token spans a terminator."""
        if not self._piecewise:
            return self._tokenise(text)
        first, *rest = text.split(self.terminator)
        ids = list(self._piece_ids(first))
        for piece in rest:
            ids += self._piece_ids(self.terminator + piece)
        return ids


def _calling(arguments: dict[str, Any]) -> Message:
    return Message("assistant", "", tool_calls=(Call(PROBE_CALL.name, arguments, call_id(1)),))


def _times_called(call: Call, message: Message) -> int:
    return sum(other.name == call.name for other in message.tool_calls)
