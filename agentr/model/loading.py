"""Load a causal language model on the best device, in the faster dtype."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from transformers import BitsAndBytesConfig
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from agentr.config import Engine
from agentr.errors import UsageError
from agentr.model.families import auto_class, dequantised, language_prefix
from agentr.model.gpu import warn_of_idle_gpu
from agentr.model.merging import TOLERATED_ERROR, for_sampling, merge_error, merged
from agentr.model.source import (
    ADAPTER_WEIGHTS,
    BARE_PREFIX,
    WRAPPED_PREFIX,
    adapter_config,
    check_same_shape,
    holds_all_weights,
    lacks_wrapper,
    load_config,
    load_tokenizer,
    unloadable,
)

log = logging.getLogger(__name__)
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


def choose_device(engine: Engine) -> torch.device:
    if engine.device == "auto":
        warn_of_idle_gpu()
        if torch.cuda.is_available():
            return torch.device("cuda")
        return torch.device("mps" if torch.mps.is_available() else "cpu")
    try:
        return torch.empty(0, device=engine.device).device
    except (RuntimeError, AssertionError) as error:
        raise UsageError(f"engine.device = {engine.device} cannot be used here: {error}") from error


def choose_dtype(engine: Engine, device: torch.device) -> torch.dtype:
    """Choose bfloat16 where the hardware computes in it; emulated, it is slower than float32."""
    if engine.dtype != "auto":
        dtype: torch.dtype = getattr(torch, engine.dtype)
        return dtype
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = _cpu_has_fast_bfloat16()
    return torch.bfloat16 if native else torch.float32


def _cpu_has_fast_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    if "Intel" in str(features.get("cpu_name")):  # without AMX, its bfloat16 instructions are slower than float32
        return bool(features.get("amx_bf16"))
    return bool(features.get("avx512_bf16") or features.get("bf16"))


def load_base(name: str, engine: Engine, device: torch.device | None = None, *, in_4bit: bool = False) -> Any:
    device = device or choose_device(engine)
    dtype = choose_dtype(engine, device)
    transformers_logging.disable_progress_bar()
    config = dequantised(load_config(name, engine))
    options = {}
    if in_4bit:  # QLoRA's form: NF4 weights, whose scales are quantised too
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    try:
        return auto_class(config).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=engine.trust_remote_code,
            **options,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise unloadable(name, error) from error


def attach_adapter(model: Any, folder: Path, *, trainable: bool = False) -> Any:
    """Load an adapter, and refuse one whose weights do not all find their place: it would silently do nothing."""
    adapter_config(folder)
    try:
        with safe_open(folder / ADAPTER_WEIGHTS, "pt") as weights:
            stored = set(weights.keys())
        options: dict[str, Any] = {}
        if language_prefix(model) and lacks_wrapper(stored):  # as AutoModelForCausalLM loads Qwen3.5
            stored = {key.replace(BARE_PREFIX, WRAPPED_PREFIX) for key in stored}
            config: Any = LoraConfig.from_pretrained(str(folder))
            config.target_modules = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in stored}
            options = {"config": config, "key_mapping": {r"^model\.layers": "model.language_model.layers"}}
        adapted = PeftModel.from_pretrained(model, folder, is_trainable=trainable, **options)
    except (RuntimeError, ValueError, SafetensorError) as error:
        raise UsageError(f"The adapter {folder} does not fit the model: {str(error)[:300]}") from error
    expected = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
    strays = sorted(name for name in stored ^ expected if "lora_" in name)
    if strays:
        raise UsageError(
            f"The adapter {folder} does not fit the model: {len(strays)} weights, such as {strays[0]}, are on one "
            "side only. Use the model that it was trained on."
        )
    return adapted


def load_merged(name: str, engine: Engine, adapter: Path | None, device: torch.device | None = None) -> Any:
    """Load a model for inference, with the adapter in its weights, or beside them where rounding would lose it."""
    if adapter is not None and holds_all_weights(adapter):
        check_same_shape(engine, name, adapter)
        name, adapter = str(adapter), None
    model = load_base(name, engine, device)
    if adapter is not None:
        model = for_sampling(attach_adapter(model, adapter))
    return model.eval().requires_grad_(False)


def save_merged(name: str, engine: Engine, adapter: Path, folder: Path) -> torch.dtype:
    """Write a whole model, tokenizer included, that needs no adapter. Returns the dtype of its weights."""
    cpu = torch.device("cpu")
    if holds_all_weights(adapter):
        model = load_merged(name, engine, adapter, cpu)
    else:
        adapted = attach_adapter(load_base(name, _in_stored_dtype(name, engine), cpu), adapter)
        error, dtype = merge_error(adapted), str(adapted.dtype).removeprefix("torch.")
        if error > TOLERATED_ERROR and dtype != "float32":
            lost = f"Merged in {dtype}, the adapter loses {error:.0%} of its update to rounding"
            if engine.dtype == "auto":
                log.info("%s, so the model is written in float32. Loading it in %s loses as much.", lost, dtype)
                del adapted
                adapted = attach_adapter(load_base(name, engine.model_copy(update={"dtype": "float32"}), cpu), adapter)
            else:
                log.warning("%s. Keep the adapter unmerged, or --set engine.dtype=float32.", lost)
        model = merged(adapted)
    model.save_pretrained(folder)
    load_tokenizer(name, engine).save_pretrained(folder)
    if language_prefix(model):
        _copy_processor_files(name, folder)
    written: torch.dtype = model.dtype
    return written


def _in_stored_dtype(name: str, engine: Engine) -> Engine:
    """Resolve `auto` to the checkpoint's own dtype. What this CPU computes in says nothing of where it will run."""
    if engine.dtype != "auto":
        return engine
    stored = load_config(name, engine).dtype or torch.float32
    return engine.model_copy(update={"dtype": str(stored).removeprefix("torch.")})


def _copy_processor_files(name: str, folder: Path) -> None:
    """Copy the files that a server needs to load a model that also takes images."""
    for file in _PROCESSOR_FILES:
        try:
            source = cached_file(name, file)
        except OSError:  # a model has only some of them
            continue
        shutil.copyfile(str(source), folder / file)
