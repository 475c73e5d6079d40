"""Whether a model will reason before it answers, as its chat template's prompt shows."""

from functools import lru_cache

from agentr.chat.markup import GEMMA, MISTRAL, Markup, markup_in
from agentr.chat.messages import Conversation
from agentr.chat.rendering import QUESTION
from agentr.chat.template import ChatTemplate


def markup_of(template: ChatTemplate) -> Markup | None:
    return markup_in(str(template.tokenizer.chat_template))


@lru_cache(maxsize=16)
def will_reason(template: ChatTemplate) -> bool:
    """It does if it has a reasoning channel, which the template's arguments leave switched on."""
    if not template.thinks:
        return False
    prompt, markup = template.spelled(template.prompt(Conversation((QUESTION,)))).rstrip(), markup_of(template)
    if prompt.endswith(template.reasoning_end):
        return False
    if markup is GEMMA:
        return "<|think|>" in prompt
    if markup is MISTRAL:
        return '"none"' not in prompt  # its reasoning_effort
    # The template of a model that never reasons may still write reasoning, as Qwen3-Instruct's does. It has no switch.
    has_switch = "enable_thinking" in str(template.tokenizer.chat_template)
    return template.opens_reasoning or has_switch or template.reasoning_end != "</think>"
