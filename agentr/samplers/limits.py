"""The limit on a reply's length, where the model reasons before it answers."""

import logging

from agentr.config import ModelSpec, Sampling
from agentr.samplers.base import Request

log = logging.getLogger(__name__)
DEFAULT_LIMIT = Sampling().reply_tokens  # the judge's too
_SWITCH_OFF = 'sampling.template.enable_thinking=false (for gpt-oss, sampling.template.reasoning_effort="low")'


def limit_of_call(asked: int | None, sampling: Sampling) -> int | None:
    """Return the limit of a reply to a program's call: the lower of its own and the user's, if either is set."""
    return min(filter(None, (asked, sampling.max_tokens)), default=None)


class ReasoningLimit:
    """The default limit suits a short thought and an action. Reasoning would use it up, and leave no action."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model = spec.model or "The model"
        self._raised = spec.sampling.reasoning_max_tokens
        self._said_raised = self._said_cut = False

    def raise_for_reasoning(self, request: Request) -> int:
        """Return the limit of a reply that reasons. One that the user chose is kept."""
        limit = request.max_tokens
        if request.limit_is_chosen or limit != DEFAULT_LIMIT or self._raised <= limit:
            return limit
        if not self._said_raised:
            self._said_raised = True
            log.warning(
                "%s reasons at length, so replies and verdicts may take %d tokens, not %d "
                "(sampling.reasoning_max_tokens). For a shorter run, --set %s.",
                *(self._model, self._raised, limit, _SWITCH_OFF),
            )
        return self._raised

    def report_cut(self, tokens: int) -> None:
        """Explain the first reply that was cut off before its reasoning ended. Its stage counts each."""
        if not self._said_cut and tokens > 1:  # a request for one token only loads the model
            self._said_cut = True
            log.warning(
                "%s was cut off after %d tokens while still reasoning, so it gave no answer. Raise "
                "sampling.max_tokens and splice.judge_max_tokens, within sampling.context, or --set %s.",
                *(self._model, tokens, _SWITCH_OFF),
            )
