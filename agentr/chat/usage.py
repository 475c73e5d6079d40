"""What a server reports to a program besides the reply, and token counts for prompts that no model has seen."""

from typing import NamedTuple, Self

from agentr.chat.calls import to_json
from agentr.chat.messages import Conversation, Message

CHARACTERS_IN_A_TOKEN = 4


class Usage(NamedTuple):
    """Turns store these by position, so a new one goes last."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_characters: int = 0  # of the prompt that was counted
    stopped_by: str = ""  # the call's stop string that ended the reply
    overflow: str = ""  # why the prompt was too long, if it was

    def for_prompt(self, prompt: Conversation) -> Self:
        """Carry the count over to another prompt, as after a splice. For the same prompt it stays the same."""
        size, counted = characters_in(prompt), self.prompt_characters
        if size < counted:
            tokens = self.prompt_tokens * size // counted
        else:
            tokens = self.prompt_tokens + (size - counted) // CHARACTERS_IN_A_TOKEN
        return self._replace(prompt_tokens=max(1, tokens), prompt_characters=size)


def characters_in(prompt: Conversation) -> int:
    return sum(map(_characters, prompt.messages)) + sum(len(to_json(tool)) for tool in prompt.tools)


def _characters(message: Message) -> int:
    calls = sum(len(call.name) + len(to_json(call.arguments)) for call in message.tool_calls)
    return len(message.content) + len(message.reasoning) + calls
