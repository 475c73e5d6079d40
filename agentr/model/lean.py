"""A decoder layer of the Llama kind for generation on a CPU, in a third of the calls and passes over memory."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from agentr.model.attention import tree_attention
from agentr.model.kernels.launching import flat, launch
from agentr.model.kernels.rowwise import rms_norm, rotate
from agentr.model.kernels.vectors import LANES
from agentr.model.prepacked import PrepackedLinear

_KINDS = (LlamaDecoderLayer, MistralDecoderLayer, Qwen2DecoderLayer, Qwen3DecoderLayer)


def fits_kernels(layer: Any) -> bool:
    if type(layer) not in _KINDS:
        return False
    config = layer.self_attn.config
    sizes = (layer.self_attn.head_dim // 2, config.hidden_size, config.intermediate_size)
    known = layer.input_layernorm.weight.dtype in (torch.float32, torch.bfloat16) and config.hidden_act == "silu"
    return known and not any(size % LANES for size in sizes)


def takes_lean_pass(layer: Any) -> bool:
    return fits_kernels(layer) and any(isinstance(module, PrepackedLinear) for module in layer.modules())


def lean_pass(layer: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    """`hidden` is changed in place. After the last layer, only its wanted rows are right."""
    if "tree_layout" not in options:
        plain: Tensor = type(layer).forward(layer, hidden, *others, **options)
        return plain
    attention = layer.self_attn
    attended = _attend(attention, _normalised(layer.input_layernorm, hidden), options)
    wanted = options["tree_wanted"]
    if attention.layer_idx == attention.config.num_hidden_layers - 1 and 2 * len(wanted) < hidden.shape[1]:
        hidden[:, wanted] = _after_attention(layer, hidden[:, wanted], attended[:, wanted])
        return hidden
    return _after_attention(layer, hidden, attended)


def _attend(attention: Any, normalised: Tensor, options: dict[str, Any]) -> Tensor:
    tokens, size = normalised.shape[1], attention.head_dim
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = (project.forward(normalised).view(1, tokens, -1, size) for project in projections)
    if hasattr(attention, "q_norm"):
        query, key = _normalised(attention.q_norm, query), _normalised(attention.k_norm, key)
    rotate_in_place(query, key, *options["position_embeddings"])
    return attend_rotated(attention, query, key, value, options)


def rotate_in_place(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> None:
    parts = (query, key, cos.contiguous(), sin.contiguous())
    launch(rotate, *(flat(part).reshape(cos.shape[1], -1) for part in parts))


def attend_rotated(attention: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """From (1, tokens, heads, size) each, to (1, tokens, heads * size)."""
    # Qwen has a window for each layer, and Mistral one for all.
    of_all = attention.config.sliding_window if attention.config.model_type == "mistral" else None
    options = options | {"scaling": attention.scaling, "sliding_window": getattr(attention, "sliding_window", of_all)}
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return tree_attention(attention, query, key, value, **options)[0].flatten(2)


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    mlp = layer.mlp
    hidden = _add(layer.self_attn.o_proj, hidden, attended)
    normalised = _normalised(layer.post_attention_layernorm, hidden)
    gate, up = mlp.gate_proj, mlp.up_proj
    if isinstance(gate, PrepackedLinear) and isinstance(up, PrepackedLinear):  # not so beside an unmerged adapter
        inner = up.multiply_onto(gate.then_silu(normalised), normalised)
    else:
        inner = mlp.act_fn(gate(normalised)).mul_(up(normalised))
    return _add(mlp.down_proj, hidden, inner)


def _add(linear: nn.Module, hidden: Tensor, inputs: Tensor) -> Tensor:
    return linear.add_onto(hidden, inputs) if isinstance(linear, PrepackedLinear) else hidden.add_(linear(inputs))


def _normalised(norm: Any, rows: Tensor) -> Tensor:
    rows = rows.contiguous()
    output = torch.empty_like(rows)
    launch(rms_norm, flat(rows), flat(norm.weight.detach()), norm.variance_epsilon, flat(output))
    return output
