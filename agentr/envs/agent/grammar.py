"""Replies as a server would hand them to the program: tool calls if there are any, and otherwise the text as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from agentr.chat.calls import CallSyntax
from agentr.chat.grammar import Grammar
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import OVERFLOW, Reply, answer_start, format_reply
from agentr.chat.rules import Rules, is_json
from agentr.chat.turns import Turn
from agentr.dialects.base import ModelRequest
from agentr.envs.agent.record import TurnRecord
from agentr.envs.tools.grammar import Answer, ToolGrammar, answer_action, read_action

# Only `splice.style = turn` uses it. It must be no word that a program's own protocol might have.
REFLECTION_ACTION = "reconsider_last_step"
_CUT_SHORT = "<cut_short/>"  # ends the action of a reply that the length limit ended
_UNREADABLE = "<unreadable_call/>"


def was_cut_short(reply: Reply) -> bool:
    return (reply.action or "").endswith(_CUT_SHORT)


def flaw_of(reply: Reply, request: ModelRequest) -> str:
    """Say why a server that keeps the call's rules could not have sent this as a whole reply, or return nothing."""
    if reply.action == OVERFLOW:
        return ""
    if was_cut_short(reply):
        return "was cut off by the length limit"
    if (reply.action or "").endswith(_UNREADABLE):
        return "held a tool call that cannot be read"
    field = request.rules.broken_by(reply.text, reply.calls, request.prompt.tools)
    if field:
        return f"ignored the call's `{field}`"
    return "" if reply.calls or reply.text else "was empty"


@dataclass(frozen=True)
class AgentGrammar(ToolGrammar):
    """Each call of the program brings its own tools and rules, so each turn has its own grammar."""

    reflection_action: str = REFLECTION_ACTION
    first: Conversation = field(default=Conversation((Message("user", ""),)))  # the program's first prompt
    rules: Rules = field(default=Rules())

    def __post_init__(self) -> None:
        super().__post_init__()
        rules = self.rules
        after_calls = self.stop if self._may_call else ()
        object.__setattr__(self, "stop", (*rules.stop, *after_calls))

    @property
    def _may_call(self) -> bool:
        return bool(self.schemas) and self.rules.tool_choice != "none"

    def opening(self, instructions: str, observation: str) -> Conversation:
        return self.first

    def after(self, turns: Sequence[Turn]) -> Grammar:
        played = [turn for turn in turns if turn.reaches_environment]
        if not played:
            return self
        tools = next((turn.prompt.tools for turn in reversed(played) if turn.prompt), self.schemas)
        rules = TurnRecord.of(played[-1].recorded).rules
        if (rules, tools) == (self.rules, self.schemas):
            return self
        return replace(self, schemas=tools, rules=rules)

    def reply_for(self, action: str, thought: str = "") -> Reply:
        if action == OVERFLOW:
            return Reply("", action)
        if action != self.reflection_action and isinstance(read_action(action)[1], Answer):
            return self.parse(self.write(action.removesuffix(_CUT_SHORT).removesuffix(_UNREADABLE), thought))
        return super().reply_for(action, thought)

    def parse_message(self, message: Message, cut_short: bool = False, syntax: CallSyntax | None = None) -> Reply:
        message = message._replace(content=self._before_stop(message.content))
        if not self._may_call:
            message = message._replace(tool_calls=())
        reply = super().parse_message(message, cut_short, syntax)
        if len(reply.calls) > 1 and not self.rules.parallel:
            return self._calling(reply.text, reply.calls[:1])._replace(reasoning=reply.reasoning, trimmed=True)
        return reply

    def parse(self, text: str, cut_short: bool = False) -> Reply:
        text = text.strip()
        if text.endswith(format_reply(self.reflection_action)):
            return Reply(text, self.reflection_action)
        start = self._answer_start(text)
        answer = "" if start is None else text[start:].strip()
        flaw = ""
        schema = self.rules.schema
        if self._may_call and self._calls_in(answer) and not (schema and is_json(answer, schema)):
            calling = super().parse(text, cut_short)
            if calling.calls:
                return calling
            flaw = _UNREADABLE
        if cut_short:
            flaw = _CUT_SHORT
        return Reply(text, answer_action(answer) + flaw, truncated=cut_short)

    def _before_stop(self, text: str) -> str:
        """Cut the text before its stop string, which our samplers keep and OpenAI's APIs leave out."""
        start = answer_start(text) or 0
        ends = [text.index(mark, start) for mark in self.stop if mark in text[start:]]
        return text[: min(ends, default=len(text))]
