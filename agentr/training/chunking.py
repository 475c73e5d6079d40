"""The output layer together with the loss, a chunk of tokens at a time. The backward pass computes each again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentr.model.attention import Indices
from agentr.model.sizes import chunk_rows
from agentr.training.logprobs import token_logprobs


@contextmanager
def output_layer_inputs(model: Any, *, skip_layer: bool) -> Iterator[list[Tensor]]:
    """Collect the hidden states that reach the output layer. If it is skipped, the model's logits mean nothing."""
    hidden: list[Tensor] = []
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0].flatten(0, -2))):
        if skip_layer:
            head.forward = lambda inputs: inputs[..., :1].detach()
        try:
            yield hidden
        finally:
            if skip_layer:
                del head.forward


def output_logits(model: Any, hidden: Tensor) -> Tensor:
    """Apply the output layer, and then Cohere's or Granite's scale and Gemma's cap."""
    config = model.config.get_text_config()
    logits: Tensor = model.get_output_embeddings()(hidden)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)
    if scale != 1:
        logits = logits * scale
    if cap:
        logits = torch.tanh(logits / cap) * cap
    return logits


def chunked_logprobs(
    model: Any, hidden: Tensor, rows: Indices, targets: Indices, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute what `token_logprobs` would from the logits of all of `hidden`."""

    def on_device(array: Indices) -> Tensor:
        return torch.from_numpy(array).to(hidden.device)

    def of_chunk(chunk: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        return token_logprobs(output_logits(model, chunk), rows, targets, temperature, with_entropy)

    size, parts = chunk_rows(model), []
    for number, chunk in enumerate(hidden.split(size)):
        own = rows // size == number
        inputs = (chunk, on_device(rows[own] % size), on_device(targets[own]))
        parts.append(checkpoint(of_chunk, *inputs, use_reentrant=False))
    back_in_order = on_device(np.argsort(np.argsort(rows // size, kind="stable")))
    logprobs, entropies = zip(*parts, strict=True)
    if not with_entropy:
        return torch.cat(logprobs)[back_in_order], None
    return torch.cat(logprobs)[back_in_order], torch.cat(entropies)[back_in_order]
