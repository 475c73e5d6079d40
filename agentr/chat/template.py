"""A conversation to token ids through the model's own chat template, the same in sampling and in training."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from agentr.chat.calls import PROBE_CALL, STANDARD, CallSyntax, syntax_of
from agentr.chat.markup import THINK_TAGS, Markup, one_call_a_turn
from agentr.chat.messages import Conversation, Message, Rewrite, rewrite_json
from agentr.chat.rendering import ANSWER, DIALOGUE, QUESTION, Renderer, calling
from agentr.chat.replies import split_reasoning
from agentr.chat.text_protocol import escaped_result, spelled_out
from agentr.errors import UsageError

ESCAPED = "changed: control-token text defused"
REASONING_LEFT_OUT = "cut: reasoning, for which the chat template has no place"
THINKING_IS_OFF = "cut: reasoning, since the prompt switches thinking off (see sampling.template)"
TEXT_LEFT_OUT = "cut: text beside a call, for which the chat template has no place"

_TEXT_TAGS = {f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")}
_PROTOCOL_TAGS = re.compile(r"(</?tools>)")  # special tokens in Granite, and our own words in a system message
_MATCHES_NOTHING = "(?!)"
_PROMPT_END = 48  # tokens, which hold any opening of a reasoning block


@dataclass(slots=True)
class TokenRow:
    """One token sequence. `trained[i]` says whether predicting `ids[i]` carries loss."""

    ids: list[int]
    trained: list[bool]
    reflections: list[bool] = field(default_factory=list)  # for each trained turn, whether it is one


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
        self._today, self._options = today, dict(options or {})
        self._variants: dict[str, ChatTemplate] = {}
        self._renderer = Renderer(tokenizer, today, options or {})
        self._render, self._markup = self._renderer.render, self._renderer.markup
        self._marks = self._markup or THINK_TAGS  # those around its reasoning
        probe = self._render(DIALOGUE, generate=True)
        self._controls = self._find_controls(probe)
        self.terminator = self._find_terminator()
        self.opens_reasoning = self._opens_reasoning(probe)
        self._closes_reasoning = bool(self._markup and probe.rstrip().endswith(self.reasoning_end))
        self._piece_ids = lru_cache(maxsize=16_384)(lambda text: tuple(self._tokenise(text)))
        self._piecewise = True
        self._piecewise = self._encode(probe) == self._tokenise(probe)

    @property
    def stop_ids(self) -> set[int]:
        ends = map(self.tokenizer.convert_tokens_to_ids, (self.terminator, self._call_terminator))
        return {token for token in (*ends, self.tokenizer.eos_token_id) if token is not None}

    @property
    def thinks(self) -> bool:
        """Whether the model has a reasoning channel. In any other model's reply, a `<think>` block is plain text."""
        marked = self._markup is not None and self._renderer.shows_reasoning
        return marked or self.opens_reasoning or self._renderer.reasons_in_tags

    @property
    def reasoning_end(self) -> str:
        """The mark with which the model itself ends its reasoning."""
        return self._marks.closing.strip()

    @property
    def calls_are_plain(self) -> bool:
        """Whether the model spells a call just as `call_syntax` does, with no marks that decoding translates."""
        return not (self.native_syntax and self._markup and self._markup.read_call)

    def for_prompt(self, conversation: Conversation) -> "ChatTemplate":
        """Return the template with the arguments that a program's call set, such as its thinking switch."""
        own = conversation.messages[0].template if conversation.messages else ""
        if not own:
            return self
        options = self._options | json.loads(own)
        if options == self._options:
            return self
        if own not in self._variants:
            self._variants[own] = ChatTemplate(self.tokenizer, self._today, options, self._wanted_protocol)
        return self._variants[own]

    def require_readable(self) -> None:
        """Refuse a model whose reasoning could not be told from its answer: a rejected action would be played."""
        if self._markup is None:
            return
        trials = [""]
        if self.thinks and not self._closes_reasoning:
            trials.append("PROBE-7")
        for reasoning in trials:
            prompt, reply = self._turn(Conversation((QUESTION,)), ANSWER._replace(reasoning=reasoning), Counter())
            read = split_reasoning(self.decode(reply, prompt))
            ends_early = not self.stop_ids.isdisjoint(reply[:-1])
            if ends_early or (read[0].strip(), read[1].strip()) != (reasoning, ANSWER.content):
                raise UsageError(
                    f"{self.tokenizer.name_or_path} marks its reasoning in a way that Agent-R cannot read "
                    f"({self._markup.opening.strip()} ... {self.reasoning_end}). Serve it with its own reasoning "
                    "parser and use --backend openai, or choose a family that docs/scaling.md lists."
                )

    @cached_property
    def call_syntax(self) -> CallSyntax | None:
        """How a decoded reply holds this template's tool calls. None if it has no tools, or none that can be read."""
        around = self._renderer.around
        try:
            rendered = [around(calling(arguments)) for arguments in (PROBE_CALL.arguments, {})]
            if self._markup and self._markup.read_call:
                read = self._markup.translate(self._marked(self._markup, calling(PROBE_CALL.arguments), ""))
                shown = "PROBE-6" in rendered[0] and "PROBE-3" in rendered[0]
                return STANDARD if shown and read == STANDARD.write(PROBE_CALL) else None
            before, _, after = around(ANSWER).partition("PROBE-2")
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
        return None if self._wanted_protocol == "text" else self.call_syntax

    def prompt(self, conversation: Conversation) -> list[int]:
        """Encode the prompt from which the assistant's next turn is sampled."""
        template = self.for_prompt(conversation)
        if template is not self:
            return template.prompt(conversation)
        prepared = self._prepared(conversation, Counter())
        return self._encode(self._render(prepared.messages, prepared.tools, generate=True))

    def spelled(self, ids: Sequence[int]) -> str:
        """Return the tokens' own text, control tokens included. An engine looks for stop strings in this."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def decode(self, ids: Sequence[int], prompt: Sequence[int] | None = None) -> str:
        """Decode a sampled reply. In every family, its reasoning is in a `<think>` block, even if `prompt` began it."""
        text = self.spelled(ids)
        opened = self.opens_reasoning
        if prompt is not None:
            opened = self._opens_reasoning(self.spelled(prompt[-_PROMPT_END:]))
        if opened and not text.lstrip().startswith(self._marks.opening.strip()):
            text = self._marks.opening + text
        if self._markup:  # before its marks are removed
            text = self._markup.translate(text)
        return self._controls.sub("", text)

    def rows(self, conversation: Conversation, notes: Counter[str] | None = None) -> list[TokenRow]:
        """Encode sequences in which each trained turn follows exactly the prompt that a sampler would get.

        Turns share a row while each prompt extends the last. A template that rewrites history gives several.
        `notes` gains whatever was changed or left out. Raises `TemplateRefusal`.
        """
        template = self.for_prompt(conversation)
        if template is not self:
            return template.rows(conversation, notes)
        if notes is None:
            notes = Counter()
        prepared = self._prepared(conversation, notes)
        rows: list[TokenRow] = []
        for index, message in enumerate(prepared.messages):
            if not message.loss:
                continue
            prompt, reply = self._turn(prepared.before(index), message, notes)
            if not rows or prompt[: len(rows[-1].ids)] != rows[-1].ids:
                rows.append(TokenRow([], []))
            row = rows[-1]
            row.trained += [False] * (len(prompt) - len(row.ids)) + [True] * len(reply)
            row.ids = prompt + reply
            row.reflections.append(message.reflection)
        return rows

    def _opens_reasoning(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self._marks.opening.strip())

    def _prepared(self, conversation: Conversation, notes: Counter[str]) -> Conversation:
        """Defuse outside text, and put tools in the protocol that is in use."""
        takes_reasoning = self.thinks and self._renderer.shows_reasoning and not self._closes_reasoning

        def defuse(text: str, escape: Rewrite = self._defuse) -> str:
            defused = escape(text)
            if len(defused) > len(text):
                notes[ESCAPED] += len(defused) - len(text)
            return defused

        def prepare(message: Message) -> Message:
            if message.role == "system":
                pieces = _PROTOCOL_TAGS.split(message.content)
                pieces[::2] = map(defuse, pieces[::2])
                return message._replace(content="".join(pieces))
            if message.role == "tool" and "tool_response>" in message.content:
                message = message._replace(content=defuse(message.content, escaped_result))
            if message.role == "assistant" and takes_reasoning and not message.reasoning:
                reasoning, content = split_reasoning(message.content)  # newer templates read only the field
                message = message._replace(reasoning=reasoning, content=content)
            return message.rewritten(defuse)

        tools = tuple(rewrite_json(conversation.tools, defuse))
        prepared = replace(conversation, messages=tuple(map(prepare, conversation.messages)), tools=tools)
        if prepared.uses_tools and self.native_syntax is None:
            return spelled_out(prepared)
        if self._markup and not self._markup.several_calls:
            return replace(prepared, messages=tuple(one_call_a_turn(prepared.messages, notes)))
        return prepared

    def _turn(self, history: Conversation, message: Message, notes: Counter[str]) -> tuple[list[int], list[int]]:
        """Encode the prompt, and the assistant's turn after it, through its terminator."""
        before = self._render(history.messages, history.tools, generate=True)
        terminator = self._call_terminator if message.tool_calls else self.terminator
        if self._markup is None:
            reply = self._rendered(history, message, before, terminator)
        else:
            if message.reasoning.strip() and before.rstrip().endswith(self.reasoning_end):
                notes[THINKING_IS_OFF] += 1
                message = message._replace(reasoning="")
            reply = self._marked(self._markup, message, before)
        for part, reason in ((message.reasoning, REASONING_LEFT_OUT), (message.content, TEXT_LEFT_OUT)):
            if part.strip() not in reply.replace("<think>", "") and part.strip() not in f"<think>{reply}":
                notes[reason] += 1
        prompt = self._encode(before)
        joined = self._encode(before + reply + terminator)
        if joined[: len(prompt)] == prompt:
            return prompt, joined[len(prompt) :]
        return prompt, self._tokenise(reply + terminator)  # the reply's start merged with the role header

    def _rendered(self, history: Conversation, message: Message, before: str, terminator: str) -> str:
        """Render the turn as the template writes it after the prompt `before`."""
        whole = self._render([*history.messages, message], history.tools, generate=False)
        reply, ended, rest = whole[len(before) :].rpartition(terminator)
        if not ended:  # in GLM, the next turn's first token ends this one
            reply = rest.rstrip()
        reasoning, content = message.reasoning.strip(), message.content.strip()
        if message.tool_calls:
            called = Counter(call.name for call in message.tool_calls)
            complete = all(reply.count(name) >= times for name, times in called.items())
        else:
            complete = content in reply
        complete &= not self.thinks or reasoning in reply
        if whole.startswith(before) and complete and terminator not in reply:
            return reply
        return self._as_sampled(message, before)  # the template drops a part, or rewrites the prompt

    def _marked(self, markup: Markup, message: Message, before: str) -> str:
        """Render the turn in a conversation of its own, and fit it to the prompt `before`.

        These templates rewrite earlier turns, and Gemma's prompt opens or closes a block that its history lacks.
        """
        lead = ""
        if message.tool_calls and before.rstrip().endswith(self.reasoning_end):
            lead, message = message.content, message._replace(content="")
        header = self._renderer.header
        reply = self._render([QUESTION, message], generate=False)[len(header) :].rstrip("\n")
        reply = reply.removesuffix(self.terminator).removesuffix(markup.call_end or "")
        reasoning = markup.arranged(message).reasoning
        if self.thinks and reasoning and markup.closing.strip() not in reply:  # the template left it out
            reply = f"{markup.opening}{reasoning}{markup.closing}{reply}"
        if not self._opens_reasoning(before) or self._opens_reasoning(header):
            return lead + reply
        if reply.startswith(markup.opening):
            return reply.removeprefix(markup.opening)
        return self.reasoning_end + reply

    def _as_sampled(self, message: Message, before: str) -> str:
        text, opened = message.content, self._opens_reasoning(before)
        if message.tool_calls:
            text = (self.call_syntax or STANDARD).appended(text, message.tool_calls)
        if message.reasoning and self.thinks:
            opening = "" if opened else "<think>\n"
            return f"{opening}{message.reasoning}\n</think>\n\n{text}"
        if opened and "</think>" in text:
            return text.removeprefix("<think>")
        if opened:
            return f"</think>{self._after_reasoning}{text}"
        return text

    @cached_property
    def _after_reasoning(self) -> str:
        """The space between `</think>` and the answer: two line breaks in Qwen, and none in GLM-4.7."""
        whole = self._render([QUESTION, ANSWER._replace(reasoning="PROBE-7")], generate=False)
        found = re.search(r"</think>(\s*)PROBE-2", whole)
        return found[1] if found else "\n\n"

    def _defuse(self, text: str) -> str:
        """Break up control-token text with a zero-width space, so that it can never become a turn boundary."""
        return self._controls.sub(lambda found: f"{found[0][0]}\u200b{found[0][1:]}", text)

    def _find_controls(self, probe: str) -> re.Pattern[str]:
        """Compile a pattern for the text of every control token, the longest first."""
        added = [token for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        controls = {token.content for token in added if token.special or token.content in probe} - _TEXT_TAGS
        if self._markup:
            controls |= {*self._markup.marks, self._markup.closing.strip()}
        ordered = sorted(controls, key=lambda text: (-len(text), text))
        return re.compile("|".join(map(re.escape, ordered)) or _MATCHES_NOTHING)

    def _find_terminator(self) -> str:
        for messages in (DIALOGUE[:2], DIALOGUE[:3]):  # some templates give it to the next message
            after = self._render(messages, generate=False).partition("PROBE-2")[2].partition("PROBE-3")[0]
            found = self._controls.search(after)
            if found:
                return found[0]
        if not self.tokenizer.eos_token:
            raise UsageError(f"{self.tokenizer.name_or_path} has no token that ends a turn.")
        return str(self.tokenizer.eos_token)

    @cached_property
    def _call_terminator(self) -> str:
        """What ends a turn that calls a tool. GLM has a token of its own for that."""
        if self._markup and self._markup.read_call:
            return self._markup.call_end or self.terminator
        if self.call_syntax is None:
            return self.terminator
        after = self._renderer.around(calling(PROBE_CALL.arguments)).rpartition("probe value")[2]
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
