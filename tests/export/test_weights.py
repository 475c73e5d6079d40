import json

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentr.export.manifest import MANIFEST
from agentr.files import write_json
from tests.export.runs import TOKENIZER, exported, files, make_run

IDS = torch.tensor([[5, 8, 13]])


@pytest.fixture
def trained(tmp_path, tiny_model):
    """A run with two adapters, and the logits of each."""
    run = make_run(tmp_path / "run", 1, settings={"model": tiny_model, "engine.dtype": "float32"})
    logits = {}
    for number in (1, 2):
        config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), config)
        model.save_pretrained(run.iteration(number).adapter)
        write_json(run.iteration(number).evaluation, {"format": 1, "score": number / 8, "recovery": None, "tasks": 8})
        logits[number] = model(IDS).logits
    assert not logits[1].allclose(logits[2], atol=1e-5)
    return run, logits


def test_the_chosen_adapter_loads(trained, out, tiny_model):
    run, logits = trained
    assert exported(run, out, "adapter", iterations=(1,))["iteration"] == 1
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), out)
    assert model(IDS).logits.allclose(logits[1], atol=1e-5)
    assert "0.125" in (card := (out / "README.md").read_text()) and "0.25 |" not in card


def test_a_merged_model_replaces_the_adapter_and_needs_none(trained, out):
    run, logits = trained
    exported(run, out, "adapter")
    exported(run, out, "merged", overrides={"engine.dtype": "float32"})
    assert not list(out.glob("adapter*"))
    assert AutoModelForCausalLM.from_pretrained(out)(IDS).logits.allclose(logits[2], atol=1e-5)
    assert AutoTokenizer.from_pretrained(out).chat_template
    assert not any(b"private-place" in content for content in files(out).values())


def test_a_pushed_adapter_has_a_card_and_no_local_path(trained, hub):
    exported(trained[0], None, "adapter", push="me/agent")
    repo = hub.repos["model", "me/agent"]
    adapter = {"adapter_config.json", "adapter_model.safetensors"}
    assert repo.private and set(repo.files) == {".gitattributes", MANIFEST, "README.md"} | adapter
    assert not any(b"private-place" in content for content in repo.files.values())
    exported(trained[0], None, "adapter", push="me/agent", overrides={"model": TOKENIZER})
    assert ModelCard(repo.files["README.md"].decode()).data.base_model == TOKENIZER
    assert json.loads(repo.files["adapter_config.json"])["base_model_name_or_path"] == TOKENIZER
