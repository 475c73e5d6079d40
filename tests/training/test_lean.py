"""The CPU's own training pass against transformers' loss on separate rows, in a model that no trainer has touched."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from agentr.config import Train
from agentr.cpu import projections
from agentr.cpu.kernels import attention_gradients
from agentr.cpu.lean import lean_pass
from agentr.training.examples import Example
from agentr.training.objectives import Sft
from agentr.training.trainer import Trainer
from tests import tiny
from tests.training.test_trainer import gradients, random_tree

WINDOWED = {"use_sliding_window": True, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {"llama": {"attention_bias": True}, "mistral": {"sliding_window": 5}, "qwen2": WINDOWED, "qwen3": WINDOWED}
ROWS = random_tree(1, rows=6, longest=130)


@pytest.fixture(autouse=True)
def _sizes_that_fit_the_kernels(monkeypatch):
    for kind, changes in KINDS.items():
        monkeypatch.setitem(tiny.ARCHITECTURES, kind, changes | {"head_dim": 32, "initializer_range": 0.1})


def adapted(kind, targets="all-linear", dtype=torch.float32, new=False):
    model = tiny.model(kind)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name or "bias" in name:  # they start as ones and zeros, which would hide a fault
                weight.add_(torch.randn_like(weight) / 4)
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=new))
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(dtype)
    return model


def by_transformers(model, rows=ROWS):
    count = sum(len(row.trained) for row in rows)
    for row in rows:
        ids = torch.tensor(row.ids, dtype=torch.long)[None]
        labels = torch.full_like(ids, -100)
        labels[0, row.trained] = ids[0, row.trained]
        (model(input_ids=ids, labels=labels).loss * len(row.trained) / count).backward()
    return gradients(model)


def by_trainer(model, rows=ROWS, lean=True, kernels="auto", **settings):
    trainer = Trainer(model, Train(**settings), kernels=kernels)
    layers = model.get_base_model().model.layers
    assert [getattr(layer.forward, "func", None) is lean_pass for layer in layers] == [lean] * 2
    assert trainer.scorer.packed and (trainer.scorer._layout is attention_gradients.SpanLayout) == lean
    trainer.backward([Example((row,)) for row in rows], Sft())
    return gradients(model)


def error(found, expected):
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("targets", "again"), [("all-linear", False), ("all-linear", True), (["up_proj"], False)])
def test_gradients_equal_those_of_transformers(kind, targets, again):
    found = by_trainer(adapted(kind, targets), gradient_checkpointing=again)
    assert error(found, by_transformers(adapted(kind, targets))) < 1e-4


def test_gradients_stay_close_in_bfloat16():
    assert 0 < error(by_trainer(adapted("qwen3", dtype=torch.bfloat16)), by_transformers(adapted("qwen3"))) < 0.05


def test_gradients_are_the_same_each_time():
    assert torch.equal(by_trainer(adapted("llama")), by_trainer(adapted("llama")))


def test_the_gpus_dense_blocks_are_right_on_a_cpu():
    rows = random_tree(3, rows=8, longest=320)
    found = by_trainer(adapted("mistral"), rows, lean=False, kernels="off")
    assert error(found, by_transformers(adapted("mistral"), rows)) < 1e-4


def test_the_probe_leaves_a_new_adapter_and_the_random_numbers_as_they_were():
    model = adapted("llama", new=True)
    before, state = [weight.clone() for weight in model.parameters()], torch.get_rng_state()
    Trainer(model, Train())
    assert all(map(torch.equal, before, model.parameters())) and torch.equal(state, torch.get_rng_state())
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("step", "place"),
    [
        (attention_gradients._Attention, 1),  # the keys' gradient
        (projections._Rotation, 0),
        (projections._Projections, -2),  # that of LoRA's first factor, which is 0 in a new adapter
        (projections.Swiglu, 0),
        (projections.Norm, 0),
    ],
)
def test_a_fault_in_a_backward_pass_gives_way_to_plain_layers(step, place, dtype, monkeypatch, caplog):
    right = step.backward

    def wrong(*arguments):
        found = list(right(*arguments))
        found[place] = -found[place]
        return tuple(found)

    monkeypatch.setattr(step, "backward", wrong)
    found = by_trainer(adapted("llama", dtype=dtype, new=True), lean=False)
    assert "plain layers" in caplog.text and "gradients on a tree differ" in caplog.text
    assert error(found, by_transformers(adapted("llama", new=True))) < (1e-4 if dtype == torch.float32 else 0.05)
