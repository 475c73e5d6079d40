"""Any chat-completions server. It needs no tokenizer, and cannot take an adapter.

`sampling.stop` is applied to the reply and not sent, so that the stop string stays in the text. `sampling.context` is
left to the server, and `sampling.template` is sent as `chat_template_kwargs`. The server's own defaults apply, such as
a repetition penalty in `generation_config.json`, since the API has no field for them. vLLM drops those with
`--generation-config vllm`. It adapts to what a server refuses:

- Without `tools`, it uses the text protocol. vLLM takes them with `--enable-auto-tool-choice --tool-call-parser NAME`,
  and llama.cpp with `--jinja`.
- Without a system role, the instructions open the first user turn. Where no user message may follow a tool's result,
  the judge's question is added to that result.
- A refused `reasoning_content`, `temperature`, `top_p` or `seed` is no longer sent, and `max_completion_tokens`
  replaces `max_tokens` if the server asks for that.

If reasoning uses up the default limit, that request and all later ones get a higher one. Null content is an empty
reply, but content that a filter withheld fails the task.
"""

import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from agentr.chat.calls import call_of, to_json
from agentr.chat.markup import markup_in
from agentr.chat.messages import Call, Conversation, Message
from agentr.chat.replies import answer_start, split_reasoning
from agentr.chat.text_protocol import escaped_result, spelled_out
from agentr.config import ModelSpec
from agentr.errors import BackendError, ContextOverflow, RequestFault, UsageError
from agentr.files import sanitize
from agentr.samplers.base import (
    ANY_TOOL,
    Completion,
    Request,
    announce_protocol,
    stop_in_reasoning,
    through_answer_stop,
)
from agentr.samplers.http import Servers
from agentr.samplers.limits import ReasoningLimit

log = logging.getLogger(__name__)

# What a server may refuse, known by the words of its refusal. The request is then sent again without it.
_REFUSALS = {
    "max_tokens": re.compile(r"max_completion_tokens"),  # some hosted models take only that name
    "user after tool": re.compile(r"role '?user'? after role '?tool", re.I),
    "system": re.compile(
        r"system (role|messages?) (is |are )?not supported|support 'system'|roles must alternate", re.I
    ),
    "reasoning": re.compile(r"reasoning_content"),
}
# Sampling fields that some hosted models do not take. Where a refusal names several, the least needed goes first.
_OPTIONAL_FIELDS = ("seed", "top_p", "temperature")
_UNSUPPORTED = re.compile(
    r"HTTP 4(00|22)\b.*(un(support|known|recogni[sz]|expected)|(not|n't) (\w+ )?(support|permit|allow|accept)"
    r"|cannot both|deprecated|extra_forbidden|only .{0,30}(support|allow))",
    re.I,
)
_NO_TOOLS = re.compile(
    r"enable-auto-tool-choice|tool-call-parser|--jinja"  # vLLM, llama.cpp
    r"|(not|n't|no|un) ?(support|recogni[sz]|known|expected|allow)\w*[^.]{0,60}\b(tools?|function.?call\w*)\b"
    r"|\b(tools?|tool_choice|function.?call\w*)\b[^.]{0,60}(not |n't |un)(support|permit|allow|enable|available)",
    re.I,
)


