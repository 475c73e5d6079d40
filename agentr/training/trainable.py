"""The model that is trained: a frozen base with a LoRA adapter, or a model whose every weight learns.

In 4 bits, the frozen model is held in NF4, as in QLoRA. On a CPU with AVX-512 bfloat16, importing bitsandbytes asks the
Hub for a kernel, and warns if it gets none. Training all weights from a LoRA adapter merges that first.
"""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel

from agentr.config import Engine, ModelSpec
from agentr.model.families import lora_targets, with_new_adapter
from agentr.model.loading import attach_adapter, choose_device, choose_dtype, load_base, load_merged
from agentr.model.source import check_start

_ONE_FILE = 2**62


def training_dtype(engine: Engine) -> torch.dtype:
    """Choose what the passes compute in. Never float16, whose gradients underflow."""
    if engine.dtype == "float16":
        engine = engine.model_copy(update={"dtype": "auto"})
    return choose_dtype(engine, choose_device(engine))


def load_trainable(spec: ModelSpec, start: Path | PeftConfig | None, seed: int, *, on_host: bool = False) -> Any:
    """Load the model to train. `start` is an adapter, or a new one's shape. `on_host` keeps it in host memory."""
    name, train = spec.require_model(), spec.train
    folder = start if isinstance(start, Path) else None
    check_start(spec, folder)
    device = torch.device("cpu") if on_host else choose_device(spec.engine)
    if train.rank == "full":
        # In bfloat16 most of an update would be rounded away, so the weights are kept in float32.
        model = load_merged(name, spec.engine.model_copy(update={"dtype": "float32"}), folder, device)
        model.config.base_model_name_or_path = name
        return model.requires_grad_(True)
    dtype = str(training_dtype(spec.engine)).removeprefix("torch.")
    engine = spec.engine.model_copy(update={"dtype": dtype})
    model = load_base(name, engine, device, in_4bit=train.load_in_4bit)
    for module in model.modules():
        # In a pass for evaluation, bitsandbytes would lay its weights out for a CPU kernel that has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if isinstance(start, Path):
        return attach_adapter(model, start, trainable=True)
    lora = start or LoraConfig(
        r=train.rank,
        lora_alpha=train.lora_alpha or 2 * train.rank,
        target_modules=lora_targets(model, train.target_modules),
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return with_new_adapter(model, lora)


def without_wrapper(trainable: Any) -> Any:
    """Return the transformers model, with any adapter's layers in place."""
    if isinstance(trainable, PeftModel):
        return trainable.get_base_model()
    return trainable


def save_trained(trainable: Any, folder: Path, weights: dict[str, torch.Tensor] | None = None) -> None:
    """Save an adapter or a whole model. `weights` stand in for its own, where this process holds only slices."""
    if isinstance(trainable, PeftModel):
        trainable.save_pretrained(str(folder), save_embedding_layers=False, state_dict=weights)
        (folder / "README.md").unlink(missing_ok=True)  # peft's blank card
    else:
        trainable.save_pretrained(folder, max_shard_size=_ONE_FILE, state_dict=weights)
