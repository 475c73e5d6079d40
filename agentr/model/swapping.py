"""Put another LoRA adapter into a model that is set up for sampling, without loading the model again."""

from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from agentr.config import Engine
from agentr.model.fused import fuse
from agentr.model.loading import attach_adapter, load_base
from agentr.model.merging import TOLERATED_ERROR, LowRankSum, merge_error
from agentr.model.prepacked import PrepackedLinear
from agentr.model.source import ADAPTER_WEIGHTS, adapter_config

_PREFIX = "base_model.model."
_FACTORS = (".lora_A.weight", ".lora_B.weight")


class AdapterSwap:
    """From the first swap on, it keeps the base weights in host memory.

    Each layer is made anew from those, as a load would make it. Subtracting the old adapter would let rounding errors
    add up.
    """

    def __init__(self, model: Any, name: str, engine: Engine, adapter: Path | None) -> None:
        self._model = model
        self._name = name
        self._engine = engine.model_copy(update={"dtype": str(model.dtype).removeprefix("torch.")})
        self._config = adapter and adapter_config(adapter)
        self._host: Any = None
        self._shapes: dict[str, torch.Size] = {}

    @torch.no_grad()
    def to(self, adapter: Path | None) -> bool:
        """False, with nothing changed, unless the adapter covers plain linear layers, and those of the last one."""
        if adapter is None or not (adapter / ADAPTER_WEIGHTS).is_file():
            return False
        config = adapter_config(adapter)
        try:
            weights = load_file(adapter / ADAPTER_WEIGHTS)
        except SafetensorError:
            return False  # loading says what is wrong with it
        names = self._layers(weights)
        shapes = {key: weight.shape for key, weight in weights.items()}
        if not names or self._config not in (None, config) or self._shapes not in ({}, shapes):
            return False
        if self._host is None:
            self._host = attach_adapter(load_base(self._name, self._engine, torch.device("cpu")), adapter)
        else:
            set_peft_model_state_dict(self._host, weights)
        self._config, self._shapes = config, shapes
        unmerged = merge_error(self._host) > TOLERATED_ERROR
        for name in names:
            self._replace(name, self._host.get_submodule(_PREFIX + name), unmerged=unmerged)
        fuse(self._model)
        return True

    def _layers(self, weights: dict[str, Tensor]) -> set[str]:
        """Empty if any weight is not a factor of a linear layer. The head may share the embeddings' weights."""
        head, modules = self._model.get_output_embeddings(), self._model.named_modules()
        linear = {n for n, each in modules if type(_linear(each)) in (nn.Linear, PrepackedLinear) and each is not head}
        names = {key.removeprefix(_PREFIX).rpartition(".lora_")[0] for key in weights}
        return names if names <= linear and all(key.endswith(_FACTORS) for key in weights) else set()

    def _replace(self, name: str, source: Any, *, unmerged: bool) -> None:
        device, old = self._model.device, self._model.get_submodule(name)
        new = linear = _linear(old)
        if unmerged:
            new = LowRankSum(source)
            new.base = linear  # before the move, which must not take the host's weights along
            new.to(device)
            if old is linear:
                _load(linear, source.base_layer.weight)
        else:
            down, up = (factor["default"].weight.to(device) for factor in (source.lora_A, source.lora_B))
            base = source.base_layer.weight.to(device)
            _load(linear, (up @ down).mul_(source.scaling["default"]).add_(base).to(base.dtype))
        self._model.set_submodule(name, new)
        if type(new) is not type(old) and device.type == "cpu":  # its parent may have been fused for the old kind
            vars(self._model.get_submodule(name.rpartition(".")[0])).pop("forward", None)


def _linear(layer: Any) -> Any:
    return layer.base if isinstance(layer, LowRankSum) else layer


def _load(linear: nn.Linear | PrepackedLinear, weight: Tensor) -> None:
    if isinstance(linear, nn.Linear):
        linear.weight.copy_(weight)
    else:
        linear.load(weight)
