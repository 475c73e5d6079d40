"""Linear layers whose weights are laid out once for oneDNN, where a CPU would otherwise do so in every product."""

import logging
from typing import Any

import torch
from torch import Tensor, nn

log = logging.getLogger(__name__)
_USUAL_ROWS = 128


class PrepackedLinear(nn.Module):
    """These are the operators that torch.compile uses for frozen weights, without its minutes of compiling."""

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        self.load(plain.weight.detach())
        self.bias = plain.bias

    def load(self, weight: Tensor) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, self._packed, self.bias, "none", [], "")
        return output

    def then_silu(self, inputs: Tensor) -> Tensor:
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, self._packed, self.bias, "swish", [], "")
        return output


@torch.no_grad()
def prepack(model: Any) -> None:
    """For inference only. If the output changes, the plain layers are put back."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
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
