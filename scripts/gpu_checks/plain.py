"""The references: transformers and PEFT alone, a row at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM

from agentr.training.examples import Tokens


def load_plain(model: str, dtype: str, device: str, adapter: Path | None = None) -> Any:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype), device_map=device)
    if adapter is None:
        return loaded
    return PeftModel.from_pretrained(loaded, adapter, is_trainable=True)


def save_adapter(model: str, folder: Path, device: str, *, seed: int, size: float) -> Path:
    """Write a random adapter. `size` is the standard deviation of its second factors, which training starts at 0."""
    torch.manual_seed(seed)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    adapted = get_peft_model(load_plain(model, "bfloat16", device), lora)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=size)
    adapted.save_pretrained(folder)
    return folder


def logprobs(model: Any, row: Tokens) -> Tensor:
    ids = torch.tensor(row.ids, dtype=torch.long, device=model.device)
    trained = torch.tensor(row.trained, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=trained - 1).logits[0]
    return -torch.nn.functional.cross_entropy(logits.float(), ids[trained], reduction="none")


@torch.no_grad()
def scores(model: Any, rows: Sequence[Tokens]) -> np.ndarray:
    return torch.cat([logprobs(model, row) for row in rows]).cpu().numpy()


def backward(model: Any, rows: Sequence[Tokens]) -> float:
    """Add the gradient of the mean loss of the rows' trained tokens, and return that loss."""
    count = sum(len(row.trained) for row in rows)
    total = 0.0
    for row in rows:
        loss = -logprobs(model, row).sum() / count
        loss.backward()
        total += loss.item()
    return total


def take_gradient(model: Any) -> Tensor:
    """Return all gradients as one vector on the host, and clear them."""
    gradient = torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.requires_grad])
    model.zero_grad()
    return gradient.double()


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())
