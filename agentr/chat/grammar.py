"""How replies are read and written. An environment with its own sets `reply_grammar` to a subclass's instance."""

from collections.abc import Sequence

from agentr.chat.calls import STANDARD, CallSyntax
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import Reply, format_reply, parse_reply, split_reasoning, with_reasoning
from agentr.chat.rules import Rules
from agentr.chat.turns import Turn
from agentr.errors import EnvironmentFault

THOUGHT = "{thought}"  # marks the thought's place in a reflection that is yet to be written
NO_ACTION = "No action found. End your reply with one line: Action: <your action>"


class Grammar:
    """The default one: an optional `Thought: ...`, then `Action: ...`. All episodes share it, so it holds no state."""

    no_action = NO_ACTION  # the answer to a reply that holds no action
    stop: tuple[str, ...] = ()  # text that ends a reply, except inside its reasoning block

    def parse(self, text: str, cut_short: bool = False) -> Reply:
        """Find the action in a reply. `cut_short` says that the length limit ended the text."""
        return parse_reply(text, cut_short=cut_short)

    def write(self, action: str, thought: str = "") -> str:
        """Write a reply in which `parse` finds `action`: for demonstrations, planted mistakes and reflections."""
        return format_reply(action, thought)

    def preamble(self, instructions: str) -> tuple[Message, ...]:
        """Return the messages before the first observation."""
        return (Message("system", instructions),) if instructions else ()

    def calls_tool(self, action: str) -> bool:
        """Whether what follows this action is shown as a tool's result."""
        return False

    # Agent-R calls the methods below. They build on those above, and only the grammars of tools change them.

    rules: Rules | None = None  # those of the call, where a program asks for the reply

    def after(self, turns: Sequence[Turn]) -> "Grammar":
        """Return the grammar of the reply that follows `turns`."""
        return self

    def opening(self, instructions: str, observation: str) -> Conversation:
        return Conversation((*self.preamble(instructions), Message("user", observation)))

    def parse_message(self, message: Message, cut_short: bool = False, syntax: CallSyntax | None = None) -> Reply:
        """Parse the whole message as one text. `syntax` is how the model was asked to write calls."""
        text = STANDARD.appended(message.content, message.tool_calls)
        whole = with_reasoning(message.reasoning, text)
        if cut_short and not text:
            whole = whole.removesuffix("</think>")
        reply = self.parse(whole, cut_short)
        if not (isinstance(reply, Reply) and isinstance(reply.text, str) and isinstance(reply.action, str | None)):
            raise EnvironmentFault(f"{type(self).__name__}.parse() must return Reply(text, action), not {reply!s:.80}.")
        if not message.reasoning:
            return reply
        return reply._replace(text=split_reasoning(reply.text)[1], reasoning=message.reasoning)

    def reply_for(self, action: str, thought: str = "") -> Reply:
        return Reply(self.write(action, thought), action)


DEFAULT_GRAMMAR = Grammar()


def read_reply(
    grammar: Grammar, reply: str | Message, cut_short: bool = False, syntax: CallSyntax | None = None
) -> Reply:
    """Parse a reply, and turn a failure of a user's grammar into a fault."""
    if isinstance(reply, str):
        reply = Message("assistant", reply)
    try:
        return grammar.parse_message(reply, cut_short, syntax)
    except EnvironmentFault:
        raise
    except Exception as error:
        name = f"{type(grammar).__name__}.parse()"
        raise EnvironmentFault(f"{name} raised {type(error).__name__} on {reply.content[:80]!r}: {error}") from error


def write_reply(grammar: Grammar, action: str, thought: str = "") -> Reply:
    name = f"{type(grammar).__name__}.write()"
    try:
        reply = grammar.reply_for(action, thought)
    except Exception as error:
        raise EnvironmentFault(f"{name} raised {type(error).__name__} on {action[:80]!r}: {error}") from error
    if not isinstance(reply.text, str):
        raise EnvironmentFault(f"{name} must return a string, not {type(reply.text).__name__}.")
    return reply


def scripted_reply(grammar: Grammar, item: str) -> Reply:
    """Read an item of `demonstration()` or `expert()`, which is an action or a whole reply with its thought."""
    as_reply = read_reply(grammar, item)
    if as_reply.empty or grammar.calls_tool(item):
        return write_reply(grammar, item)
    as_action = write_reply(grammar, item)
    read_back = read_reply(grammar, as_action.whole)
    # A grammar may take any text for an answer, so both readings can fit. Where they agree, the item is an action.
    agree = read_back.action == as_reply.action and not (read_back.trimmed or as_reply.calls)
    if agree or read_back.action == item:
        return as_action
    return as_reply
