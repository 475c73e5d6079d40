"""How a run of the program ended: with a reward, with an exception that is the model's fault, or with a crash."""

import json
import math
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from agentr.chat.calls import as_text
from agentr.chat.replies import Reply
from agentr.chat.rules import fits_its_tool, is_json
from agentr.dialects.base import ModelRequest

LOSE_ON = (
    *("LengthFinishReasonError", "MaxTurnsExceeded", "ModelBehaviorError"),  # openai and openai-agents
    *("GraphRecursionError", "OutputParserException", "StructuredOutputError"),  # LangGraph and LangChain
    *("StructuredOutputValidationError", "MultipleStructuredOutputsError", "OpenAIRefusalError"),
    *("ModelCallLimitExceededError", "ToolCallLimitExceededError"),
    *("AgentMaxStepsError", "AgentParsingError"),  # smolagents
    *("UsageLimitExceeded", "UnexpectedModelBehavior", "IncompleteToolCall"),  # Pydantic AI
    *("ToolRetriesExceeded", "OutputRetriesExceeded", "OutputTokenLimitExceeded"),  # a traceback shows no base class
    *("JSONDecodeError", "ValidationError"),
)
MAX_REASON_CHARACTERS = 2000
_TRACEBACK = "Traceback (most recent call last)"
_RAISED = re.compile(r"^(?: +\| )?([A-Za-z_][\w.<>]*)(?::.*)?$", re.MULTILINE)  # in an exception group it follows a bar


class Raised(NamedTuple):
    names: Sequence[str] = ()  # of the exception's class and, where they are known, of its bases
    line: str = ""  # its name and its message


class End(NamedTuple):
    said: str  # the last line of output, or the returned value as JSON
    crash: str = ""
    raised: Raised = Raised()


class Score(NamedTuple):
    reward: float
    reason: str = ""


def raised_in(stderr: str) -> Raised:
    """Find the exception that ended a command: that of its last traceback or, in another language, its last error."""
    _, found, rest = stderr.rpartition(_TRACEBACK)
    lines = [line for line in _RAISED.finditer(rest) if found or line[1].endswith(("Error", "Exception"))]
    lines = [line for line in lines if not line[1].endswith("ExceptionGroup")]
    if not lines:
        return Raised()
    line = lines[0] if found else lines[-1]
    return Raised([line[1]], line[0].lstrip(" |"))


def is_models_fault(raised: Raised, lose_on: Collection[str] | None, reply: Reply, request: ModelRequest) -> bool:
    """Whether the exception is one that `lose_on` names, by its own name or with its module's.

    Any program may raise the two general errors of the default list, so they count only after a reply that could
    have caused them.
    """
    names = {name.rpartition(".")[2] for name in raised.names}
    if lose_on is not None:
        return any(name.rpartition(".")[2] in names for name in lose_on)
    prompt, rules = request
    may_be_parsed = bool(reply.text and rules.response_format) or not reply.calls
    if "JSONDecodeError" in names:
        return may_be_parsed and not is_json(reply.text)
    if "ValidationError" in names:
        return may_be_parsed or not all(fits_its_tool(call, prompt.tools) for call in reply.calls)
    return not names.isdisjoint(LOSE_ON)


def read_score(said: str) -> Score | None:
    """Read a finite number, a truth value, or an object with either as its `reward`, and perhaps a `reason`."""
    with suppress(ValueError, OverflowError, RecursionError):
        value = json.loads(said) if said.startswith("{") or said in ("true", "false") else float(said)
        reason = ""
        if isinstance(value, dict):
            reason = as_text(value.get("reason") or "")
            value = value.get("reward")
        if isinstance(value, int | float) and math.isfinite(value):
            return Score(float(value), reason)
    return None
