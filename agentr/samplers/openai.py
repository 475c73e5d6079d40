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
- Earlier reasoning is sent in the field in which the server writes it: `reasoning_content`, or `reasoning`.

A model that turns out to reason is scored and judged with no `temperature`, so the server takes the model's own. If
reasoning uses up the default limit, that request and all later ones get a higher one. Null content is an empty
reply, but content that a filter withheld fails the task.
"""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.chat.markup import markup_in
from agentr.chat.messages import Conversation, Message, without_system_role, without_user_after_tool
from agentr.chat.replies import answer_start, split_reasoning
from agentr.chat.rules import Rules
from agentr.chat.text_protocol import escaped_result, spelled_out
from agentr.config import ModelSpec
from agentr.dialects.base import ModelReply, ModelRequest
from agentr.dialects.openai_chat import OpenAIChat, read_reply, write_request
from agentr.errors import BackendError, ContextOverflow, RequestFault, UsageError
from agentr.files import sanitize
from agentr.samplers import ollama
from agentr.samplers.base import (
    Completion,
    Request,
    announce_protocol,
    stop_in_reasoning,
    through_answer_stop,
)
from agentr.samplers.http import LimitReached, Servers
from agentr.samplers.limits import ReasoningLimit

log = logging.getLogger(__name__)

# What a server may refuse, known by the words of its refusal. The request is then sent again without it.
_REFUSALS = {
    "max_tokens": re.compile(r"max_completion_tokens"),  # some hosted models take only that name
    "user after tool": re.compile(r"role '?user'? after role '?tool", re.I),
    "system": re.compile(
        r"system (role|messages?) (is |are )?not supported|support 'system'|roles must alternate", re.I
    ),
    "reasoning": re.compile(r"reasoning_content|['\".]reasoning['\":]"),
}
_EFFORT = "reasoning_effort"
# Sampling fields that some hosted models do not take. Where a refusal names several, the least needed goes first.
_OPTIONAL_FIELDS = ("parallel_tool_calls", "seed", "top_p", "temperature")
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
        self._template_options = spec.sampling.template
        self._refused: frozenset[str] = frozenset()
        self._wanted_protocol = spec.sampling.tools
        self._native = self._wanted_protocol in ("auto", "native")
        self._reasoning_limit = ReasoningLimit(spec)
        self._reasons = False  # a reply's reasoning has reached the default limit
        self._dropped: frozenset[str] = frozenset()  # of the optional fields
        self._settled = False  # a request with tools was answered, so the protocol can no longer change
        self._has_reasoned = False  # in any reply
        self._reasoning_field = "reasoning_content"
        self._ollama: ollama.PromptLengths | None = None  # once a reply shows that the server is Ollama

    async def use(self, adapter: Path | None) -> None:
        if adapter is not None:
            raise UsageError(
                f"--backend openai cannot load the adapter {adapter}. Use --backend vllm-server, or serve the "
                "adapter yourself and pass its name as --model."
            )

    async def sample(self, request: Request) -> Completion:
        if request.logprobs:
            raise UsageError("--backend openai gives no token ids or log-probabilities. Use --backend vllm-server.")
        if request.rules:  # a program's limit is its own
            return (await self._sample(request, {}))[0]
        limit = self._reasoning_limit
        asked = request.max_tokens
        if self._reasons:
            asked = limit.raise_for_reasoning(request)
        completion, reasoned = await self._within_context(request, asked)
        if completion.cut_short and reasoned:
            if limit.raise_for_reasoning(request) > asked:
                self._reasons = True
                return _with_cost_of(completion, await self.sample(request))
            if not completion.text or answer_start(completion.text) is None:
                limit.report_cut(asked)
        return completion

    async def _within_context(self, request: Request, max_tokens: int) -> tuple[Completion, bool]:
        """Sample, halving a limit that we raised while the server refuses it as too long for its context."""
        try:
            return await self._sample(replace(request, max_tokens=max_tokens), {})
        except ContextOverflow:
            if max_tokens <= request.max_tokens:
                raise
        return await self._within_context(request, max(max_tokens // 2, request.max_tokens))

    async def _sample(self, request: Request, dropping: dict[str, str]) -> tuple[Completion, bool]:
        """Sample, adapting to each refusal. `dropping` maps a field that is left out on trial to its refusal."""
        refused, native = self._refused, self._native
        left_out = self._dropped | dropping.keys()
        body = {name: value for name, value in self._body(request).items() if name not in left_out}
        try:
            reply = await self._servers.call(
                lambda url: self._servers.fetch(url, OpenAIChat.route, body, self._read), request.group
            )
        except LimitReached:  # OpenAI's answer where hidden reasoning took every token
            spent = request.max_tokens
            reply = ModelReply(
                Message("assistant", ""), cut_short=True, completion_tokens=spent, reasoning_tokens=spent
            )
        except RequestFault as fault:
            said = str(fault)
            parts = [part for part, words in _REFUSALS.items() if part not in refused and words.search(said)]
            if parts:
                self._refused |= {parts[0]}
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
        protocol = request.protocol(native=native)
        if protocol and not self._settled:
            self._settled = True
            announce_protocol(self._model, native=native)
        completion = _completion(reply, request.stop, protocol)
        reasoned = bool(completion.reasoning or reply.reasoning_tokens or split_reasoning(completion.text)[0])
        if self._ollama:
            self._ollama.require_whole(self._prompt(request.conversation).messages, reply.prompt_tokens, request.tools)
        self._has_reasoned |= reasoned
        switch_was_ignored = bool(self._ollama) and self._body(request).get(_EFFORT) != body.get(_EFFORT)
        if switch_was_ignored or (request.scored and reasoned and "temperature" in body):
            again, reasoned = await self._sample(request, {})
            return _with_cost_of(completion, again), reasoned
        return completion, reasoned

    def _read(self, body: Any) -> ModelReply:
        """Read a reply, and learn from it how the server wants its requests."""
        reply, message = read_reply(body), body["choices"][0]["message"]
        if message.get("reasoning") and not message.get("reasoning_content"):
            self._reasoning_field = "reasoning"
        if body.get("system_fingerprint") == ollama.FINGERPRINT and not self._ollama:
            self._ollama, self._reasoning_field = ollama.PromptLengths(), "reasoning"
        return reply

    def _fall_back_on_text(self, refusal: str) -> None:
        if self._wanted_protocol == "native":
            raise BackendError(
                f"{refusal} This work needs native tool calls. Enable them on the server, or use "
                "--set sampling.tools=text in a new run."
            )
        self._native = False

    def _body(self, request: Request) -> dict[str, Any]:
        # `stop` is not sent: a server would cut the string off, and not say whether it had been written.
        body = write_request(ModelRequest(self._prompt(request.conversation), _rules(request)))
        body |= {"model": self._model, "temperature": request.temperature, "top_p": request.top_p, "seed": request.seed}
        if "max_tokens" in self._refused and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self._template_options:
            own = request.rules.template_options if request.rules else {}
            body["chat_template_kwargs"] = self._template_options | own
        if self._ollama:
            body = ollama.thinking_switch(body.get("chat_template_kwargs", {})) | body
        if request.scored and self._has_reasoned:  # greedy reasoning may repeat itself without end
            del body["temperature"], body["top_p"]
        for message in body["messages"]:
            if "reasoning_content" in message:
                message[self._reasoning_field] = message.pop("reasoning_content")
        return body

    def _prompt(self, conversation: Conversation) -> Conversation:
        """Fit a conversation to what this server is known to take."""
        if not self._native or conversation.calls_are_text:
            conversation = spelled_out(conversation)
        messages = list(map(_escaped, conversation.messages))
        if "reasoning" in self._refused:
            messages = [message._replace(reasoning="") for message in messages]
        if "system" in self._refused:
            messages = without_system_role(messages)
        if "user after tool" in self._refused:
            messages = without_user_after_tool(messages)
        return replace(conversation, messages=tuple(messages))

    async def release(self) -> None:
        await self._servers.close()

    async def close(self) -> None:
        await self._servers.close()


def _with_cost_of(first: Completion, again: Completion) -> Completion:
    """Return the reply to a request that was repeated. Both were paid for."""
    return replace(
        again,
        prompt_tokens=again.prompt_tokens + first.prompt_tokens,
        completion_tokens=again.completion_tokens + first.completion_tokens,
    )


def _unsupported_field(refusal: str, body: dict[str, Any]) -> str | None:
    found = _UNSUPPORTED.search(refusal)
    if found is None:
        return None
    words = re.findall(r"\w+", refusal[found.start() :].lower())
    return next((name for name in _OPTIONAL_FIELDS if name in body and name in words), None)


def _rules(request: Request) -> Rules:
    return request.rules or Rules(max_tokens=request.max_tokens, tool_choice="auto" if request.may_call else "none")


def _escaped(message: Message) -> Message:
    if message.tool_call_id:
        message = message._replace(content=escaped_result(message.content))
    return message.rewritten(sanitize)


def _completion(reply: ModelReply, stop: tuple[str, ...], protocol: str) -> Completion:
    whole, reasoning = reply.message.content, reply.message.reasoning
    markup = markup_in(whole)
    if markup:  # the server has no parser for this family, and left its marks in the text
        marked, answer = split_reasoning(markup.translate(whole))
        if answer or reply.cut_short:  # otherwise the mark was only a word of the reply, such as a label [THINK]
            reasoning, whole = reasoning or marked, answer
    stopped = through_answer_stop(whole, stop)
    text = stopped or whole
    if reply.unread_calls:
        text = f"{text}\n{reply.unread_calls}".lstrip()
    return Completion(
        text,
        cut_short=reply.cut_short and stopped is None,
        prompt_tokens=reply.prompt_tokens,
        completion_tokens=reply.completion_tokens,
        stop_in_reasoning=stop_in_reasoning(text, stop),
        reasoning=reasoning,
        calls=tuple(replace(call, id="") for call in reply.message.tool_calls),
        protocol=protocol,
        trimmed=bool(stopped and whole[len(stopped) :].strip()),
    )
