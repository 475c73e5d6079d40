"""The CPU's own training pass against transformers' on separate rows."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from agentr.config import Train
from agentr.model.lean_training import lean_training_pass
from agentr.training import scoring
from agentr.training.examples import Example
from agentr.training.objectives import Sft
from agentr.training.trainer import Trainer
from tests import tiny
from tests.training.test_trainer import assert_same, gradients, random_tree

WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {"llama": {"attention_bias": True}, "mistral": {"sliding_window": 5}, "qwen2": WINDOWED, "qwen3": WINDOWED}


@pytest.fixture(autouse=True)
def _sizes_that_fit_the_kernels(monkeypatch):
    for kind, changes in KINDS.items():
        monkeypatch.setitem(tiny.ARCHITECTURES, kind, changes | {"head_dim": 32, "initializer_range": 0.1})


def gradient(kind, targets, dtype=torch.float32, **settings):
    model = tiny.model(kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:  # they start as ones and zeros, which would hide a fault
                weight.add_(torch.randn_like(weight) / 4)
    lora = LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(model, lora)
    for weight in adapted.parameters():
        weight.data = weight.data if weight.requires_grad else weight.data.to(dtype)
    trainer = Trainer(adapted, Train(**settings))
    assert all(layer.forward.func is lean_training_pass for layer in model.model.layers)
    assert trainer.scorer.packed == settings.get("packing", True)
    trainer.backward([Example((sequence,)) for sequence in random_tree(1, rows=6, longest=130)], Sft())
    return gradients(adapted)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("targets", "again"), [("all-linear", False), ("all-linear", True), (["up_proj"], False)])
def test_gradients_equal_those_of_separate_rows(kind, targets, again):
    expected = gradient(kind, targets, packing=False)
    assert (gradient(kind, targets, gradient_checkpointing=again) - expected).norm() < 1e-4 * expected.norm()


def test_gradients_stay_close_in_bfloat16():
    expected = gradient("qwen3", "all-linear", packing=False)
    assert 0 < (gradient("qwen3", "all-linear", torch.bfloat16) - expected).norm() < 0.05 * expected.norm()


def test_gradients_are_the_same_each_time():
    assert torch.equal(gradient("llama", "all-linear"), gradient("llama", "all-linear"))


def test_the_gpus_dense_blocks_are_right_on_a_cpu(monkeypatch):
    monkeypatch.setattr(scoring, "KERNEL_DEVICES", ())
    assert_same("mistral", random_tree(3, rows=8, longest=320), True)
