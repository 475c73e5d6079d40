"""A model's tokenizer and configuration, and an adapter's folder: all that can be checked without weights."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from agentr.chat.template import ChatTemplate
from agentr.config import Engine, ModelSpec
from agentr.errors import UsageError
from agentr.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BARE_PREFIX, WRAPPED_PREFIX = "base_model.model.model.layers.", "base_model.model.model.language_model.layers."
MODEL_CONFIG = "config.json"
MODEL_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class ModelText:
    template: ChatTemplate
    context: int  # prompt and reply together
    stop_ids: frozenset[int]
    window: int = sys.maxsize  # the most that the model itself takes
    wrapped: bool = False  # the language model is one part of a checkpoint that also takes images
    recurrent: bool = False  # some layers keep a state in place of keys and values
    own_sampling: tuple[float, float, int] = (1.0, 1.0, 0)  # the temperature, top-p and top-k of its generation_config


def load_config(name: str, engine: Engine) -> Any:
    from transformers import AutoConfig
    from transformers.utils.peft_utils import find_adapter_config_file

    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=engine.trust_remote_code)
        has_adapter = find_adapter_config_file(name) is not None
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error
    if has_adapter:
        raise UsageError(
            f"{name} holds both a model and an adapter, which transformers would apply and vLLM would not. Move "
            f"{ADAPTER_CONFIG} and {ADAPTER_WEIGHTS} into a folder of their own. Pass that as --adapter, unless the "
            "model has it merged in already."
        )
    return config


def load_tokenizer(name: str, engine: Engine) -> Any:
    from transformers import AutoTokenizer

    try:
        # Where mistral_common is installed, as vLLM requires, Mistral's own tokenizer would load, with no template.
        return AutoTokenizer.from_pretrained(name, trust_remote_code=engine.trust_remote_code, mistral_format=False)
    except (OSError, ValueError) as error:
        raise unloadable(name, error) from error


def load_text(spec: ModelSpec, today: date) -> ModelText:
    from transformers import GenerationConfig

    name = spec.engine.tokenizer or spec.require_model()
    tokenizer, whole = load_tokenizer(name, spec.engine), load_config(name, spec.engine)
    config = whole.get_text_config()
    template = ChatTemplate(tokenizer, today, spec.sampling.template, spec.sampling.tools)
    try:
        generation = GenerationConfig.from_pretrained(name).to_diff_dict()
    except OSError:
        generation = {}
    ends = generation.get("eos_token_id")
    own = (generation.get("temperature") or 1.0, generation.get("top_p") or 1.0, max(generation.get("top_k") or 0, 0))
    if isinstance(ends, int):
        ends = [ends]
    stop_ids = frozenset(template.stop_ids | set(ends or ()))
    window = getattr(config, "max_position_embeddings", None) or sys.maxsize
    recurrent = bool({"linear_attention", "mamba", "conv"}.intersection(getattr(config, "layer_types", None) or ()))
    context = min(spec.sampling.context, window)
    return ModelText(
        template, context, stop_ids, window, wrapped=config is not whole, recurrent=recurrent, own_sampling=own
    )


def unloadable(name: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{name} needs its own code to load. If you trust it: --set engine.trust_remote_code=true")
    reason = str(error).strip().split("\n")[0]
    return UsageError(f"Cannot load the model {name}: {reason} Check --model: a Hub id or a folder with safetensors.")


def holds_all_weights(folder: Path) -> bool:
    """Say whether a whole model takes the place of an adapter, as it does with train.rank = "full"."""
    return all((folder / name).is_file() for name in (MODEL_CONFIG, MODEL_WEIGHTS))


def weights_file(folder: Path) -> Path:
    return folder / (MODEL_WEIGHTS if holds_all_weights(folder) else ADAPTER_WEIGHTS)


def check_start(spec: ModelSpec, start: Path | None) -> None:
    """Refuse a new adapter on top of other weights than the model's, since no later step could load it."""
    if start is not None and holds_all_weights(start) and spec.train.rank != "full":
        raise UsageError(
            f"{start} holds all of a model's weights, so training goes on from it only with --set train.rank=full. "
            "To put a LoRA adapter on top, export it with --format merged, and pass that as --model."
        )


def check_same_shape(engine: Engine, name: str, folder: Path) -> None:
    """Refuse whole weights that did not come from the model `name`, whose tokenizer they are used with."""

    def shape(source: str) -> list[Any]:
        text = load_config(source, engine).get_text_config()
        return [getattr(text, key, None) for key in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")]

    if shape(name) != shape(str(folder)):
        raise UsageError(f"The weights in {folder} are not those of a {name}. Use the model that they were trained on.")


def adapter_config(folder: Path) -> dict[str, Any]:
    """Read the configuration of a plain LoRA adapter, or of a model that was trained whole. Refuse any other."""
    if holds_all_weights(folder):
        config = read_json(folder / MODEL_CONFIG, max_bytes=10_000_000)
        if not isinstance(config, dict) or "base_model_name_or_path" not in config:
            raise UsageError(f"{folder} is not an adapter, but a model. Pass it as --model.")
        return config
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
    alpha = config.get("lora_alpha")
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not alpha > 0:
        raise UsageError(
            f"{folder / ADAPTER_CONFIG} must give lora_alpha, which scales the adapter, as a number above 0. Set it "
            "to the value that the adapter was trained with."
        )
    return config


def lacks_wrapper(keys: Iterable[str]) -> bool:
    """Say whether an adapter's keys are those of a language model that was loaded without any image tower."""
    return any(key.startswith(BARE_PREFIX) for key in keys)
