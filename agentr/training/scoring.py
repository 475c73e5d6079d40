"""Log-probabilities of the trained tokens, from a packed tree or from separate rows."""

import inspect
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentr.model.attention import BlockLayout, Indices, tree_logits
from agentr.model.probe import LayoutMaker, enable_tree_attention
from agentr.training.examples import Tokens
from agentr.training.packing import Unit, pack_tree, split_packed, split_padded

log = logging.getLogger(__name__)
_CHUNK_ROWS = {"cpu": 32}
_ACCELERATOR_CHUNK_ROWS = 1024


class _TokenLogprobs(torch.autograd.Function):
    """log softmax(logits)[rows, targets] in float32, without a float32 copy of all the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        ctx.chunk = _CHUNK_ROWS.get(logits.device.type, _ACCELERATOR_CHUNK_ROWS)
        normalisers = torch.cat([part.float().logsumexp(dim=-1) for part in logits.split(ctx.chunk)])
        ctx.save_for_backward(logits, rows, targets, normalisers)
        return logits[rows, targets].float() - normalisers[rows]

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, None, None]:
        logits, rows, targets, normalisers = ctx.saved_tensors
        (upstream,) = outputs
        weights = torch.zeros_like(normalisers).index_add_(0, rows, upstream)
        gradient = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.chunk):
            part = slice(start, start + ctx.chunk)
            piece = (logits[part].float() - normalisers[part, None]).exp_().mul_(-weights[part, None])
            inside = (rows >= start) & (rows < part.stop)
            gradient[part] = piece.index_put_(
                (rows[inside] - start, targets[inside]), upstream[inside], accumulate=True
            )
        return gradient, None, None


class Scorer:
    """Packs where the model allows it. `computed_tokens` counts what passed through the model."""

    def __init__(self, model: Any, packing: bool) -> None:
        self.model = model
        self.computed_tokens = 0
        self._layout = self._choose_layout() if packing else None

    @property
    def packed(self) -> bool:
        return self._layout is not None

    def _choose_layout(self) -> LayoutMaker | None:
        if self.model.device.type == "cuda":
            from agentr.training.flex import FlexLayout

            if (reason := enable_tree_attention(self.model, FlexLayout)) is None:
                return FlexLayout
            log.info("FlexAttention is not used, because %s.", reason)
        if (reason := enable_tree_attention(self.model)) is None:
            return BlockLayout
        log.warning("Rows are trained separately, not packed into trees, because %s.", reason)
        return None

    def batches(self, units: Sequence[Unit], budget: int) -> list[list[Unit]]:
        return split_packed(units, budget) if self.packed else split_padded(units, budget)

    def logprobs(self, sequences: Sequence[Tokens]) -> list[Tensor]:
        """For each sequence, one value for each trained token."""
        logits, rows = self._packed(sequences, self._layout) if self._layout else self._padded(sequences)
        targets = np.concatenate([sequence.ids[sequence.trained] for sequence in sequences]).astype(np.int64)
        values: Tensor = _TokenLogprobs.apply(logits, self._tensor(rows), self._tensor(targets))  # type: ignore[no-untyped-call]
        return list(values.split([len(sequence.trained) for sequence in sequences]))

    def _tensor(self, array: Indices) -> Tensor:
        return torch.from_numpy(array).to(self.model.device)

    def _packed(self, sequences: Sequence[Tokens], make_layout: LayoutMaker) -> tuple[Tensor, Indices]:
        pack = pack_tree(sequences)
        # A token is predicted at its parent, which at a fork is not the place before it.
        parents = [path[sequence.trained - 1] for path, sequence in zip(pack.paths, sequences, strict=True)]
        wanted, rows = np.unique(np.concatenate(parents), return_inverse=True)
        self.computed_tokens += len(pack.tokens)
        layout = make_layout(pack.segments, self.model.device)
        tokens, depths = self._tensor(pack.tokens), self._tensor(pack.depths)
        return tree_logits(self.model, tokens, depths, layout, self._tensor(wanted)), rows

    def _padded(self, sequences: Sequence[Tokens]) -> tuple[Tensor, Indices]:
        # Padding comes last and is never a target, so a causal model needs no mask for it.
        ids = np.zeros((len(sequences), max(len(sequence.ids) for sequence in sequences)), dtype=np.int64)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence.ids)] = sequence.ids
        self.computed_tokens += ids.size
        columns = np.unique(np.concatenate([sequence.trained - 1 for sequence in sequences]))
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            logits = self.model(
                input_ids=self._tensor(ids), use_cache=False, logits_to_keep=self._tensor(columns)
            ).logits
        else:
            logits = self.model(input_ids=self._tensor(ids), use_cache=False).logits[:, self._tensor(columns)]
        rows = [i * len(columns) + np.searchsorted(columns, s.trained - 1) for i, s in enumerate(sequences)]
        return logits.flatten(0, 1), np.concatenate(rows)
