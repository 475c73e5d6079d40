"""A model's tokenizer and configuration, and an adapter's folder: all that can be checked without weights."""

import sys
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from agentr.chat.template import ChatTemplate
from agentr.config import Settings
from agentr.errors import UsageError
from agentr.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class ModelText:
    template: ChatTemplate
    context: int  # prompt and reply together
    stop_ids: frozenset[int]
    window: int = sys.maxsize  # the most that the model itself takes


def load_text(settings: Settings, today: date) -> ModelText:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    name = settings.engine.tokenizer or settings.require_model()
    trusted = settings.engine.trust_remote_code
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusted)
        config: Any = AutoConfig.from_pretrained(name, trust_remote_code=trusted).get_text_config()
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error
    template = ChatTemplate(tokenizer, today, settings.sampling.template, settings.sampling.tools)
    try:
        ends = GenerationConfig.from_pretrained(name).eos_token_id
    except OSError:
        ends = None
    stop_ids = template.stop_ids | set([ends] if isinstance(ends, int) else ends or [])
    window = getattr(config, "max_position_embeddings", None) or sys.maxsize
    return ModelText(template, min(settings.sampling.context, window), frozenset(stop_ids), window)


def unloadable(name: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{name} needs its own code to load. If you trust it: --set engine.trust_remote_code=true")
    reason = str(error).strip().split("\n")[0]
    return UsageError(f"Cannot load the model {name}: {reason} Check --model: a Hub id or a folder with safetensors.")


def adapter_config(folder: Path) -> dict[str, Any]:
    """The configuration of a plain LoRA adapter, which every backend can serve. Anything else is refused."""
    if not (folder / ADAPTER_CONFIG).is_file():
        raise UsageError(f"{folder} is not an adapter: it has no {ADAPTER_CONFIG}. Try RUN/iter-NN/adapter.")
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UsageError(f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights are never loaded; save as safetensors.")
    config = read_json(folder / ADAPTER_CONFIG, max_bytes=10_000_000)
    if not isinstance(config, dict) or config.get("peft_type") != "LORA" or not isinstance(config.get("r"), int):
        raise UsageError(f"{folder} is not a LoRA adapter.")
    unsupported = {
        "DoRA": config.get("use_dora"),
        "trained biases": config.get("bias", "none") != "none",
        "modules_to_save": config.get("modules_to_save"),
    }
    for feature, used in unsupported.items():
        if used:
            raise UsageError(f"{folder} uses {feature}, which vLLM cannot serve. Merge it into the model first.")
    return config
