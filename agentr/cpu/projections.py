"""The steps of a lean layer, with their gradients.

The input of a projection is not kept for the backward pass, since one pass over memory makes it again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from torch.nn.functional import linear

from agentr.cpu.kernels import rowwise
from agentr.cpu.kernels.launching import flat, launch


class Identity:
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden

    def backward(self, gradient: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        return (gradient.view_as(hidden),)


class Norm:
    def __init__(self, norm: Any) -> None:
        self._weight = flat(norm.weight.detach())
        self._epsilon = norm.variance_epsilon

    def forward(self, hidden: Tensor) -> Tensor:
        output = torch.empty_like(hidden)
        launch(rowwise.rms_norm, flat(hidden), self._weight, self._epsilon, flat(output))
        return output

    def backward(self, gradient: Tensor, hidden: Tensor) -> tuple[Tensor, ...]:
        launch(rowwise.rms_norm_backward, flat(hidden), self._weight, self._epsilon, flat(gradient))
        return (gradient.view_as(hidden),)


class Swiglu:
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        output = torch.empty_like(gate)
        launch(rowwise.swiglu, flat(gate), flat(up), flat(output))
        return output

    def backward(self, gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        of_gate = torch.empty_like(gate)
        launch(rowwise.swiglu_backward, flat(gate), flat(up), flat(gradient), flat(of_gate))
        return of_gate, gradient.view_as(up)


def has_gradient(layer: Any) -> bool:
    """Whether `project` can train through this layer: a plain linear one, with at most one plain LoRA adapter."""
    if type(layer) is not LoraLinear:
        return type(layer) is nn.Linear
    names = layer.active_adapters
    plain = type(layer.base_layer) is nn.Linear and not layer.lora_variant
    return plain and len(names) == 1 and list(layer.lora_A) == names and layer.lora_B[names[0]].bias is None


def project(before: Identity | Norm | Swiglu, sources: list[Tensor], layers: list[Any]) -> Sequence[Tensor]:
    """Apply each of `layers` to `before.forward(*sources)`."""
    if not all(type(layer) in (nn.Linear, LoraLinear) for layer in layers):  # only a sampler has others
        inputs = before.forward(*sources)
        return [layer.forward(inputs) for layer in layers]
    weights = []
    for layer in layers:
        down = up = None
        if type(layer) is LoraLinear:
            name, dtype = layer.active_adapters[0], sources[0].dtype
            down = layer.lora_A[name].weight.to(dtype)
            up = (layer.lora_B[name].weight * layer.scaling[name]).to(dtype)
        weights += [layer.weight, layer.bias, down, up]
    outputs: Sequence[Tensor] = _Projections.apply(before, len(sources), *sources, *weights)  # type: ignore[no-untyped-call]
    return outputs


class _Projections(torch.autograd.Function):
    """After the `count` sources come four tensors for each projection: weight, bias and LoRA's two factors."""

    @staticmethod
    def forward(ctx: Any, before: Any, count: int, *tensors: Any) -> tuple[Tensor, ...]:
        inputs = before.forward(*(source.detach() for source in tensors[:count]))
        outputs, kept = [], []
        for at in range(count, len(tensors), 4):
            weight, bias, down, up = tensors[at : at + 4]
            output, low = linear(inputs, weight, bias), None
            if down is not None:
                low = inputs[0] @ down.T
                output[0].addmm_(low, up.T)
            outputs.append(output)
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
                gradient.addmm_(upstream, weight, beta=min(index, 1))  # the first overwrites
            if low is None:
                of_weights += [None] * 4
                continue
            of_low = upstream @ up
            of_weights += [None, None, of_low.T @ inputs, (low.T @ upstream).T]
            if onward:
                gradient.addmm_(of_low, down)
        of_sources = ctx.before.backward(gradient, *sources) if onward else [None] * count
        return None, None, *of_sources, *of_weights


def normalise(norm: Any, heads: Tensor) -> Tensor:
    output: Tensor = _Normalisation.apply(Norm(norm), heads)  # type: ignore[no-untyped-call]
    return output


class _Normalisation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, heads: Tensor) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(heads)
        return norm.forward(heads.detach())

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        (heads,) = ctx.saved_tensors
        return None, *ctx.norm.backward(_copy(outputs[0]), heads.detach())


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rotary positions: in place, unless gradients are needed."""
    if not torch.is_grad_enabled():
        return _rotate_in_place(query, key, cos, sin)
    rotated: tuple[Tensor, Tensor] = _Rotation.apply(query, key, cos, sin)  # type: ignore[no-untyped-call]
    return rotated


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotate_in_place(_copy(query), _copy(key), cos, sin)

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_rotate_in_place(_copy(outputs[0]), _copy(outputs[1]), cos, -sin), None, None


def _rotate_in_place(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    parts = (query, key, cos.contiguous(), sin.contiguous())
    launch(rowwise.rotate, *(flat(part).reshape(cos.shape[1], -1) for part in parts))
    return query, key


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
