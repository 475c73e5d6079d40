"""Replies as a server would hand them to the program: tool calls if there are any, and otherwise the text as it is."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from agentr.chat.calls import CallSyntax
from agentr.chat.grammar import Grammar
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import Reply, answer_start, format_reply
from agentr.chat.rules import Rules
from agentr.chat.turns import Turn
from agentr.envs.agent.others import RecordedAnswer
from agentr.envs.tools.grammar import Answer, ToolGrammar, answer_action, read_action

# Only `splice.style = turn` uses it. It must be no word that a program's own protocol might have.
REFLECTION_ACTION = "reconsider_last_step"
_CUT_SHORT = "<cut_short/>"  # ends the action of a reply that the length limit ended
_UNREADABLE = "<unreadable_call/>"


class TurnRecord(NamedTuple):
    """What a turn stores in `recorded`."""

    rules: Rules = Rules()  # of the program's next call
    others: Sequence[RecordedAnswer] = ()  # what other models answered during the step
    opening: Sequence[RecordedAnswer] = ()  # on the first turn: and before the actor's first call

    def as_text(self) -> str:
        fields = {
            name: value for name, value in self._asdict().items() if value != self._field_defaults[name] and value
        }
        return json.dumps(fields, ensure_ascii=False) if fields else ""

    @classmethod
    def of(cls, text: str) -> Self:
        fields: dict[str, Any] = json.loads(text or "{}")
        rules = Rules(*fields.get("rules", ()))
        answers = ([RecordedAnswer(*answer) for answer in fields.get(name, ())] for name in ("others", "opening"))
        return cls(rules._replace(stop=tuple(rules.stop)), *answers)


def was_cut_short(reply: Reply) -> bool:
    return (reply.action or "").endswith(_CUT_SHORT)


def is_sound(reply: Reply, rules: Rules) -> bool:
    """Whether a server that keeps the call's rules could have sent this as a whole reply."""
    if (reply.action or "").endswith((_CUT_SHORT, _UNREADABLE)) or not (reply.calls or reply.text):
        return False
    if rules.tool_choice == "required":
        return bool(reply.calls) and all(rules.tool in ("", call.name) for call in reply.calls)
    return True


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
        object.__setattr__(self, "tool_choice", rules.tool_choice)
        object.__setattr__(self, "required_tool", rules.tool)
        object.__setattr__(self, "max_tokens", rules.max_tokens)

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
        if self._may_call and self._calls_in(answer):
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
