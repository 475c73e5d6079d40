"""The tokens that may follow under a JSON schema, by llguidance. Only a request with a schema imports this."""

from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from torch import Tensor

from agentr.errors import RequestFault
from agentr.model.source import ModelText

# With free whitespace, a small model may write blanks up to its limit. These are the separators of `json.dumps`.
_OPTIONS: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TOLERANCE = {"lenient": True, "coerce_one_of": True}  # the reply is checked in full afterwards


def vocabulary_of(text: ModelText) -> LLTokenizer:
    """Index a model's tokens. It takes about a second."""
    return from_tokenizer(text.template.tokenizer, eos_token=sorted(text.stop_ids))


class SchemaConstraint:
    """One reply's place in its schema. Once the value is whole, only a token that ends the turn may follow."""

    def __init__(self, vocabulary: LLTokenizer, schema: dict[str, Any]) -> None:
        try:
            grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_OPTIONS | _TOLERANCE)
        except ValueError as error:
            raise _refusal(str(error)) from None
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0)
        self.check()

    def masked(self, logits: Tensor) -> Tensor:
        allowed = torch.zeros(len(logits), dtype=torch.bool)  # a model may have more outputs than tokens
        known = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[: len(logits)]
        allowed[: len(known)] = known != 0
        return logits.masked_fill(~allowed.to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    def check(self) -> None:
        """Raise if the matcher has failed. It then allows only the turn's end, so no other request is harmed."""
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(reason: str) -> RequestFault:
    return RequestFault(f"A reply cannot be constrained to the call's JSON schema: {reason[:300]}")
