"""Text that another trainer's tokenizer would read as a turn boundary. Its model is unknown, so go by shape."""

import re
from collections import Counter
from collections.abc import Iterable

from agentr.chat.messages import Message

_CONTROL = re.compile(
    r"<[|\uff5c][\w\u2581.:/-]{1,64}[|\uff5c]?>|<\w{1,32}\|>"  # Qwen, Llama 3, Phi, gpt-oss, DeepSeek
    r"|</?s>|<</?SYS>>|\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS)\]"  # Llama 2, Mistral
    r"|<(?:start_of_turn|end_of_turn|bos|eos|pad|unk|sop)>|\[gMASK\]"  # Gemma, GLM
)


def defuse(text: str, changed: Counter[str]) -> str:
    """Put a zero-width space after the first character, as `ChatTemplate` does for our own trainer."""
    text, found = _CONTROL.subn(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
    if found:
        changed["control-token text defused"] += found
    return text


def defused(messages: Iterable[Message], changed: Counter[str]) -> tuple[Message, ...]:
    return tuple(message.rewritten(lambda text: defuse(text, changed)) for message in messages)
