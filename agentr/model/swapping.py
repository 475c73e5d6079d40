"""Put another LoRA adapter into a model that is set up for sampling, without loading the model again."""

from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from agentr.config import Engine
from agentr.model.loading import attach_adapter, load_base
from agentr.model.merging import TOLERATED_ERROR, LowRankSum, merge_error
from agentr.model.source import ADAPTER_WEIGHTS, adapter_config

_PREFIX = "base_model.model."
_FACTORS = (".lora_A.weight", ".lora_B.weight")


class AdapterSwap:
    """Swaps adapters. From the first swap on, it keeps the base weights in host memory.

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
        """Swap `adapter` in, if it covers only plain linear layers, and those of the last one. Returns whether so."""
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
        return True

    def _layers(self, weights: dict[str, Tensor]) -> set[str]:
        """Name the layers that the weights adapt, or none if any weight is not a factor of a linear layer."""
        head = self._model.get_output_embeddings()  # it may share the embeddings' weights
        linear = {name for name, each in self._model.named_modules() if _is_linear(_base(each)) and each is not head}
        names = {key.removeprefix(_PREFIX).rpartition(".lora_")[0] for key in weights}
        if names <= linear and all(key.endswith(_FACTORS) for key in weights):
            return names
        return set()

    def _replace(self, name: str, source: Any, *, unmerged: bool) -> None:
        device, old = self._model.device, self._model.get_submodule(name)
        new = linear = _base(old)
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


def _base(layer: Any) -> Any:
    if isinstance(layer, LowRankSum):
        return layer.base
    return layer


def _is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or hasattr(layer, "load_weight")  # as a CPU's packed layer has


def _load(linear: Any, weight: Tensor) -> None:
    if isinstance(linear, nn.Linear):
        linear.weight.copy_(weight)
    else:
        linear.load_weight(weight)
