"""Each family's weights: a training step, the adapter's keys, sampling through it, and the merged export."""

import json
import logging
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentr.config import Engine
from agentr.errors import UsageError
from agentr.export.weights import write_merged
from agentr.model.loading import attach_adapter, load_base, load_merged
from agentr.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_config, load_text
from agentr.samplers.local.sampler import TransformersSampler
from agentr.samplers.vllm.adapter import read_adapter
from tests.families import models
from tests.families.support import DAY, gap, plain_model, sampled, settings_for, train

IDS = torch.arange(20, 60)[None]


@pytest.fixture(scope="module", params=models.FAMILIES)
def trained(request, tmp_path_factory):
    """A family's name, its model, an adapter trained on it, and the loss of each step."""
    folder = tmp_path_factory.mktemp(request.param)
    model = models.save(request.param, folder / "model")
    return request.param, model, folder / "adapter", train(settings_for(model), folder / "adapter")


def adapted_layers(adapter):
    keys = load_file(adapter / ADAPTER_WEIGHTS)
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}


@torch.no_grad()
def logits_of(network):
    return network(input_ids=IDS, use_cache=False).logits.float()


def test_training_lowers_the_loss_and_moves_every_layer_of_the_adapter(trained):
    _, _, adapter, losses = trained
    assert losses[1] < losses[0]
    assert [key for key, weight in load_file(adapter / ADAPTER_WEIGHTS).items() if not weight.any()] == []


def test_the_adapter_is_on_the_language_model_and_not_on_routers_or_routed_experts(trained):
    name, _, adapter, _ = trained
    layers = adapted_layers(adapter)
    prefix = "model.language_model." if models.FAMILIES[name].wrapper else "model."
    assert all(layer.startswith(prefix) for layer in layers) and f"{prefix}layers.1.self_attn.q_proj" in layers
    assert not any({"experts", "gate", "router"} & set(layer.split(".")) for layer in layers)
    assert not adapter_config(adapter)["target_parameters"]


@pytest.mark.skipif(find_spec("vllm") is None, reason="scripts/test-vllm.sh runs it")
def test_vllm_maps_each_key_to_a_layer_that_it_loads_from_the_checkpoint(trained):
    from vllm import ModelRegistry
    from vllm.lora.utils import parse_fine_tuned_lora_name

    _, model, adapter, _ = trained
    (architecture,) = json.loads(Path(model, "config.json").read_text())["architectures"]
    served = ModelRegistry.models[architecture].load_model_cls()
    mapper = getattr(served, "hf_to_vllm_mapper", None)
    mapper = mapper and mapper.get_rename_mapper()
    stored = list(load_file(Path(model, "model.safetensors")))
    loaded = {name.removesuffix(".weight") for name in (mapper.apply_list(stored) if mapper else stored)}
    asked = {parse_fine_tuned_lora_name(key, mapper)[0] for key in load_file(adapter / ADAPTER_WEIGHTS)}
    assert served.supports_lora and asked <= loaded


def test_the_sampler_and_the_merged_export_compute_what_peft_does(trained, tmp_path):
    _, model, adapter, _ = trained
    settings, unmerged = settings_for(model), plain_model(model, adapter)
    completion = sampled(TransformersSampler(settings, DAY), adapter)
    assert gap(unmerged, completion) < 1e-3 and gap(plain_model(model), completion) > 0.05
    write_merged(tmp_path, adapter, settings)
    assert torch.allclose(logits_of(plain_model(tmp_path)), logits_of(unmerged), atol=1e-3)
    assert load_text(settings_for(str(tmp_path)), DAY).stop_ids == load_text(settings, DAY).stop_ids


def random_adapter(network, folder, scale=1.0, **options):
    torch.manual_seed(0)
    adapted = get_peft_model(network, LoraConfig(r=8, lora_alpha=8, init_lora_weights=False, **options)).eval()
    for name, weight in adapted.named_parameters():
        weight.data *= scale if "lora_B" in name else 1
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def test_an_adapter_that_was_trained_on_qwen3_5_without_its_wrapper_still_loads(tmp_path):
    model = models.save("qwen3_5", tmp_path / "model")
    old = random_adapter(AutoModelForCausalLM.from_pretrained(model), tmp_path / "old", target_modules="all-linear")
    assert "model.layers.1.self_attn.q_proj" in adapted_layers(tmp_path / "old")
    loaded = attach_adapter(load_base(model, Engine(dtype="float32")), tmp_path / "old", trainable=True).eval()
    assert torch.allclose(logits_of(loaded), logits_of(old), atol=1e-3)
    loaded.save_pretrained(tmp_path / "new")
    assert torch.allclose(logits_of(plain_model(model, tmp_path / "new")), logits_of(old), atol=1e-3)
    text = load_text(settings_for(model), DAY)
    assert read_adapter(tmp_path / "new").folder_for(text) == tmp_path / "new"
    for_vllm = read_adapter(tmp_path / "old").folder_for(text)
    assert adapted_layers(for_vllm) == adapted_layers(tmp_path / "new") and adapter_config(for_vllm)["r"] == 8


