"""What a turn stores in `recorded`, so that a replay of the program takes the same course."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from agentr.chat.rules import Rules
from agentr.envs.agent.order import Mark
from agentr.envs.agent.others import RecordedAnswer


class TurnRecord(NamedTuple):
    rules: Rules = Rules()  # of the program's next call
    others: Sequence[RecordedAnswer] = ()  # what other models answered during the step
    opening: Sequence[RecordedAnswer] = ()  # on the first turn: and before the actor's first call
    following: Mark | None = None  # of the next call
    first: Mark | None = None  # on the first turn: of the call that it answers
    overlaps: bool = False  # the program had made several calls at once

    def as_text(self) -> str:
        fields = {
            name: value for name, value in self._asdict().items() if value != self._field_defaults[name] and value
        }
        return json.dumps(fields, ensure_ascii=False) if fields else ""

    @classmethod
    def of(cls, text: str) -> Self:
        fields: dict[str, Any] = json.loads(text or "{}")
        rules = Rules(*fields.get("rules", ()))
        rules = rules._replace(stop=tuple(rules.stop), strict=tuple(rules.strict))
        others, opening = ([RecordedAnswer(*each) for each in fields.get(name, ())] for name in ("others", "opening"))
        following, first = (Mark(*fields[name]) if name in fields else None for name in ("following", "first"))
        return cls(rules, others, opening, following, first, fields.get("overlaps", False))
