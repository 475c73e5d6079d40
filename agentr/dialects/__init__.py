"""The model APIs, each read and written in one module. To add one, implement `base.Dialect` and list it here."""

from agentr.dialects.anthropic import AnthropicMessages
from agentr.dialects.base import Dialect
from agentr.dialects.openai_chat import OpenAIChat
from agentr.dialects.openai_responses import OpenAIResponses

DIALECTS: dict[str, type[Dialect]] = {
    dialect.route: dialect for dialect in (OpenAIChat, OpenAIResponses, AnthropicMessages)
}
