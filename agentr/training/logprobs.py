"""Log-probabilities and entropies in float32, without a float32 copy of all the logits."""

from typing import Any

import torch
from torch import Tensor

_CPU_ROWS = 32  # at a time, so that they stay in its cache
_ACCELERATOR_LOGITS = 2**26


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    if temperature == 1:
        return logits.float()
    return logits.float() / temperature


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.chunk = _CPU_ROWS if logits.is_cpu else _ACCELERATOR_LOGITS // logits.shape[-1]
        ctx.temperature, ctx.with_entropy = temperature, with_entropy
        normalisers, entropies = logits.new_zeros((2, len(logits)), dtype=torch.float32)
        for start in range(0, len(logits), ctx.chunk):
            part = slice(start, start + ctx.chunk)
            scores = _tempered(logits[part], temperature)
            normalisers[part] = scores.logsumexp(dim=-1)
            if with_entropy:
                entropies[part] = torch.special.entr(scores.softmax(dim=-1)).sum(dim=-1)
        ctx.save_for_backward(logits, rows, targets, normalisers, entropies)
        return _tempered(logits[rows, targets], temperature) - normalisers[rows], entropies[rows]

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, rows, targets, normalisers, entropies = ctx.saved_tensors
        upstream, of_entropy = (output / ctx.temperature for output in outputs)
        weights = torch.zeros_like(normalisers).index_add_(0, rows, upstream)
        entropy_weights = torch.zeros_like(normalisers).index_add_(0, rows, of_entropy)
        gradient = torch.empty_like(logits)
        for start in range(0, len(logits), ctx.chunk):
            part = slice(start, start + ctx.chunk)
            logprobs = _tempered(logits[part], ctx.temperature) - normalisers[part, None]
            factor = -weights[part, None]
            if ctx.with_entropy:  # dH/dz = -p (log p + H); the clamp keeps 0 * -inf out
                factor = factor - entropy_weights[part, None] * (logprobs.clamp(min=-1e4) + entropies[part, None])
            # Targets of other parts add 0. Selecting this part's own would make the host wait for the device.
            own_rows = (rows - start).clamp(0, len(logprobs) - 1)
            of_targets = upstream * (own_rows == rows - start)
            gradient[part] = logprobs.exp_().mul_(factor).index_put_((own_rows, targets), of_targets, accumulate=True)
        return gradient, None, None, None, None


def token_logprobs(
    logits: Tensor, rows: Tensor, targets: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute log softmax(logits / temperature)[rows, targets], and the entropy at those rows."""
    logprobs, entropies = _TokenLogprobs.apply(logits, rows, targets, temperature, with_entropy)  # type: ignore[no-untyped-call]
    return logprobs, entropies if with_entropy else None
