"""Expected failures. Each message names the cause and the remedy."""

from typing import Any

from agentr.masking import masked


class AgentRError(Exception):
    """A failure that the command line reports as one message. `result` holds the figures of any work done."""

    exit_status = 1

    def __init__(self, message: str, result: dict[str, Any] | None = None) -> None:
        super().__init__(masked(message))
        self.result = result


class UsageError(AgentRError):
    """Bad usage, settings or input file."""

    exit_status = 2


class NewerFormat(UsageError):
    """A later release stored this. It is not damaged, so nothing may repair it."""


class TemplateRefusal(UsageError):
    """A chat template raised on a conversation. `reason` is the template's own message."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"The chat template of {model} failed: {reason}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:  # so that it can come back from a Ray worker
        return UsageError, self.args


class DiskFull(AgentRError):
    """A write found no room. What was stored before it is whole."""


class BudgetSpent(AgentRError):
    """The run has used the tokens that `budget.tokens` allows. It resumes under a higher cap."""


class TooManyFailures(AgentRError):
    """More of a stage's tasks failed than `max_failed` allows, so the rest were stopped."""


class EnvironmentFault(AgentRError):
    """An environment raised, hung or broke its contract. It fails the task and is never scored as reward 0."""


class ReplayMismatch(EnvironmentFault):
    """The same task, seed and actions gave another observation."""


class RewardFault(EnvironmentFault):
    """A reward or an outcome is not a finite number in its declared range."""


class RequestFault(AgentRError):
    """One model request failed for good. It fails the task, and the others go on."""


class BackendError(AgentRError):
    """The model's engine or server cannot be used at all. It stops the run."""


class ContextOverflow(AgentRError):
    """The prompt leaves no room for a reply in the model's context."""


class NothingToTrain(AgentRError):
    """No sample survived search, splicing or the length limit."""
