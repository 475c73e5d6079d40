"""LoRA on a base of 4 bits, with the real bitsandbytes. scripts/test-4bit.sh installs it and runs these."""

import json
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from agentr.config import load_settings
from agentr.model.loading import load_merged
from agentr.training.factory import open_trainer
from agentr.training.objectives import Sft
from tests import tiny
from tests.support import agentr, sets
from tests.training.ranks import ranks
from tests.training.test_memory import rows
from tests.training.test_processes import write_rows
from tests.training.test_trainer import gradients

needs_bitsandbytes = pytest.mark.skipif(not find_spec("bitsandbytes"), reason="run scripts/test-4bit.sh")
FOUR_BITS = sets(train__load_in_4bit="true", engine__device="cpu")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@needs_bitsandbytes
def test_gradients_are_those_of_the_dequantised_model(model, tmp_path):
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    plain, found = AutoModelForCausalLM.from_pretrained(model), []
    for folder, in_4bit in ((model, True), (tmp_path, False)):
        changes = {"model": folder, "train.load_in_4bit": in_4bit, "engine.dtype": "float32", "engine.device": "cpu"}
        with open_trainer(load_settings(overrides=changes), None, 0) as trainer:
            trainer.backward(rows(), Sft())
            found.append(gradients(trainer.adapted))
            layers = {name: m for name, m in trainer.scorer.model.named_modules() if isinstance(m, Linear4bit)}
            assert len(layers) == 14 * in_4bit and trainer.scorer.packed
            for name, layer in layers.items():
                weight = plain.get_submodule(name.removesuffix(".base_layer")).weight
                assert 2 * layer.weight.nbytes == weight.numel()
                weight.data = dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        if in_4bit:
            plain.save_pretrained(tmp_path)
    assert (found[0] - found[1]).norm() < 1e-3 * found[1].norm()


@needs_bitsandbytes
def test_one_process_and_two_train_an_adapter_that_the_plain_model_takes(model, tmp_path):
    command = ["train", write_rows(tmp_path), "--model", model, "--json", *FOUR_BITS]
    command += sets(engine__dtype="bfloat16", train__learning_rate=1e-2, train__batch_rows=64)
    with ranks(tmp_path, [*command, "--out", tmp_path / "two"]) as running:
        one = agentr(*command, "--out", tmp_path / "one").json
        running.succeed()
    assert json.loads(running.text(0, "out"))["loss"] == pytest.approx(one["loss"], rel=0.03)
    assert one["loss"] < 0.9 * one["first_loss"]
    load, ids = partial(load_merged, model, load_settings().engine), torch.tensor([[5, 8, 13]])
    assert not load(tmp_path / "one/iter-01/adapter")(ids).logits.allclose(load(None)(ids).logits, atol=0.1)
    with ranks(tmp_path, [*command, "--out", tmp_path / "split"], fsdp=True) as running:
        assert running.statuses() == [2, 0] and "FSDP cannot split weights of 4 bits" in running.text()


def test_four_bits_are_refused_early_where_they_cannot_work(model, tmp_path, monkeypatch):
    monkeypatch.setattr("agentr.training.data.find_spec", lambda name: None)
    command = ["train", write_rows(tmp_path), "--model", model, "--out", tmp_path / "run", *FOUR_BITS]
    for more, told in (([], '".[4bit]"'), (sets(train__rank="full"), "cannot be trained")):
        result = agentr(*command, *more)
        assert result.exit_code == 2 and told in result.stderr
