"""Linear layers whose weights are laid out once, where a CPU would otherwise do so in every product."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from agentr.cpu.kernels.linear import Panels
from agentr.errors import UsageError
from agentr.model.probe import tolerance

log = logging.getLogger(__name__)
_USUAL_ROWS = 128


def onednn_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Pack a weight for oneDNN. torch.compile uses these operators for frozen weights, after minutes of compiling."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return lambda inputs: torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


class PackedLinear(nn.Module):
    def __init__(self, plain: nn.Linear, *, int8: bool = False) -> None:
        super().__init__()
        self.bias = plain.bias
        self._int8 = int8
        self.load_weight(plain.weight.detach())

    def load_weight(self, weight: Tensor) -> None:
        self._product: Callable[[Tensor], Tensor]
        if weight.dtype == torch.float32:
            self._product = Panels(weight, self.bias, self._int8)
        else:
            self._product = onednn_product(weight, self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs)


@torch.no_grad()
def pack_weights(model: Any, *, int8: bool = False) -> None:
    """Pack a frozen model's linear layers, unless that changes its output. `int8` needs a model in float32."""
    if not int8 and not torch.backends.mkldnn.is_available():  # a Mac has Accelerate
        return
    plain = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}

    def replace_layers(make: Callable[[nn.Linear], nn.Module]) -> None:
        for name, layer in plain.items():
            model.set_submodule(name, make(layer))

    expected = _probe_logits(model)
    try:
        replace_layers(PackedLinear)
        if not (_probe_logits(model) - expected).abs().mean() <= tolerance(model.dtype) * expected.std():
            raise RuntimeError("the output changed")
    except (RuntimeError, AttributeError) as error:  # a dtype that this CPU lacks, or a model that reads `.weight`
        log.debug("Weights are not packed: %s", error)
        replace_layers(lambda layer: layer)
        if int8:
            raise UsageError(f"This model cannot take engine.int8: {error}") from error
    if int8:  # only now, since the probe could not tell rounding from a fault
        replace_layers(lambda layer: PackedLinear(layer, int8=True))


def _probe_logits(model: Any) -> Tensor:
    logits: Tensor = model(input_ids=torch.arange(1, 5)[None], use_cache=False).logits
    return logits.float()
