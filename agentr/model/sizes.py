"""How much memory a model takes, worked out from its configuration before any weight is downloaded."""

from typing import Any

import torch

from agentr.config import ModelSpec
from agentr.model.families import auto_class
from agentr.model.source import load_config

TRAINED_BYTES = 16  # a weight, its gradient and two moments, in float32
_FOUR_BIT_BYTES = 0.52  # with the scales
_CHUNK_LOGITS = 2**26  # computed at once, where the output layer is chunked
_FLOAT32_COPIES = 2  # of a chunk, while its softmax and its gradient are computed


def empty_model(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Build the model of meta tensors, which have shapes and take no memory."""
    config = load_config(spec.require_model(), spec.engine)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=dtype, trust_remote_code=spec.engine.trust_remote_code)


def weight_bytes(model: Any, *, in_4bit: bool = False) -> int:
    """Count the bytes of the weights. 4 bits apply to linear layers, but not to the output layer or routed experts."""
    weights = sum(each.numel() for each in model.parameters())
    quantised = 0
    if in_4bit:
        linear = {each for each in model.modules() if isinstance(each, torch.nn.Linear)}
        quantised = sum(each.weight.numel() for each in linear - {model.get_output_embeddings()})
    return int((weights - quantised) * model.dtype.itemsize + quantised * _FOUR_BIT_BYTES)


def chunk_rows(model: Any) -> int:
    """Choose how many tokens' logits are computed at once, where the output layer is chunked."""
    return int(_CHUNK_LOGITS // model.config.get_text_config().vocab_size)


def activation_bytes(model: Any) -> int:
    """Estimate generously what the backward pass needs kept for one token, without gradient checkpointing."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if isinstance(inner, list):
        inner = max(inner)
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    return int(config.num_hidden_layers * (20 * config.hidden_size + 5 * inner) * model.dtype.itemsize)


def pass_bytes(model: Any, tokens: int, *, checkpointing: bool, chunking: bool) -> int:
    """Estimate the peak of a forward and backward pass in which every token is trained."""
    config, size = model.config.get_text_config(), model.dtype.itemsize
    kept = activation_bytes(model)
    if checkpointing:  # each layer's input, and all of one layer
        kept = config.num_hidden_layers * config.hidden_size * size + kept // config.num_hidden_layers
    chunk = min(tokens, chunk_rows(model))
    logit_rows = chunk if chunking else tokens
    return int(tokens * kept + config.vocab_size * (2 * logit_rows * size + _FLOAT32_COPIES * chunk * 4))
