"""Messages to token ids through the model's own chat template, the same in sampling and in training."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from agentr.chat.calls import PROBE_CALL, CallSyntax, syntax_of
from agentr.chat.tooling import spelled_out, split_tools
from agentr.errors import UsageError
from agentr.types import Message

_PROBE = (
    Message("user", "PROBE-1"),
    Message("assistant", "PROBE-2"),
    Message("user", " PROBE-3 \n"),
    Message("assistant", "PROBE-4"),
    Message("user", "PROBE-5"),
)
_CLOCK_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_TEXT_TAGS = {f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")}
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
    """`today` is pinned by the run, since some templates print the date. `options` go to the template."""

    def __init__(self, tokenizer: Any, today: date, options: Mapping[str, Any] | None = None) -> None:
        if not tokenizer.chat_template:
            raise UsageError(f"{tokenizer.name_or_path} has no chat template. Use an instruction-tuned model.")
        self.tokenizer = tokenizer
        self._options = _pinned_to(today, tokenizer.get_chat_template()) | dict(options or {})
        self._tool_options = _pinned_to(today, tokenizer.get_chat_template(tools=[_PROBE_TOOL])) | dict(options or {})
        self._controls: re.Pattern[str] | None = None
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
        ids = {self.tokenizer.convert_tokens_to_ids(self.terminator), self.tokenizer.eos_token_id}
        return {token for token in ids if token is not None}

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How this template writes a tool call. None if it has no tools, or none that plain text can call."""

        def around(reply: dict[str, Any]) -> str:
            turns = [{"role": "user", "content": "PROBE-1"}, {"role": "assistant", "content": ""} | reply]
            return self._apply([*turns, {"role": "tool", "content": "PROBE-3"}], [_PROBE_TOOL], generate=True)

        def call(arguments: dict[str, Any]) -> str:
            function = {"name": PROBE_CALL.name, "arguments": arguments}
            whole = around({"tool_calls": [{"id": "probe0001", "type": "function", "function": function}]})
            fits = whole.startswith(before) and whole.endswith(after)
            return whole[len(before) : -len(after)].strip() if fits else ""

        try:
            # History keeps a call as the text that was sampled, so that must give what a structured call gives.
            before, _, after = around({"content": "PROBE-2"}).partition("PROBE-2")
            before = before.rstrip()
            written, bare = call(PROBE_CALL.arguments), call({})
        except UsageError:
            return None
        if "PROBE-6" not in before or "PROBE-3" not in after or self._defuse(written) != written:
            return None
        return syntax_of(written, bare)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids from which the assistant's next turn is sampled."""
        return self._encode(self._render(messages, generate=True))

    def decode(self, ids: Sequence[int]) -> str:
        """A sampled reply's text. A reasoning block that the prompt opened and the reply left open is marked."""
        text: str = self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        if self._controls:
            text = self._controls.sub("", text)
        return f"<think>{text}" if self.opens_reasoning and "</think>" not in text else text

    def rows(self, messages: Sequence[Message]) -> list[Row]:
        """Sequences in which each trained turn follows exactly the prompt that a sampler would get.

        Turns share a row while each prompt extends the last. A template that rewrites history gives several.
        """
        rows: list[Row] = []
        for index, message in enumerate(messages):
            if not message.loss:
                continue
            prompt, reply = self.turn(messages[:index], message.content)
            if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
                rows.append(Row([], []))
            row = rows[-1]
            row.trained += [False] * (len(prompt) - len(row.ids)) + [True] * len(reply)
            row.ids = prompt + reply
        return rows

    def turn(self, history: Sequence[Message], content: str) -> tuple[list[int], list[int]]:
        """The ids of the prompt, and of the assistant's turn after it, through its terminator."""
        if split_tools(history)[0] is not None and self.call_syntax is None:  # a row that another model wrote
            *history, (_, content, _) = spelled_out([*history, Message("assistant", content)])
        before = self._render(history, generate=True)
        whole = self._render([*history, Message("assistant", content)], generate=False)
        content = self._defuse(content)
        reply, ended, _ = whole[len(before) :].rpartition(self.terminator)
        if not (whole.startswith(before) and ended and content.strip() in reply) or self.terminator in reply:
            # The template drops reasoning or has no terminator here, so write the turn as it would be sampled.
            reply = content
            if self.opens_reasoning:
                reply = content.removeprefix("<think>") if "</think>" in content else f"</think>\n\n{content}"
        prompt = self._encode(before)
        joined = self._encode(before + reply + self.terminator)
        if joined[: len(prompt)] == prompt:
            return prompt, joined[len(prompt) :]
        return prompt, self._tokenise(reply + self.terminator)  # the reply's start merged with the role header

    def _render(self, messages: Sequence[Message], *, generate: bool) -> str:
        tools, rest = split_tools(messages)
        if tools is not None and self.call_syntax is None:
            tools, rest = None, spelled_out(messages)
        turns = [{"role": message.role, "content": self._defuse(message.content)} for message in rest]
        if self._fold_system and len(turns) > 1 and turns[0]["role"] == "system":
            turns[:2] = [{"role": "user", "content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}]
        return self._apply(turns, json.loads(self._defuse(tools)) if tools else None, generate=generate)

    def _apply(self, turns: list[dict[str, Any]], tools: list[Any] | None, *, generate: bool) -> str:
        options = self._tool_options | {"tools": tools} if tools else self._options
        try:
            return str(
                self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=generate, **options)
            )
        except (TemplateError, TypeError) as error:
            raise UsageError(f"The chat template of {self.tokenizer.name_or_path} failed: {error}") from error

    def _shows_system(self) -> bool:
        try:
            return "PROBE-0" in self._render([Message("system", "PROBE-0"), *_PROBE], generate=True)
        except UsageError:
            return False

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
