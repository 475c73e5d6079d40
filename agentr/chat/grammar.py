"""How replies are read and written. An environment with its own sets `reply_grammar` to a subclass's instance."""

from agentr.chat.replies import Reply, format_reply, parse_reply
from agentr.errors import EnvironmentFault
from agentr.types import Message

NO_ACTION = "No action found. End your reply with one line: Action: <your action>"


class Grammar:
    """The usual one: an optional `Thought: ...`, then `Action: ...`. All episodes share it, so it holds no state."""

    no_action = NO_ACTION  # the answer to a reply that holds no action
    stop: tuple[str, ...] = ()  # text that ends a reply, except inside its reasoning block

    def parse(self, text: str, cut_short: bool = False) -> Reply:
        """`cut_short` says that the length limit ended the text."""
        return parse_reply(text, cut_short=cut_short)

    def write(self, action: str, thought: str = "") -> str:
        """A reply in which `parse` finds `action`: for demonstrations, planted mistakes and reflections."""
        return format_reply(action, thought)

    def preamble(self, instructions: str) -> tuple[Message, ...]:
        """The messages before the first observation."""
        return (Message("system", instructions),) if instructions else ()

    def calls_tool(self, action: str) -> bool:
        """Whether what follows this action is shown as a tool's result."""
        return False


DEFAULT_GRAMMAR = Grammar()


def read_reply(grammar: Grammar, text: str, cut_short: bool = False) -> Reply:
    """`grammar.parse`, with a failure of a user's grammar turned into a fault."""
    name = f"{type(grammar).__name__}.parse()"
    try:
        reply = grammar.parse(text, cut_short)
    except Exception as error:
        raise EnvironmentFault(f"{name} raised {type(error).__name__} on {text[:80]!r}: {error}") from error
    if not (isinstance(reply, Reply) and isinstance(reply.text, str) and isinstance(reply.action, str | None)):
        raise EnvironmentFault(f"{name} must return Reply(text, action), not {str(reply)[:80]}.")
    return reply


def write_reply(grammar: Grammar, action: str, thought: str = "") -> Reply:
    name = f"{type(grammar).__name__}.write()"
    try:
        text = grammar.write(action, thought)
    except Exception as error:
        raise EnvironmentFault(f"{name} raised {type(error).__name__} on {action[:80]!r}: {error}") from error
    if not isinstance(text, str):
        raise EnvironmentFault(f"{name} must return a string, not {type(text).__name__}.")
    return Reply(text, action)
