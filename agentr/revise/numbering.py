"""Which of the actor's steps each assistant message of a row is.

Counting them would not do: a prompt may hold example replies, and an agent may trim or rebuild its history.
"""

from collections.abc import Sequence
from dataclasses import replace

from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import format_reply
from agentr.chat.turns import Turn, conversations, stretches


def numbered_conversations(
    opening: Conversation, turns: Sequence[Turn], loss: Sequence[bool] = ()
) -> list[Conversation]:
    """Return `conversations`, each with its `steps`."""
    numbered = []
    for row, (prompt, places) in zip(conversations(opening, turns, loss), stretches(opening, turns), strict=True):
        earlier = turns[: places[0]] if places else turns
        steps = (*_repeated_steps(prompt, opening, earlier), *(place + 1 for place in places))
        numbered.append(replace(row, steps=steps))
    return numbered


def _repeated_steps(prompt: Conversation, opening: Conversation, earlier: Sequence[Turn]) -> list[int]:
    """Find each of a prompt's replies among the earlier turns, the latest first. One that is none of them gets 0."""
    replies, examples = replies_of(prompt), count_examples(prompt, opening)
    steps, latest = [0] * len(replies), len(earlier)
    for place in reversed(range(examples, len(replies))):
        steps[place] = next((step for step in range(latest, 0, -1) if repeats(replies[place], earlier[step - 1])), 0)
        if steps[place]:
            latest = steps[place] - 1
    return steps


def replies_of(conversation: Conversation) -> list[Message]:
    return [message for message in conversation.messages if message.role == "assistant"]


def count_examples(prompt: Conversation, opening: Conversation) -> int:
    """Count the replies that a prompt keeps of the opening, which came before the actor's first."""
    kept = 0
    for ours, theirs in zip(replies_of(prompt), replies_of(opening), strict=False):
        if (ours.content, ours.tool_calls) != (theirs.content, theirs.tool_calls):
            break
        kept += 1
    return kept


def repeats(message: Message, turn: Turn) -> bool:
    """Tell whether a message is a turn's reply: as it was written, shortened, or without its thought."""
    if turn.calls or message.tool_calls:
        return [(call.name, call.arguments) for call in message.tool_calls] == [
            (call.name, call.arguments) for call in turn.calls
        ]
    text, reply = message.content.strip(), turn.reply.strip()
    if text == reply or (turn.action is not None and text in (turn.action, format_reply(turn.action))):
        return True
    return bool(text) and reply.startswith(text.rstrip(".…") + " ")