def test_target_modules_chooses_layers_and_an_unknown_name_is_refused(tmp_path):
    model = models.save("gemma3", tmp_path / "model")
    train(settings_for(model, train__target_modules=["q_proj", "layers.0.mlp.up_proj"]), tmp_path / "adapter")
    wanted = {"layers.0.mlp.up_proj", *(f"layers.{number}.self_attn.q_proj" for number in range(4))}
    assert adapted_layers(tmp_path / "adapter") == {f"model.language_model.{name}" for name in wanted}
    with pytest.raises(UsageError, match=r"named fc1\. Use: q_proj, k_proj"):
        train(settings_for(model, train__target_modules="fc1"), tmp_path / "other")


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("tied", ["lm_head", "embed_tokens"])
@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_an_adapter_on_one_of_two_tied_layers_leaves_the_other_alone(name, tied, tmp_path):
    model = models.save(name, tmp_path / "model")
    expected = logits_of(random_adapter(plain_model(model), tmp_path / "lora", 0.1, target_modules=["q_proj", tied]))
    settings = settings_for(model)
    assert torch.allclose(logits_of(load_merged(model, settings.engine, tmp_path / "lora")), expected, atol=1e-3)
    write_merged(tmp_path / "merged", tmp_path / "lora", settings)
    assert torch.allclose(logits_of(plain_model(tmp_path / "merged")), expected, atol=1e-3)


@pytest.mark.parametrize("alpha", [0, -8, None, "16", True, "missing"])
def test_an_adapter_without_a_positive_alpha_is_refused(alpha, tmp_path):
    config = {"peft_type": "LORA", "r": 8} | ({} if alpha == "missing" else {"lora_alpha": alpha})
    (tmp_path / ADAPTER_CONFIG).write_text(json.dumps(config))
    (tmp_path / ADAPTER_WEIGHTS).touch()
    with pytest.raises(UsageError, match="lora_alpha"):
        adapter_config(tmp_path)


def test_a_model_with_an_adapter_in_its_own_folder_is_refused(tmp_path):
    model = models.save("llama", tmp_path / "model")
    random_adapter(plain_model(model), tmp_path / "lora", target_modules=["q_proj"])
    shutil.copytree(tmp_path / "lora", Path(model, "subfolder"))
    load_text(settings_for(model), DAY)
    shutil.copytree(tmp_path / "lora", model, dirs_exist_ok=True)
    for load in (lambda: load_text(settings_for(model), DAY), lambda: load_base(model, Engine())):
        with pytest.raises(UsageError, match=f"Move {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}"):
            load()


@pytest.fixture
def faint(tmp_path):
    """A bfloat16 model, an adapter whose update is mostly below its precision, and that update of one layer."""
    model = models.save("llama", tmp_path / "model", torch.bfloat16)
    adapted = random_adapter(plain_model(model), tmp_path / "lora", 0.002, target_modules="all-linear")
    return model, tmp_path / "lora", adapted.get_base_model().model.layers[0].mlp.up_proj.get_delta_weight("default")


def error_of(made, update):
    return float((made.float() - update).norm() / update.norm())


@torch.no_grad()
def test_sampling_in_bfloat16_keeps_an_update_that_a_merge_would_round_away(faint):
    model, adapter, update = faint
    base, adapted = (load_merged(model, Engine(dtype="bfloat16"), each) for each in (None, adapter))
    weight, layer = base.model.layers[0].mlp.up_proj.weight, adapted.model.layers[0].mlp.up_proj
    assert error_of((weight.float() + update).bfloat16() - weight, update) > 0.5
    made = layer.float()(torch.eye(weight.shape[1])).T - weight  # in float32, to see past the output's rounding
    assert error_of(made, update) < 0.02
    completion = sampled(TransformersSampler(settings_for(model, engine__dtype="bfloat16"), DAY), adapter)
    assert gap(plain_model(model, adapter), completion) < 0.1


def test_a_merged_export_is_widened_to_keep_its_update_unless_a_dtype_is_asked_for(faint, tmp_path, caplog):
    model, adapter, update = faint
    name = "model.layers.0.mlp.up_proj.weight"

    def export(dtype):
        write_merged(tmp_path / dtype, adapter, settings_for(model, engine__dtype=dtype))
        return load_file(tmp_path / dtype / "model.safetensors")[name]

    assert error_of(export("auto") - load_file(Path(model, "model.safetensors"))[name], update) < 0.01
    assert json.loads((tmp_path / "auto/config.json").read_text())["dtype"] == "float32"
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        assert export("bfloat16").dtype == torch.bfloat16
    assert "engine.dtype=float32" in caplog.text


def test_a_merged_export_keeps_the_files_that_describe_its_images(tmp_path):
    model = models.save("gemma3", tmp_path / "model")
    Path(model, "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
    random_adapter(plain_model(model), tmp_path / "lora", target_modules=["up_proj"])
    write_merged(tmp_path / "merged", tmp_path / "lora", settings_for(model))
    assert "Gemma3ImageProcessor" in (tmp_path / "merged/preprocessor_config.json").read_text()


@pytest.mark.skipif(find_spec("mistral_common") is None, reason="scripts/test-vllm.sh runs it")
def test_a_mistral_folder_with_a_tekken_file_keeps_its_chat_template(tmp_path):
    model = models.save("mistral3", tmp_path)
    tekken = min((Path(find_spec("mistral_common").origin).parent / "data").glob("tekken*.json"))
    shutil.copyfile(tekken, tmp_path / "tekken.json")
    assert type(AutoTokenizer.from_pretrained(model)).__name__ == "MistralCommonBackend"
    assert load_text(settings_for(model), DAY).template.call_syntax is not None
