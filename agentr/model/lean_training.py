"""A decoder layer of the Llama kind for LoRA training on a CPU. It keeps half as much for the backward pass.

The input of each projection is not kept, since one pass over memory makes it again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from agentr.model.kernels import rowwise
from agentr.model.kernels.launching import flat, launch
from agentr.model.lean import attend_rotated, fits_kernels, rotate_in_place


def is_plain_lora(layer: Any) -> bool:
    names = layer.active_adapters
    plain = type(layer.base_layer) is nn.Linear and not layer.lora_variant
    return plain and list(layer.lora_A) == names and len(names) == 1 and layer.lora_B[names[0]].bias is None


def takes_lean_training(layer: Any) -> bool:
    if not fits_kernels(layer):
        return False
    attention, mlp = layer.self_attn, layer.mlp
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    known = all(type(each) is nn.Linear or (type(each) is LoraLinear and is_plain_lora(each)) for each in projections)
    return known and all("lora_" in name for name, weight in layer.named_parameters() if weight.requires_grad)


def lean_training_pass(layer: Any, hidden: Tensor, *others: Any, **options: Any) -> Tensor:
    attention, mlp = layer.self_attn, layer.mlp
    if "tree_layout" not in options or attention.attention_dropout:
        plain: Tensor = type(layer).forward(layer, hidden, *others, **options)
        return plain
    hidden = hidden.contiguous()
    parts = _project(_Norm.of(layer.input_layernorm), [hidden], attention.q_proj, attention.k_proj, attention.v_proj)
    query, key, value = (part.unflatten(-1, (-1, attention.head_dim)) for part in parts)
    if hasattr(attention, "q_norm"):
        query, key = attention.q_norm(query), attention.k_norm(key)
    query, key = _Rotation.apply(query, key, *options["position_embeddings"])  # type: ignore[no-untyped-call]
    hidden = hidden + attention.o_proj(attend_rotated(attention, query, key, value, options))
    inner = _project(_Norm.of(layer.post_attention_layernorm), [hidden], mlp.gate_proj, mlp.up_proj)
    return torch.add(hidden, _project(_Swiglu(), list(inner), mlp.down_proj)[0])


@dataclass
class _Norm:
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, norm: Any) -> "_Norm":
        return cls(norm.weight.detach().clone(), norm.variance_epsilon)  # FSDP cannot free what NumPy has seen

    def forward(self, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        launch(rowwise.rms_norm, flat(hidden), flat(self.weight), self.epsilon, flat(output))
        return output

    def backward(self, gradient: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        launch(rowwise.rms_norm_backward, flat(hidden), flat(self.weight), self.epsilon, flat(gradient))
        return (gradient.view_as(hidden),)


class _Swiglu:
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        launch(rowwise.swiglu, flat(gate), flat(up), flat(output))
        return output

    def backward(self, gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        of_gate = torch.empty_like(gate)
        launch(rowwise.swiglu_backward, flat(gate), flat(up), flat(gradient), flat(of_gate))
        return of_gate, gradient.view_as(up)


def _project(before: _Norm | _Swiglu, sources: list[Tensor], *layers: Any) -> tuple[Tensor, ...]:
    weights = []
    for layer in layers:
        down = up = None
        if type(layer) is LoraLinear:
            name, dtype = layer.active_adapters[0], sources[0].dtype
            down, up = layer.lora_A[name].weight.to(dtype), (layer.lora_B[name].weight * layer.scaling[name]).to(dtype)
        weights += [layer.weight, layer.bias, down, up]
    outputs: tuple[Tensor, ...] = _Projections.apply(before, len(sources), *sources, *weights)  # type: ignore[no-untyped-call]
    return outputs


class _Projections(torch.autograd.Function):
    """Several projections of `before.forward(*sources)`. Each has four tensors: weight, bias and LoRA's two factors."""

    @staticmethod
    def forward(ctx: Any, before: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        sources = [source.detach() for source in tensors[:count]]
        inputs = before.forward(*sources)
        outputs, kept = [], []
        for at in range(count, len(tensors), 4):
            weight, bias, down, up = tensors[at : at + 4]
            outputs.append(linear(inputs, weight, bias))
            low = None if down is None else inputs[0] @ down.T
            if low is not None:
                outputs[-1][0].addmm_(low, up.T)
            kept += [weight, low, down, up]
        ctx.before, ctx.count = before, count
        ctx.save_for_backward(*tensors[:count], *kept)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, ctx.count
        sources = [source.detach() for source in saved[:count]]
        inputs = ctx.before.forward(*sources)[0]
        onward = any(ctx.needs_input_grad[2 : 2 + count])
        gradient = torch.empty_like(inputs)
        of_weights: list[Tensor | None] = []
        for index, output in enumerate(outputs):
            weight, low, down, up = saved[count + 4 * index : count + 4 * index + 4]
            upstream = output[0].contiguous()
            if onward:
                gradient.addmm_(upstream, weight, beta=1 if index else 0)
            if low is None:
                of_weights += [None] * 4
                continue
            of_low = upstream @ up
            of_weights += [None, None, of_low.T @ inputs, (low.T @ upstream).T]
            if onward:
                gradient.addmm_(of_low, down)
        return None, None, *(ctx.before.backward(gradient, *sources) if onward else [None] * count), *of_weights


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotated(query, key, cos, sin)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotated(outputs[0], outputs[1], cos, -sin), None, None


def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    query, key = (part.detach().clone(memory_format=torch.contiguous_format) for part in (query, key))
    rotate_in_place(query, key, cos, sin)
    return query, key
