"""A conversation's text for another trainer: control tokens defused, and whatever it has no field for written out."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial

from agentr.chat.messages import Conversation, Message, rewrite_json
from agentr.chat.replies import with_reasoning
from agentr.chat.text_protocol import escaped_result, spelled_out

DEFUSED = "control-token text defused"
TOOLS_AS_TEXT = "tools written as text, in Agent-R1's protocol and not by the model's own template"
REASONING_AS_TEXT = "reasoning written as text, in a <think> block"

# What a tokenizer would read as a turn boundary. The model is unknown, so this goes by shape.
_CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581.:/-]{1,64}[|\uff5c]?>|<\w{1,32}\|>"  # Qwen, Llama 3, Phi, gpt-oss, DeepSeek
    r"|</?s>|<</?SYS>>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"  # Llama 2, Mistral
    r"|<(?:start_of_turn|end_of_turn|bos|eos|pad|unk|sop)>|\[gMASK\]"  # Gemma, GLM
)


def defuse(text: str, changed: Counter[str]) -> str:
    """Put a zero-width space after the first character, as `ChatTemplate` does for our own trainer."""
    text, found = _CONTROL.subn(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
    if found:
        changed[DEFUSED] += found
    return text


def defused(conversation: Conversation, changed: Counter[str]) -> Conversation:
    """Defuse all of a conversation's text. Do this first, while it holds none of the protocol's own tags."""
    rewrite = partial(defuse, changed=changed)

    def safe(message: Message) -> Message:
        if message.role == "tool":
            escaped = escaped_result(message.content)
            changed[DEFUSED] += len(escaped) - len(message.content)
            message = message._replace(content=escaped)
        return message.rewritten(rewrite)

    return Conversation(tuple(map(safe, conversation.messages)), tuple(rewrite_json(conversation.tools, rewrite)))


def tools_as_text(conversation: Conversation, changed: Counter[str]) -> Conversation:
    changed[TOOLS_AS_TEXT] += conversation.uses_tools
    return spelled_out(conversation)


def reasoning_as_text(conversation: Conversation, changed: Counter[str]) -> Conversation:
    changed[REASONING_AS_TEXT] += any(message.reasoning for message in conversation.messages)
    messages = (
        message._replace(content=with_reasoning(message.reasoning, message.content), reasoning="")
        for message in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))
