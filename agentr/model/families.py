"""What differs between families of models: the class that loads one, and the layers that take an adapter.

A checkpoint that also takes images is loaded whole, so that the adapter's keys are the ones that vLLM expects. An
adapter that was trained on the language model alone works too: for vLLM, a renamed copy is written inside its folder.
No MXFP4 or FP8 checkpoint has been run.
"""

import logging
from collections.abc import Sequence
from typing import Any

from peft import PeftConfig, get_peft_model
from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

from agentr.errors import UsageError

log = logging.getLogger(__name__)
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def auto_class(config: Any) -> Any:
    """Choose the class that loads a checkpoint. One that also takes images loads whole."""
    if config.get_text_config() is not config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def dequantised(config: Any) -> Any:
    """Set the configuration to unpack gpt-oss's MXFP4 and FP8 weights, whose kernels can neither train nor merge."""
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") in ("mxfp4", "fp8"):
        config.quantization_config = stored | {"dequantize": True}
    return config


def language_prefix(model: Any) -> str:
    """Find what the names of the language model's modules begin with, in a model that has other towers too."""
    if model.config.get_text_config() is model.config:
        return ""
    decoder = model.get_decoder()
    return next((f"{name}." for name, module in model.named_modules() if name and module is decoder), "")


def lora_targets(model: Any, endings: Sequence[str] = ()) -> list[str]:
    """List the full names of the language model's linear layers, or of those with one of `endings`.

    The output layer, routers and routed experts are left out: vLLM cannot serve adapters on them as PEFT saves them.
    """
    prefix, head, modules = language_prefix(model), model.get_output_embeddings(), dict(model.named_modules())

    def takes_adapter(name: str, module: nn.Module) -> bool:
        path = name.split(".")
        # Mamba's fused kernel reads this layer's weight, and so would pass an adapter by.
        fused = path[-1] == "out_proj" and hasattr(modules[name.rpartition(".")[0]], "D")
        routed = "experts" in path or not _ROUTERS.isdisjoint(path)
        return name.startswith(prefix) and module is not head and not (fused or routed)

    names = [
        name for name, each in modules.items() if isinstance(each, nn.Linear | Conv1D) and takes_adapter(name, each)
    ]
    if any(name.endswith(".experts") for name in modules):
        log.info("The adapter covers attention and dense layers. Routers and routed experts are not trained.")
    for ending in endings:
        if not any(_ends_with(name, ending) for name in names):
            choices = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise UsageError(f"train.target_modules: no layer that takes an adapter is named {ending}. Use: {choices}.")
    return [name for name in names if not endings or any(_ends_with(name, ending) for ending in endings)]


def _ends_with(name: str, ending: str) -> bool:
    return f".{name}".endswith(f".{ending}")


def with_new_adapter(model: Any, lora: PeftConfig) -> Any:
    names = getattr(lora, "target_modules", None)
    adapted: Any = get_peft_model(model, lora)
    # PEFT shortens the names, and on loading "down_proj" would also match routed experts.
    adapted.peft_config["default"].target_modules = names
    return adapted
