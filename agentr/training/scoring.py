"""What the model says at the trained tokens, from a packed tree or from separate rows."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentr.errors import UsageError
from agentr.model.attention import Indices, LayoutMaker, tree_logits
from agentr.model.blocks import BlockLayout
from agentr.model.probe import enable_tree_attention
from agentr.model.sizes import chunk_rows
from agentr.training.chunking import chunked_logprobs, output_layer_inputs, output_logits
from agentr.training.examples import Tokens
from agentr.training.logprobs import token_logprobs
from agentr.training.packing import Batch, Unit, pack_tree, split_packed, split_padded

log = logging.getLogger(__name__)
FLEX_DEVICES = ("cuda",)  # elsewhere FlexAttention has no backward pass


class Scores(NamedTuple):
    """One number for each trained token of a sequence, at the place where the token is chosen."""

    logprobs: Tensor
    entropies: Tensor | None = None
    values: Tensor | None = None


class Reading(NamedTuple):
    """How to score."""

    temperature: float = 1.0
    entropies: bool = False


def _split(flat: Tensor | None, sizes: list[int]) -> Sequence[Tensor | None]:
    if flat is None:
        return [None] * len(sizes)
    return torch.split(flat, sizes)


class ValueHead(torch.nn.Module):
    """The critic. It reads the policy's last hidden state, and sends no gradient back into the policy."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size + 1))

    def forward(self, hidden: Tensor) -> Tensor:
        features = torch.nn.functional.normalize(hidden.detach().float(), dim=-1)
        return (features * self.weight[:-1]).sum(dim=-1) + self.weight[-1]


class Scorer(torch.nn.Module):
    """Packs where the model allows it. `computed_tokens` counts what passed through the model."""

    def __init__(
        self,
        model: Any,
        packing: bool,
        *,
        critic: bool = False,
        dtype: torch.dtype | None = None,
        layout: LayoutMaker | None = None,
    ) -> None:
        """`layout` is one that the model has been switched to already."""
        super().__init__()
        self.model = model
        self.critic = None
        if critic:
            self.critic = ValueHead(model.get_output_embeddings().in_features).to(model.device)
        self.computed_tokens = 0
        self.flex = False
        self.chunking = False  # if true, the logits of a long pass never exist all at once
        self._layout = layout
        if packing and layout is None:
            self._layout = self._choose_layout(dtype or model.dtype)

    @property
    def packed(self) -> bool:
        return self._layout is not None

    def _choose_layout(self, dtype: torch.dtype) -> LayoutMaker | None:
        plain = self.model.config._attn_implementation
        if self.model.device.type in FLEX_DEVICES:
            from agentr.training.flex import FlexLayout, backward_failure

            reason = self._enable(FlexLayout) or backward_failure(self.model, dtype)
            if reason is None:
                self.flex = True
                return FlexLayout
            self.model.set_attn_implementation(plain)
            log.info("FlexAttention is not used, because %s.", reason)
        reason = self._enable(BlockLayout)
        if reason is None:
            return BlockLayout
        log.warning("Rows are trained separately, not packed into trees, because %s.", reason)
        return None

    def _enable(self, make_layout: LayoutMaker) -> str | None:
        reason = enable_tree_attention(self.model, make_layout)
        if reason and hasattr(self.model, "reset_iter_state"):  # FSDP, perhaps left in the middle of a pass
            self.model.reset_iter_state()
        return reason

    def batches(self, units: Sequence[Unit], budget: int) -> list[Batch]:
        if self.packed:
            return split_packed(units, budget)
        return split_padded(units, budget)

    def forward(self, sequences: Sequence[Tokens], reading: Reading = Reading()) -> list[Scores]:  # noqa: B008
        targets = np.concatenate([sequence.ids[sequence.trained] for sequence in sequences]).astype(np.int64)
        chunked = self.chunking and len(targets) > chunk_rows(self.model)
        with output_layer_inputs(self.model, skip_layer=chunked) as hidden:
            logits, places = self._logits(sequences)
        rows = self._tensor(places)
        if chunked:
            logprobs, entropies = chunked_logprobs(self.model, hidden[-1], places, targets, *reading)
        else:
            logprobs, entropies = token_logprobs(logits, rows, self._tensor(targets), *reading)
        values = None
        if self.critic is not None:
            if len(hidden[-1]) != len(logits):
                raise UsageError("This model cannot keep chosen logits, so it takes no critic. Try --algorithm grpo.")
            values = self.critic(hidden[-1])[rows]
        sizes = [len(sequence.trained) for sequence in sequences]
        return list(map(Scores, logprobs.split(sizes), _split(entropies, sizes), _split(values, sizes)))

    @torch.no_grad()
    def can_chunk(self) -> bool:
        """Try whether the logits can be computed outside the model, which may scale or cap them in its own way."""
        computed = self.computed_tokens
        with output_layer_inputs(self.model, skip_layer=False) as hidden:
            own, _ = self._logits([Tokens(np.arange(8, dtype=np.int32), np.arange(4, 8))])
        self.computed_tokens = computed
        if not hidden or len(hidden[-1]) != len(own):
            return False
        return torch.allclose(output_logits(self.model, hidden[-1]).float(), own.float(), rtol=0.02, atol=1e-3)

    def _tensor(self, array: Indices) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def _logits(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        """Run the model. Return the logits that are needed, and for each trained token its row of them."""
        if self._layout is None:
            return self._padded_logits(sequences)
        pack = pack_tree(sequences)
        # A token is predicted at its parent, which at a fork is not the place before it.
        parents = [path[sequence.trained - 1] for path, sequence in zip(pack.paths, sequences, strict=True)]
        wanted, rows = np.unique(np.concatenate(parents), return_inverse=True)
        self.computed_tokens += len(pack.tokens)
        layout = self._layout(pack.segments, self.model.device)
        tokens, depths = self._tensor(pack.tokens), self._tensor(pack.depths)
        return tree_logits(self.model, tokens, depths, layout, self._tensor(wanted)), rows

    def _padded_logits(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        # Padding comes last and is never a target, so a causal model needs no mask for it.
        ids = np.zeros((len(sequences), max(len(sequence.ids) for sequence in sequences)), dtype=np.int64)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence.ids)] = sequence.ids
        self.computed_tokens += ids.size
        columns = np.unique(np.concatenate([sequence.trained - 1 for sequence in sequences]))
        inputs, kept = self._tensor(ids), self._tensor(columns)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(input_ids=inputs, use_cache=False, logits_to_keep=kept).logits
        else:
            logits = self.model(input_ids=inputs, use_cache=False).logits[:, kept]
        rows = [i * len(columns) + np.searchsorted(columns, s.trained - 1) for i, s in enumerate(sequences)]
        return logits.flatten(0, 1), np.concatenate(rows)