class OpenAISampler:
    def __init__(self, spec: ModelSpec) -> None:
        self._model = spec.require_model()
        self._servers = Servers(spec)
        self._extra = {"chat_template_kwargs": spec.sampling.template} if spec.sampling.template else {}
        self._refused: frozenset[str] = frozenset()
        self._wanted_protocol = spec.sampling.tools
        self._native = self._wanted_protocol in ("auto", "native")
        self._reasoning_limit = ReasoningLimit(spec)
        self._reasons = False  # a reply's reasoning has reached the default limit
        self._dropped: frozenset[str] = frozenset()  # of the optional fields
        self._settled = False  # a request with tools was answered, so the protocol can no longer change

    async def use(self, adapter: Path | None) -> None:
        if adapter is not None:
            raise UsageError(
                f"--backend openai cannot load the adapter {adapter}. Use --backend vllm-server, or serve the "
                "adapter yourself and pass its name as --model."
            )

    async def sample(self, request: Request) -> Completion:
        if request.logprobs:
            raise UsageError("--backend openai gives no token ids or log-probabilities. Use --backend vllm-server.")
        limit = self._reasoning_limit
        asked = limit.raise_for_reasoning(request.max_tokens) if self._reasons else request.max_tokens
        completion, reasoned = await self._within_context(request, asked)
        if completion.cut_short and reasoned:
            if limit.raise_for_reasoning(request.max_tokens) > asked:
                self._reasons = True
                again = await self.sample(request)
                return replace(  # both requests were paid for
                    again,
                    prompt_tokens=again.prompt_tokens + completion.prompt_tokens,
                    completion_tokens=again.completion_tokens + completion.completion_tokens,
                )
            if not completion.text or answer_start(completion.text) is None:
                limit.report_cut(asked)
        return completion

    async def _within_context(self, request: Request, max_tokens: int) -> tuple[Completion, bool]:
        """Some servers refuse a limit that would not fit beside the prompt. One that we raised is then halved."""
        try:
            return await self._sample(replace(request, max_tokens=max_tokens), {})
        except ContextOverflow:
            if max_tokens <= request.max_tokens:
                raise
        return await self._within_context(request, max(max_tokens // 2, request.max_tokens))

    async def _sample(self, request: Request, dropping: dict[str, str]) -> tuple[Completion, bool]:
        """`dropping` holds fields that this request is tried without, each with the refusal that named it."""
        refused, native = self._refused, self._native
        left_out = self._dropped | dropping.keys()
        body = {name: value for name, value in self._body(request).items() if name not in left_out}
        protocol = ("native" if native else "text") if request.tools else ""
        read = partial(_completion, request.stop, protocol)
        try:
            answered = await self._servers.call(
                lambda url: self._servers.fetch(url, "/chat/completions", body, read), request.group
            )
        except RequestFault as fault:
            said = str(fault)
            if part := next(
                (part for part, words in _REFUSALS.items() if part not in refused and words.search(said)), ""
            ):
                self._refused |= {part}
            elif "tools" in body and not (self._settled and self._native) and _NO_TOOLS.search(said):
                self._fall_back_on_text(said)
            elif name := _unsupported_field(said, body):
                dropping = dropping | {name: said}
            else:
                raise
            return await self._sample(request, dropping)
        for name in sorted(dropping.keys() - self._dropped):  # only now is it known that the field was the cause
            self._dropped |= {name}
            log.warning("%s. So %s is no longer sent, and the server's own default applies.", dropping[name], name)
        if protocol and not self._settled:
            self._settled = True
            announce_protocol(self._model, native=native)
        return answered

    def _fall_back_on_text(self, refusal: str) -> None:
        if self._wanted_protocol == "native":
            raise BackendError(
                f"{refusal} This work needs native tool calls. Enable them on the server, or use "
                "--set sampling.tools=text in a new run."
            )
        self._native = False

    def _body(self, request: Request) -> dict[str, Any]:
        conversation = request.conversation
        if not self._native or conversation.calls_are_text:
            conversation = spelled_out(conversation)
        # `stop` is applied here: a server would cut the string off, and not say whether it had been written.
        body = {
            "model": self._model,
            "messages": _messages(conversation, self._refused),
            "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            **self._extra,
        }
        if conversation.tools:
            body["tools"] = list(conversation.tools)
            if not request.may_call:
                body["tool_choice"] = "none"
            elif request.must_call:
                named = {"type": "function", "function": {"name": request.must_call}}
                body["tool_choice"] = "required" if request.must_call == ANY_TOOL else named
        return body

    async def release(self) -> None:
        await self._servers.close()

    async def close(self) -> None:
        await self._servers.close()


def _unsupported_field(refusal: str, body: dict[str, Any]) -> str | None:
    found = _UNSUPPORTED.search(refusal)
    words = set(re.findall(r"\w+", refusal[found.start() :].lower())) if found else set()
    return next((name for name in _OPTIONAL_FIELDS if name in body and name in words), None)


def _messages(conversation: Conversation, refused: frozenset[str]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for message in conversation.messages:
        fields = _fields(message.rewritten(sanitize), reasoning="reasoning" not in refused)
        previous = turns[-1]["role"] if turns else None
        if previous == "system" and "system" in refused:
            fields["content"] = f"{turns.pop()['content']}\n\n{fields['content']}"
        elif (previous, message.role) == ("tool", "user") and "user after tool" in refused:
            turns[-1]["content"] += f"\n\n{fields['content']}"
            continue
        turns.append(fields)
    return turns


def _fields(message: Message, *, reasoning: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_call_id:
        fields |= {"content": escaped_result(message.content), "tool_call_id": message.tool_call_id}
    if message.tool_calls:
        fields["tool_calls"] = [
            call.as_dict() | {"function": {"name": call.name, "arguments": to_json(call.arguments)}}
            for call in message.tool_calls
        ]
    if message.reasoning and reasoning:
        fields["reasoning_content"] = message.reasoning
    return fields


def _completion(stop: tuple[str, ...], protocol: str, reply: Any) -> tuple[Completion, bool]:
    """The reply, and whether the model reasoned. Some providers hide the reasoning, and only count its tokens."""
    choice = reply["choices"][0]
    message, ending = choice["message"], choice.get("finish_reason")
    if ending in ("abort", "error"):
        raise ValueError("the server gave up in mid-reply")
    if ending == "content_filter":
        raise RequestFault("The server's content filter withheld a reply.")
    others = any(message.get(key) for key in ("reasoning_content", "reasoning", "tool_calls"))
    if not others and ("content" not in message or (message["content"] is None and ending is None)):
        raise ValueError("the reply has no content")
    whole = _text(message.get("content"))
    reasoning = _text(message.get("reasoning_content") or message.get("reasoning")) or _thinking(message.get("content"))
    if markup := markup_in(whole):  # the server has no parser for this family, and left its marks in the text
        marked, answer = split_reasoning(markup.translate(whole))
        if answer or ending == "length":  # otherwise the mark was only a word of the reply, such as a label [THINK]
            reasoning, whole = reasoning or marked, answer
    stopped = through_answer_stop(whole, stop)
    text, calls = _with_calls(stopped or whole, [call["function"] for call in message.get("tool_calls") or []])
    usage = reply.get("usage") or {}
    hidden = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    completion = Completion(
        text,
        cut_short=ending == "length" and stopped is None,
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
        stop_in_reasoning=stop_in_reasoning(text, stop),
        reasoning=reasoning,
        calls=calls,
        protocol=protocol,
        trimmed=bool(stopped and whole[len(stopped) :].strip()),
    )
    return completion, bool(reasoning or hidden or split_reasoning(text)[0])


def _with_calls(text: str, functions: list[dict[str, Any]]) -> tuple[str, tuple[Call, ...]]:
    """If the arguments of any call are malformed, all stay text: a server would refuse them in later requests."""
    calls = tuple(call for call in map(call_of, functions) if isinstance(call, Call))
    if len(calls) == len(functions):
        return text, calls
    for function in functions:
        arguments = function.get("arguments") or {}
        written = sanitize(arguments) if isinstance(arguments, str) else to_json(arguments)
        text += f'\n<tool_call>\n{{"name": {to_json(function.get("name"))}, "arguments": {written}}}\n</tool_call>'
    return text.lstrip(), ()


def _text(content: Any) -> str:
    """Content is a string, null, or a list of parts."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return "" if content is None else sanitize(content)


def _thinking(content: Any) -> str:
    """Mistral's API gives reasoning as parts of the content."""
    parts = content if isinstance(content, list) else []
    return "".join(_text(part.get("thinking")) for part in parts if part.get("type") == "thinking")
