"""What Ollama does in silence: it ignores `chat_template_kwargs`, and drops the oldest messages of a long prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentr.chat.messages import Message
from agentr.errors import ContextOverflow

FINGERPRINT = "fp_ollama"
_REMEMBERED_PROMPTS = 100_000


def thinking_switch(template: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a chat template's arguments into the one field that Ollama reads."""
    if template.get("enable_thinking") is False:
        return {"reasoning_effort": "none"}
    return {name: value for name, value in template.items() if name == "reasoning_effort"}


class PromptLengths:
    """Finds a prompt that had fewer tokens than it must have: a word takes at least one, and so does a message."""

    def __init__(self) -> None:
        self._tokens: dict[int, int] = {}

    def require_whole(self, messages: Sequence[Message], tokens: int, tools: object) -> None:
        """Raise `ContextOverflow` if the server's count of `tokens` shows that it dropped some of `messages`."""
        last = max((index for index, message in enumerate(messages) if message.role == "assistant"), default=0)
        least = _least_tokens(messages)
        earlier = self._tokens.get(_key(messages[:last], tools))
        if earlier and not any(message.reasoning for message in messages[:last]):  # which a template may now drop
            least = max(least, earlier + _least_tokens(messages[last:]))
        if 0 < tokens < least:
            raise ContextOverflow(
                f"Ollama read {tokens} tokens of a prompt that has at least {least}, so it dropped messages. Give the "
                "model a longer num_ctx."
            )
        if len(self._tokens) >= _REMEMBERED_PROMPTS:
            self._tokens.clear()
        self._tokens[_key(messages, tools)] = tokens


def _least_tokens(messages: Sequence[Message]) -> int:
    """A reply's text is not counted beside a call or reasoning, since some templates leave it out there."""
    shown = (message for message in messages if not message.tool_calls and "</think>" not in message.content)
    return sum(1 + len(message.content.split()) for message in shown)


def _key(messages: Sequence[Message], tools: object) -> int:
    return hash(repr((messages, tools)))
