"""Forms of common layers that pass over memory less often on a CPU. They compute what the plain ones do."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from agentr.model.lean import lean_pass, takes_lean_pass
from agentr.model.lean_training import is_plain_lora, lean_training_pass, takes_lean_training
from agentr.model.prepacked import PrepackedLinear


def fuse(model: Any) -> None:
    """Hooks and weights stay where they are, so the model is saved and sharded as before."""
    if model.device.type != "cpu":
        return
    for module in model.modules():
        if _computes_as(module, LlamaRMSNorm) and not module.weight.requires_grad:
            module.forward = partial(_rms_norm, module)
        elif _computes_as(module, LlamaMLP) and _is_prepacked_swiglu(module):
            module.forward = partial(_swiglu, module)
        elif takes_lean_pass(module):
            module.forward = partial(lean_pass, module)
        elif takes_lean_training(module):
            module.forward = partial(lean_training_pass, module)
        elif type(module) is LoraLinear and is_plain_lora(module):
            module.forward = partial(_lora, module)  # type: ignore[method-assign]


def _computes_as(module: nn.Module, known: type[nn.Module]) -> bool:
    """transformers copies Llama's layers into other families under new names, so they are known by their code."""
    ours, theirs = (getattr(kind.forward, "__code__", None) for kind in (type(module), known))
    parts = ("co_code", "co_names", "co_consts")
    return ours is not None and all(getattr(ours, part) == getattr(theirs, part) for part in parts)


def _is_prepacked_swiglu(mlp: Any) -> bool:
    return isinstance(mlp.gate_proj, PrepackedLinear) and type(mlp.act_fn) in (nn.SiLU, type(ACT2FN["silu"]))


def _swiglu(mlp: Any, hidden: Tensor) -> Tensor:
    output: Tensor = mlp.down_proj(mlp.gate_proj.then_silu(hidden).mul_(mlp.up_proj(hidden)))
    return output


def _lora(layer: Any, inputs: Tensor) -> Tensor:
    """The update is added inside its own product. peft writes it out, scales it and adds it, in three passes."""
    name = layer.active_adapters[0]
    flat = inputs.flatten(0, -2)
    output: Tensor = layer.base_layer(flat)
    down, up = (weights[name].weight.to(output.dtype) for weights in (layer.lora_A, layer.lora_B))
    output.addmm_(flat.to(output.dtype) @ down.T, up.T, alpha=layer.scaling[name])
    return output.view(*inputs.shape[:-1], -1)


def _rms_norm(norm: Any, hidden: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        output: Tensor = _FrozenRmsNorm.apply(hidden, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
        return output
    return _normalised(hidden, norm.weight, norm.variance_epsilon)[0]


def _normalised(hidden: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    factor = torch.addcmul(length.new_tensor(epsilon), length, length, value=1 / hidden.shape[-1]).rsqrt_()
    return (hidden * factor).to(hidden.dtype).mul_(weight), factor


class _FrozenRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, factor = _normalised(hidden, weight, epsilon)
        ctx.save_for_backward(hidden, weight, factor)
        return output

    @staticmethod
    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor, None, None]:
        hidden, weight, factor = ctx.saved_tensors
        gradient = (outputs[0] * weight).float()
        along = (gradient * hidden).mean(dim=-1, keepdim=True) * factor.square()
        return gradient.addcmul_(hidden, along, value=-1).mul_(factor).to(hidden.dtype), None, None
