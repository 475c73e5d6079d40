"""Any chat-completions server. It needs no tokenizer, and cannot take an adapter."""

import re
from functools import partial
from pathlib import Path
from typing import Any

from agentr.chat.calls import STANDARD, Call, json_or_text
from agentr.chat.tooling import spelled_out
from agentr.config import Settings
from agentr.errors import RequestFault, UsageError
from agentr.files import storable
from agentr.samplers.base import Completion, Request, stop_in_reasoning, through_answer_stop
from agentr.samplers.http import Servers

_NO_SYSTEM = re.compile(r"system (role|messages?) (is |are )?not supported|support 'system'|roles must alternate", re.I)


class OpenAISampler:
    def __init__(self, settings: Settings) -> None:
        self._model = settings.require_model()
        self._servers = Servers(settings)
        self._extra = {"chat_template_kwargs": settings.sampling.template} if settings.sampling.template else {}
        self._limit_field = "max_tokens"
        self._fold_system = False

    async def use(self, adapter: Path | None) -> None:
        if adapter is not None:
            raise UsageError(
                f"--backend openai cannot load the adapter {adapter}. Use --backend vllm-server, or serve the "
                "adapter yourself and pass its name as --model."
            )

    async def sample(self, request: Request) -> Completion:
        if request.logprobs:
            raise UsageError("--backend openai gives no token ids or log-probabilities. Use --backend vllm-server.")
        field, fold = self._limit_field, self._fold_system
        # `stop` is applied here: a server would cut the string off, and not say whether it had been written.
        body = {
            "model": self._model,
            "messages": _messages(request, fold),
            field: request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed,
            **self._extra,
        }
        read = partial(_completion, request.stop)
        try:
            return await self._servers.call(
                lambda url: self._servers.fetch(url, "/chat/completions", body, read), request.group
            )
        except RequestFault as fault:
            if field == "max_tokens" and "max_completion_tokens" in str(fault):
                self._limit_field = "max_completion_tokens"  # some hosted models take only this name
            elif not fold and _NO_SYSTEM.search(str(fault)):
                self._fold_system = True
            else:
                raise
        return await self.sample(request)

    async def release(self) -> None:
        await self._servers.close()

    async def close(self) -> None:
        await self._servers.close()


def _messages(request: Request, fold_system: bool) -> list[dict[str, str]]:
    turns = [{"role": role, "content": storable(content)} for role, content, _ in spelled_out(request.messages)]
    if fold_system and len(turns) > 1 and turns[0]["role"] == "system":
        turns[:2] = [{"role": "user", "content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}]
    return turns


def _completion(stop: tuple[str, ...], reply: Any) -> Completion:
    choice = reply["choices"][0]
    message, ending = choice["message"], choice.get("finish_reason")
    if ending in ("abort", "error"):
        raise ValueError("the server gave up in mid-reply")
    if ending == "content_filter":
        raise RequestFault("The server's content filter withheld a reply.")
    others = any(message.get(key) for key in ("reasoning_content", "reasoning", "tool_calls"))
    if not others and ("content" not in message or (message["content"] is None and ending is None)):
        raise ValueError("the reply has no content")
    text = _text(message.get("content"))
    for call in message.get("tool_calls") or []:  # a server with a tool parser takes them out of the text
        arguments = call["function"].get("arguments") or {}
        arguments = json_or_text(arguments.strip()) if isinstance(arguments, str) else arguments
        text = f"{text}\n{STANDARD.write(Call(call['function']['name'], arguments))}".lstrip()
    stopped = through_answer_stop(text, stop)
    text = stopped or text
    cut_short = ending == "length" and stopped is None
    if reasoning := _text(message.get("reasoning_content") or message.get("reasoning")):
        text = f"<think>{reasoning}" if cut_short and not text else f"<think>{reasoning}</think>{text}"
    usage = reply.get("usage") or {}
    tokens = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    return Completion(text, cut_short, *tokens, stop_in_reasoning=stop_in_reasoning(text, stop))


def _text(content: Any) -> str:
    """Content is a string, null, or a list of parts."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return "" if content is None else storable(content)
