import json
import shutil
from datetime import date

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agentr.chat.messages import Conversation, Message
from agentr.config import load_settings
from agentr.export.folder import MANIFEST
from agentr.export.older_keys import add_older_keys
from agentr.files import write_json
from agentr.model.source import load_text
from agentr.store.run import Run
from agentr.store.transcripts import TRANSCRIPTS, write_transcripts
from agentr.trajectory import Trajectory
from agentr.types import Task
from tests import tiny
from tests.chat.test_template import family
from tests.export.runs import REFLECTION, TOKENIZER, exported, files, make_run
from tests.importers.dialects import DIALECTS, TOOLS
from tests.support import agentr, rows_of, sets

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


def test_a_pushed_adapter_has_a_card_and_no_local_path(trained, hub, tiny_model, monkeypatch):
    local = load_text(load_settings(overrides={"model": tiny_model}).actor, date.today())
    monkeypatch.setattr("agentr.export.trainee.load_text", lambda *_: local)  # the stand-in Hub has no base model
    exported(trained[0], None, "adapter", push="me/agent")
    repo = hub.repos["model", "me/agent"]
    adapter = {"adapter_config.json", "adapter_model.safetensors"}
    assert repo.private and set(repo.files) == {".gitattributes", MANIFEST, "README.md"} | adapter
    assert not any(b"private-place" in content for content in repo.files.values())
    exported(trained[0], None, "adapter", push="me/agent", overrides={"model": TOKENIZER})
    assert ModelCard(repo.files["README.md"].decode()).data.base_model == TOKENIZER
    assert json.loads(repo.files["adapter_config.json"])["base_model_name_or_path"] == TOKENIZER


def test_weights_are_as_readable_as_the_card(trained, out):
    exported(trained[0], out, "merged")
    assert (out / "model.safetensors").stat().st_mode == (out / "README.md").stat().st_mode


@pytest.mark.parametrize("scaling", [{"rope_type": "default"}, {"rope_type": "linear", "factor": 2.0}])
def test_a_merged_model_also_has_the_keys_that_ollama_reads(tmp_path, tiny_model, scaling):
    rope = scaling | {"rope_theta": 123456.0}
    AutoConfig.from_pretrained(tiny_model, rope_parameters=rope).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path)
    add_older_keys(tmp_path)
    config, tokenizer = (json.loads((tmp_path / f"{name}config.json").read_text()) for name in ("", "tokenizer_"))
    assert (config["rope_theta"], config.get("rope_scaling", {}).get("factor")) == (123456, scaling.get("factor"))
    assert AutoConfig.from_pretrained(tmp_path).rope_parameters == rope
    assert tokenizer["chat_template"] == AutoTokenizer.from_pretrained(tmp_path).chat_template


def card_of(run, out):
    exported(run, out, "adapter")
    return (out / "README.md").read_text()


def test_a_card_gives_the_prompt_and_the_reflection_turn_of_a_runs_samples(trained, out):
    run, _ = trained
    shutil.rmtree(run.iteration(2).folder)
    system = rows_of(run.iteration(1).samples)[0]["messages"][0]
    card = card_of(run, out)
    assert system["role"] == "system" and f"```text\n{system['content']}\n```" in card
    assert REFLECTION in card and "trees searched" in card


def test_an_adapter_without_stored_rows_has_the_prompt_of_its_evaluation_or_none(trained, out):
    run, _ = trained
    assert "did not record" in card_of(run, out)
    played = Conversation((Message("system", "Climb."), Message("user", "A hall.")))
    write_transcripts(run.iteration(2).folder / TRANSCRIPTS, [Trajectory(Task("roof", "t"), 0, played, (), 0.0)])
    assert "evaluation episodes.\n\nSystem prompt:\n\n```text\nClimb.\n" in card_of(run, out)


@pytest.mark.parametrize("native", [True, False])
def test_the_card_of_an_adapter_from_a_file_gives_its_tools_and_claims_no_search(tmp_path, out, native):
    model = tmp_path / "tiny"
    tiny.model(max_position_embeddings=4096).save_pretrained(model)
    (family("qwen2_5").tokenizer if native else tiny.tokenizer()).save_pretrained(model)
    system = "Mind the shop.\n```\n# Not a heading"
    rows = [{"system": text} | DIALECTS["openai"] for text in ("Rare.", system, system)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    agentr("train", tmp_path / "rows.jsonl", "--model", model, "--out", tmp_path / "run", *sets(train__epochs=1))
    (tmp_path / "rows.jsonl").unlink()
    card = card_of(Run(tmp_path / "run"), out)
    assert f"of 2 rows\n\nSystem prompt:\n\n````text\n{system}\n" in card and card.index(system) < card.index("Rare.")
    assert all(json.dumps(tool) in card for tool in TOOLS)
    assert ("request's `tools`" in card, "<tools>" in card) == (native, not native)
    assert not any(claim in card for claim in ("Action:", "searched", "simulations", "self-reflection"))
