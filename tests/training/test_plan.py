"""What training will need, worked out before any search, and the real peak of Qwen3-8B's shape on meta tensors."""

import weakref

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from agentr.config import Engine, Train, load_settings
from agentr.errors import UsageError
from agentr.model.loading import save_merged
from agentr.training import plan
from agentr.training.examples import Example, Tokens
from agentr.training.objectives import Sft
from agentr.training.scoring import Scorer
from agentr.training.trainer import Trainer
from scripts.gpu_checks.models import SHAPES
from tests import tiny
from tests.support import VAULT, agentr

GIB, GPU = 2**30, torch.device("cuda")


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Give the spec of Qwen3-8B, which has no weights here, on a card with this much free."""
    AutoConfig.for_model(**SHAPES["qwen3-8b"]).save_pretrained(tmp_path)
    monkeypatch.setattr(plan, "choose_device", lambda engine: GPU)

    def with_free(gib, bitsandbytes=True, **train):
        monkeypatch.setattr(plan, "free_bytes", lambda device: int(gib * GIB))
        monkeypatch.setattr(plan, "find_spec", lambda name: bitsandbytes or None)
        return load_settings(overrides={"model": str(tmp_path), "engine.dtype": "bfloat16", "train": train}).actor

    return with_free


class Peak(TorchDispatchMode):
    """Counts the bytes of every tensor that is made, until it is freed."""

    def __init__(self, existing):
        super().__init__()
        self.live, self.bytes, self.peak = set(), 0, 0
        self.count(existing)

    def count(self, tensors):
        for storage in (each.untyped_storage() for each in tensors if isinstance(each, torch.Tensor)):
            if id(storage) not in self.live:
                self.live.add(id(storage))
                self.bytes += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.bytes)

    def free(self, key, size):
        self.live.remove(key)
        self.bytes -= size

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        made = function(*arguments, **options or {})
        self.count(tree_leaves(made))
        return made


def test_qwen3_8b_trains_rows_of_8192_tokens_in_22_gib(card, monkeypatch):
    planned = plan.plan_memory(card(22), GPU)
    assert planned.fits and planned.longest_allowed == 8192 and not planned.in_4bit

    # Fake tensors are meta tensors that name a device, so that autocast and fused attention apply. They have no values.
    monkeypatch.setattr(Scorer, "can_chunk", lambda self: True)
    monkeypatch.setattr(torch.Tensor, "item", lambda self: 0.0)
    monkeypatch.setattr("agentr.training.logprobs._CPU_ROWS", 2**26 // 151_936)  # as on a GPU
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES["qwen3-8b"]), dtype=torch.bfloat16)
        adapted = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in adapted.modules():
            for name, weight in module._parameters.items():
                if weight is not None:
                    fake = torch.empty(weight.shape, dtype=weight.dtype)
                    module._parameters[name] = torch.nn.Parameter(fake, weight.requires_grad)
            module._buffers.update({name: torch.empty(each.shape) for name, each in module._buffers.items()})
        memory = Peak(adapted.parameters())
        monkeypatch.setattr("agentr.training.trainer.free_bytes", lambda device: 22 * GIB - memory.bytes)
        trainer = Trainer(adapted, Train(packing=False))
        with memory:
            trainer.backward([Example((Tokens(np.arange(8192, dtype=np.int32), np.arange(1, 8192)),))], Sft())
    state = 12 * sum(each.numel() for each in trainer.parameters.values())  # two moments, and an earlier row's gradient
    assert all(each.grad is not None for each in trainer.parameters.values())
    assert planned.needed - 1.5 * GIB < memory.peak + state <= planned.needed <= 22 * GIB


def test_four_bits_are_chosen_only_where_the_longest_row_needs_them(card, caplog):
    assert not plan.fitted_to_memory(card(22)).train.load_in_4bit
    assert not plan.fitted_to_memory(card(19, max_length=2048)).train.load_in_4bit and not caplog.text
    assert plan.fitted_to_memory(card(19)).train.load_in_4bit and "4 bits" in caplog.text
    assert not plan.fitted_to_memory(card(19, bitsandbytes=False)).train.load_in_4bit
    assert not plan.fitted_to_memory(card(19, rank="full")).train.load_in_4bit


def test_what_will_not_fit_is_said_before_any_search(card, caplog):
    with caplog.at_level("INFO", "agentr"):
        plan.check_training_memory(card(15))
    assert "Training in 4 bits needs about 11." in caplog.text and "left out" not in caplog.text
    plan.check_training_memory(card(19, bitsandbytes=False))
    fitting = plan.plan_memory(card(19, bitsandbytes=False), GPU).longest_fitting
    assert 2048 < fitting < 8192 and f"above about {fitting:,} tokens will be left out and counted" in caplog.text
    for spec in (lambda: card(15, bitsandbytes=False), lambda: card(80, rank="full")):
        with pytest.raises(UsageError, match="No row would fit"):
            plan.check_training_memory(spec())


def test_a_run_is_refused_before_it_searches(tiny_model, tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(plan, "choose_device", lambda engine: GPU)
    monkeypatch.setattr(plan, "free_bytes", lambda device: 1000)
    result = agentr("self-train", "--env", VAULT, "--model", tiny_model, "--out", tmp_path)
    assert result.exit_code == 2 and "No row would fit" in result.stderr and not list(tmp_path.glob("iter-*/*"))


def test_a_merged_model_keeps_the_dtype_that_it_was_stored_in(tmp_path, monkeypatch):
    monkeypatch.setattr("agentr.model.loading._cpu_has_fast_bfloat16", lambda: False)
    model = tiny.model().bfloat16()
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).save_pretrained(tmp_path)
    assert save_merged(str(tmp_path / "base"), Engine(), tmp_path, tmp_path / "merged") == torch.bfloat16
