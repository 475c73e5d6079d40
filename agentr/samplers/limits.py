"""The limit on a reply's length, where the model reasons before it answers."""

import logging

from agentr.config import ModelSpec, Sampling

log = logging.getLogger(__name__)
DEFAULT_LIMIT = Sampling().max_tokens  # the judge's too
_SWITCH_OFF = 'sampling.template.enable_thinking=false (for gpt-oss, sampling.template.reasoning_effort="low")'


def limit_of_call(asked: int | None, sampling: Sampling) -> int | None:
    """Return the limit of a reply to a program's call. The default of `sampling.max_tokens` has no say in it.

    A stored run holds every default, so only a value that differs from it shows that the user chose it.
    """
    if sampling.max_tokens == DEFAULT_LIMIT:
        return asked
    return min(asked or sampling.max_tokens, sampling.max_tokens)


class ReasoningLimit:
    """The default limit suits a short thought and an action. Reasoning would use it up, and leave no action."""

    def __init__(self, spec: ModelSpec) -> None:
        self._model = spec.model or "The model"
        self._raised = spec.sampling.reasoning_max_tokens
        self._said_raised = self._said_cut = False

    def raise_for_reasoning(self, limit: int) -> int:
        """Return the limit of a reply that reasons. One that the user chose is kept."""
        if limit != DEFAULT_LIMIT or self._raised <= limit:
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
