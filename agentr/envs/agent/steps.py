"""What the program's next prompt says about the reply before it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from agentr.chat.failures import hints_at_failure
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import Reply
from agentr.chat.turns import Turn, conversation


class StepFeedback(NamedTuple):
    messages: Sequence[Message]  # those that answer the reply
    prompt: Conversation | None  # unless it is just the last one, the reply and the observation
    failed: bool  # by its wording alone, which is counted and masks nothing
    news: Sequence[str]  # the texts of `messages`, less what a rebuilt prompt only repeats

    @property
    def texts(self) -> list[str]:
        return [message.content for message in self.messages]


def results_for(texts: Sequence[str], calls: int) -> tuple[str, ...]:
    """Return a result for each call, if there are several. Where they cannot be told apart, the first has all."""
    if calls < 2:
        return ()
    if len(texts) == calls:
        return tuple(texts)
    return ("\n".join(texts), *[""] * (calls - 1))


def with_reply(prompt: Conversation, reply: Reply) -> Conversation:
    turn = Turn(reply.text, None, "", reasoning=reply.reasoning, calls=reply.calls, results=("",) * len(reply.calls))
    return conversation(prompt, [turn]).before(len(prompt.messages) + 1)


def feedback_on(said: Conversation, following: Conversation) -> StepFeedback:
    """Find what answers the reply that ends `said` in the prompt that the program sent next."""
    size, ids = len(said.messages), [call.id for call in said.messages[-1].tool_calls]
    extends, new = following.messages[:size] == said.messages, following.messages[size:]
    plain = [("tool", id) for id in ids] or [("user", "")]
    if extends and following.tools == said.tools and [(each.role, each.tool_call_id) for each in new] == plain:
        return StepFeedback(new, None, _any_error(new), [message.content for message in new])
    # A rewritten history numbers its calls anew, so only what follows its last reply answers ours.
    last_reply = max((i for i, message in enumerate(following.messages) if message.role == "assistant"), default=-1)
    answers = [message for message in following.messages[last_reply + 1 :] if message.role != "system"]
    goes_on = last_reply >= 0
    before = said.messages[-2]
    if answers and _was_added_to(before, answers[0]):  # the reply itself was left out
        answers[0] = answers[0]._replace(content=answers[0].content.removeprefix(before.content).strip())
        goes_on = True
    news = [message.content for message in answers] if goes_on else _new_lines(answers, said.messages)
    return StepFeedback(answers, following, goes_on and _any_error(answers), news)


def _new_lines(messages: Sequence[Message], earlier: Sequence[Message]) -> list[str]:
    def lines(of: Sequence[Message]) -> Counter[str]:
        return Counter(line for message in of for line in message.content.splitlines())

    return list(lines(messages) - lines(earlier))


def _was_added_to(old: Message, new: Message) -> bool:
    return old.role == new.role and old.content != new.content and new.content.startswith(old.content)


def _any_error(messages: Sequence[Message]) -> bool:
    return any(hints_at_failure(message.content) for message in messages)
