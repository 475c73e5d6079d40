"""Replies that keep a call's `response_format`, strict tools and `tool_choice`, on backends that work on token ids.

The model first replies freely where it may reason or call a tool, and a reply that keeps the rules stands. Otherwise
its reasoning is kept, and the rest is decoded again under a JSON schema. So a backend need only constrain to a schema,
whatever the syntax of the model's calls.

Online RL needs the model's own probabilities. So there the free reply is always sampled whole, and its ids are the ones
that are trained. Decoding it again counts as a part of the environment, and the program gets what it would in `eval`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agentr.chat.calls import STANDARD, BadCall, JsonSyntax, json_or_text, to_json
from agentr.chat.messages import Call, Message
from agentr.chat.rules import Rules, fits_its_tool, parameters_of
from agentr.envs.tools.grammar import ToolGrammar, read_action
from agentr.model.source import ModelText
from agentr.samplers.base import Completion, Generated, Request
from agentr.seeds import derive_seed

Generate = Callable[[list[int], Request, int], Awaitable[Generated]]
_ANSWER = "PROBE-ANSWER"
_PROMPT_END = 16  # tokens, which hold the end of an empty reasoning block


class _CutShort(Exception):
    """The limit was reached in mid-value. The argument is the text so far."""


class ConstrainedReply:
    """The reply to one request."""

    def __init__(self, request: Request, rules: Rules, text: ModelText, generate: Generate) -> None:
        self._request = request
        self._rules = rules
        self._stop_ids = text.stop_ids
        self._template = text.template.for_prompt(request.conversation)
        self._generate = generate
        self._prompt = self._template.prompt(request.conversation)
        self._limit = min(request.max_tokens, text.context - len(self._prompt))
        self._written = ""  # the reply so far, as the model spells it
        self._tokens = 0

    async def sample(self, freely: Callable[[Request], Awaitable[Completion]]) -> Completion:
        request, rules = self._request, self._rules
        may_call = bool(request.tools) and request.may_call
        draft = Completion("", prompt_tokens=len(self._prompt))
        only_json = bool(rules.response_format) and not may_call
        if not only_json or request.logprobs or self._limit < 1:
            draft = await freely(request)
        elif self._may_reason:  # the answer's first word shows that the reasoning is over
            draft = await freely(replace(request, stop=(" ",)))
        if draft.cut_short and not (only_json and request.logprobs and draft.text):
            return draft
        calls = self._calls_in(draft) if may_call else []
        if self._stands(draft, calls):
            if calls and rules.response_format:  # no sentence may come before them
                return replace(draft, text="", calls=tuple(filter(None, calls)))
            return draft
        self._written = self._lead(draft.reasoning)
        draft = replace(draft, cut_short=False, mended=True)
        try:
            if calls or rules.tool_choice == "required":
                whole = replace(draft, text="", calls=await self._mended(calls))
            else:
                whole = replace(draft, text=await self._json("", rules.schema or {}))
        except _CutShort as cut:
            whole = replace(draft, text=cut.args[0], cut_short=True)
        return replace(whole, completion_tokens=self._tokens, token_ids=draft.token_ids if request.logprobs else ())

    @property
    def _may_reason(self) -> bool:
        ending = self._template.spelled(self._prompt[-_PROMPT_END:]).rstrip()
        return self._template.thinks and not ending.endswith(self._template.reasoning_end)

    def _calls_in(self, draft: Completion) -> list[Call | None]:
        """List the calls that a free reply made, with None for one that cannot be read."""
        reply = ToolGrammar(self._request.tools).parse_message(draft.message, syntax=draft.syntax)
        if isinstance(read_action(reply.action or "")[1], BadCall):
            return [None]
        return list(reply.calls)

    def _stands(self, draft: Completion, calls: list[Call | None]) -> bool:
        if calls:
            return all(map(self._is_allowed, calls))
        return not self._rules.broken_by(draft.text, (), self._request.tools)

    def _is_allowed(self, call: Call | None) -> bool:
        """A call that is forced must fit its tool's schema even if that is not strict, as on a vLLM server."""
        rules = self._rules
        if call is None or rules.tool not in ("", call.name):
            return False
        checked = rules.tool_choice == "required" or call.name in rules.strict
        return not checked or fits_its_tool(call, self._request.tools)

    async def _mended(self, drafted: list[Call | None]) -> tuple[Call, ...]:
        """Keep the calls before the first that breaks a rule, and decode that one again."""
        syntax = self._template.native_syntax or STANDARD
        kept: list[Call] = []
        for call in drafted:
            if call is None or not self._is_allowed(call):
                break
            kept.append(call)
            self._written += f"{syntax.write(call)}\n"
        broken = next(iter(drafted[len(kept) :]), None)
        opening, key = "", "arguments"
        if isinstance(syntax, JsonSyntax) and self._template.calls_are_plain:
            opening, key = syntax.before, syntax.key
        parameters = parameters_of(self._request.tools)
        name = self._rules.tool or (broken.name if broken else "")
        if name not in parameters:
            name = json_or_text(await self._json(f'{opening}{{"name":', {"enum": list(parameters)}))
        head = f'{opening}{{"name": {to_json(name)}, "{key}":'
        arguments = await self._json(head, {"type": "object"} | parameters[name])
        value = json_or_text(arguments)
        if not isinstance(value, dict):  # as with a number too large for JSON
            raise _CutShort(arguments)
        return (*kept, Call(name, value))

    def _lead(self, reasoning: str) -> str:
        """Return what the chat template writes between the prompt and the answer of a reply with this reasoning."""
        reply = Message("assistant", _ANSWER, loss=True, reasoning=reasoning)
        (row,) = self._template.rows(self._request.conversation.followed_by(reply))
        return self._template.spelled(row.ids[row.trained.index(True) :]).rpartition(_ANSWER)[0]

    async def _json(self, head: str, schema: dict[str, Any]) -> str:
        """Decode one value that fits `schema`, after the reply so far and `head`."""
        forced = self._template.tokenizer.encode(self._written + head, add_special_tokens=False)
        self._tokens = len(forced)
        if self._tokens >= self._limit:
            raise _CutShort("")
        seed = derive_seed(self._request.seed, head)
        request = replace(self._request, stop=(), schema=schema, seed=seed, logprobs=False)
        ids = (await self._generate([*self._prompt, *forced], request, self._limit - self._tokens)).ids
        self._tokens += len(ids)
        ended = bool(ids) and ids[-1] in self._stop_ids
        text = self._template.spelled(ids[:-1] if ended else ids).strip()
        if not ended and self._tokens >= self._limit:
            raise _CutShort(text)
        return text
