"""A decoder layer of the Llama kind, for sampling and LoRA training, in fewer calls and passes over memory."""

from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral.modeling_mistral import MistralDecoderLayer
from transformers.models.qwen2.modeling_qwen2 import Qwen2DecoderLayer
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

from agentr.cpu.kernels.vectors import LANES
from agentr.cpu.projections import Identity, Norm, Swiglu, has_gradient, normalise, project, rotate
from agentr.model.attention import tree_attention

_KINDS = (LlamaDecoderLayer, MistralDecoderLayer, Qwen2DecoderLayer, Qwen3DecoderLayer)


def fits_kernels(layer: Any) -> bool:
    if type(layer) not in _KINDS:
        return False
    config = layer.self_attn.config
    sizes = (layer.self_attn.head_dim // 2, config.hidden_size, config.intermediate_size)
    known = layer.input_layernorm.weight.dtype in (torch.float32, torch.bfloat16) and config.hidden_act == "silu"
    return known and all(size % LANES == 0 for size in sizes)


def can_train_lean(layer: Any) -> bool:
    if not fits_kernels(layer) or layer.self_attn.attention_dropout:
        return False
    projections = [module for name, module in layer.named_modules() if name.endswith("_proj")]
    trained = [name for name, weight in layer.named_parameters() if weight.requires_grad]
    return all(map(has_gradient, projections)) and all("lora_" in name for name in trained)


def lean_pass(layer: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    """Compute the layer on a tree. In inference mode, the last layer computes only the rows that are wanted."""
    # FSDP gives a layer a class of its own, and cannot free weights that a kernel has seen.
    if "tree_layout" not in options or type(layer) not in _KINDS:
        plain: Tensor = type(layer).forward(layer, hidden, *others, **options)
        return plain
    hidden = hidden.contiguous()
    attended = _attend(layer, hidden, options)
    wanted = options["tree_wanted"]
    is_last = layer.self_attn.layer_idx == layer.self_attn.config.num_hidden_layers - 1
    if is_last and torch.is_inference_mode_enabled() and 2 * len(wanted) < hidden.shape[1]:
        hidden[:, wanted] = _after_attention(layer, hidden[:, wanted], attended[:, wanted])
        return hidden
    return _after_attention(layer, hidden, attended)


def _attend(layer: Any, hidden: Tensor, options: dict[str, Any]) -> Tensor:
    attention = layer.self_attn
    parts = project(Norm(layer.input_layernorm), [hidden], [attention.q_proj, attention.k_proj, attention.v_proj])
    query, key, value = (part.view(1, hidden.shape[1], -1, attention.head_dim) for part in parts)
    if hasattr(attention, "q_norm"):
        query, key = normalise(attention.q_norm, query), normalise(attention.k_norm, key)
    query, key = rotate(query, key, *options["position_embeddings"])
    window = getattr(attention, "sliding_window", None)  # Qwen has one for each layer
    if attention.config.model_type == "mistral":
        window = attention.config.sliding_window
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    options = options | {"scaling": attention.scaling, "sliding_window": window}
    attended, _ = tree_attention(attention, query, key, value, **options)
    return attended.flatten(2)


def _after_attention(layer: Any, hidden: Tensor, attended: Tensor) -> Tensor:
    mlp = layer.mlp
    (update,) = project(Identity(), [attended], [layer.self_attn.o_proj])
    hidden = hidden + update
    gate, up = project(Norm(layer.post_attention_layernorm), [hidden], [mlp.gate_proj, mlp.up_proj])
    (update,) = project(Swiglu(), [gate, up], [mlp.down_proj])
    return hidden + update
