"""Whether the longest allowed row can be trained in the device's memory, and in which form."""

import logging
from bisect import bisect_right
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from agentr.config import ModelSpec
from agentr.errors import UsageError
from agentr.model.families import lora_targets
from agentr.model.loading import choose_device
from agentr.model.memory import GIB, free_bytes
from agentr.model.sizes import TRAINED_BYTES, empty_model, pass_bytes, weight_bytes
from agentr.model.source import load_config
from agentr.training.distributed.launch import current_group
from agentr.training.trainable import training_dtype
from agentr.training.trainer import LESS_MEMORY

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MemoryPlan:
    """The least that training needs. A trainer with more room saves time by neither chunking nor checkpointing."""

    in_4bit: bool
    longest_allowed: int  # tokens in a row
    longest_fitting: int  # at most as many
    needed: int  # bytes, for the longest allowed row
    free: int

    @property
    def fits(self) -> bool:
        return self.longest_fitting == self.longest_allowed


def plan_memory(spec: ModelSpec, device: torch.device) -> MemoryPlan:
    """Work out what the longest row needs. On a GPU, choose 4 bits if it would not fit otherwise."""
    train, free = spec.train, free_bytes(device)
    model = empty_model(spec, training_dtype(spec.engine))
    window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    longest = min(train.max_length, window or train.max_length)

    def plan(in_4bit: bool) -> MemoryPlan:
        fixed = _fixed_bytes(model, spec, in_4bit)
        checkpointing = train.gradient_checkpointing is not False

        def needed(tokens: int) -> int:
            return fixed + pass_bytes(model, tokens, checkpointing=checkpointing, chunking=True)

        fitting = bisect_right(range(1, longest + 1), free, key=needed)
        return MemoryPlan(in_4bit, longest, fitting, needed(longest), free)

    asked = plan(train.load_in_4bit)
    if asked.fits or not may_quantise(spec, device):
        return asked
    return plan(in_4bit=True)


def may_quantise(spec: ModelSpec, device: torch.device) -> bool:
    """Say whether 4 bits can be chosen unasked."""
    return device.type == "cuda" and spec.train.rank != "full" and find_spec("bitsandbytes") is not None


def _fixed_bytes(model: Any, spec: ModelSpec, in_4bit: bool) -> int:
    """Count the weights, and the gradients and moments of those that are trained."""
    if spec.train.rank == "full":
        return int(TRAINED_BYTES * model.num_parameters())
    layers = map(model.get_submodule, lora_targets(model, spec.train.target_modules))
    adapter = spec.train.rank * sum(sum(layer.weight.shape) for layer in layers)
    return int(weight_bytes(model, in_4bit=in_4bit) + TRAINED_BYTES * adapter)


def _is_sharded() -> bool:
    group = current_group()
    return group is not None and group.info.sharded


def fitted_to_memory(spec: ModelSpec) -> ModelSpec:
    """Return the spec to train with now: in 4 bits, if the GPU has no room for more."""
    device = choose_device(spec.engine)
    if device.type != "cuda" or spec.train.load_in_4bit or _is_sharded() or not plan_memory(spec, device).in_4bit:
        return spec
    log.warning("The frozen model is held in 4 bits, so that rows of train.max_length fit. Lower that to avoid it.")
    return spec.model_copy(update={"train": spec.train.model_copy(update={"load_in_4bit": True})})


def check_training_memory(spec: ModelSpec) -> None:
    """Say before any search what training will need, and refuse a model for which the GPU has no room."""
    device = choose_device(spec.engine)
    try:
        config = load_config(spec.require_model(), spec.engine).get_text_config()
    except UsageError:  # whatever loads the model first will say why
        return
    linear = "linear_attention" in (getattr(config, "layer_types", None) or ())
    if linear and device.type == "cuda" and find_spec("fla") is None:
        log.warning("This model's linear attention trains slowly without a kernel: pip install flash-linear-attention")
    if _is_sharded():
        return
    plan = plan_memory(spec, device)
    form = " in 4 bits" if plan.in_4bit else ""
    sizes = (
        f"Training{form} needs about {plan.needed / GIB:,.1f} GiB for rows of {plan.longest_allowed:,} tokens, and "
        f"{device} has {plan.free / GIB:,.1f} free."
    )
    if plan.fits:
        log.info("%s", sizes)
    elif device.type != "cuda":  # the host's memory can be swapped, and what is free changes
        log.warning("%s Lower train.max_length, or close other programs.", sizes)
    elif plan.longest_fitting:
        fitting = f"{plan.longest_fitting:,}"
        log.warning("%s Rows above about %s tokens will be left out and counted. %s", sizes, fitting, LESS_MEMORY)
    else:
        raise UsageError(f"{sizes} No row would fit. {LESS_MEMORY}")
