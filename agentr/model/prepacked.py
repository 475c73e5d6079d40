"""Linear layers whose weights are laid out once, where a CPU would otherwise do so in every product."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

from agentr.errors import UsageError
from agentr.model.kernels.linear import ADD, MULTIPLY, SET, SILU, Panels

log = logging.getLogger(__name__)
_USUAL_ROWS = 128


class OneDnnWeights:
    """For 16 bits. torch.compile uses these operators for frozen weights, after minutes of compiling."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        self._bias = bias

    def apply(self, inputs: Tensor, how: int = SET, onto: Tensor | None = None) -> Tensor:
        activation = "swish" if how == SILU else "none"
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._packed, self._bias, activation, [], ""
        )
        return output if onto is None else onto.add_(output) if how == ADD else onto.mul_(output)


class PrepackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.bias, self.int8 = plain.bias, False
        self.load(plain.weight.detach())

    def load(self, weight: Tensor) -> None:
        ours = weight.dtype == torch.float32
        self._weights = Panels(weight, self.bias, self.int8) if ours else OneDnnWeights(weight, self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._weights.apply(inputs)

    def then_silu(self, inputs: Tensor) -> Tensor:
        return self._weights.apply(inputs, SILU)

    def add_onto(self, other: Tensor, inputs: Tensor) -> Tensor:
        return self._weights.apply(inputs, ADD, other)

    def multiply_onto(self, other: Tensor, inputs: Tensor) -> Tensor:
        return self._weights.apply(inputs, MULTIPLY, other)


@torch.no_grad()
def prepack(model: Any, *, int8: bool = False) -> None:
    """For inference only. If the output changes, the plain layers are put back. `int8` needs a model in float32."""
    if model.device.type != "cpu" or not (int8 or torch.backends.mkldnn.is_available()):  # a Mac has Accelerate
        return

    def probe() -> Tensor:
        logits: Tensor = model(input_ids=torch.arange(1, 5)[None], use_cache=False).logits
        return logits.float()

    plain = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}
    expected = probe()
    try:
        for name, layer in plain.items():
            model.set_submodule(name, PrepackedLinear(layer))
        if not (probe() - expected).abs().mean() <= expected.std() * (1e-3 if model.dtype == torch.float32 else 0.2):
            raise RuntimeError("the output changed")
    except (RuntimeError, AttributeError) as error:  # a dtype that this CPU lacks, or a model that reads `.weight`
        log.debug("Weights are not prepacked: %s", error)
        for name, layer in plain.items():
            model.set_submodule(name, layer)
        if int8:
            raise UsageError(f"This model cannot take engine.int8: {error}") from error
    for name, layer in plain.items() if int8 else ():  # only now, since the probe could not tell rounding from a fault
        packed = model.get_submodule(name)
        packed.int8 = True
        packed.load(layer.weight.detach())
