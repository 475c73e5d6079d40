"""The serving command in a card, for each family's real chat template. tests/real_vllm runs it."""

import json

import numpy
import pytest
from safetensors.numpy import save_file

from tests import tiny
from tests.export.runs import card_commands, exported, make_run
from tests.families import models

ENDS = {"llama": "<|eot_id|>", "glm": "<|user|>", "gemma": "<eos>", "gptoss": "<|return|>", "mistral": "</s>"}
THINKING_OFF = {"enable_thinking": False}


def command_for(tmp_path, template, arguments=None, rank=16, **settings):
    model = tmp_path / "tiny"
    tiny.model(max_position_embeddings=4096).config.save_pretrained(model)
    eos = next((end for family, end in ENDS.items() if template.startswith(family)), "<|im_end|>")
    models.tokenizer_for(models.template_text(template), eos).save_pretrained(model)
    run = make_run(tmp_path / "run", 1, settings={"model": str(model), "sampling.template": arguments, **settings})
    adapter = run.iteration(1).adapter
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 1}))
    save_file({"weight": numpy.zeros(1)}, adapter / "adapter_model.safetensors")
    exported(run, tmp_path / "out", "adapter", iterations=(1,))
    (words,) = card_commands(tmp_path / "out")
    return dict(zip(words, [*words[1:], None], strict=True))


@pytest.mark.parametrize(
    ("template", "arguments", "reasoning", "calls"),
    [
        ("qwen3", None, "qwen3", "hermes"),
        ("qwen3", THINKING_OFF, None, "hermes"),
        ("qwen3_instruct_2507", None, None, "hermes"),  # a parser would take its whole answer for reasoning
        ("qwen3_instruct_2507_v2", None, None, "hermes"),
        ("qwen3_thinking_2507", None, "qwen3", "hermes"),
        ("qwen3_5_think", None, "qwen3", "qwen3_coder"),
        ("llama3_1", None, None, "llama3_json"),
        ("glm4_7", None, "glm47", "glm47"),
        ("gemma3", None, None, None),
        ("gemma4", None, "gemma4", "gemma4"),
        ("gptoss", {"reasoning_effort": "low"}, "openai_gptoss", "openai"),
        ("mistral_medium_3_5", None, "mistral", "mistral"),
    ],
)
def test_the_parsers_and_arguments_follow_the_template(tmp_path, template, arguments, reasoning, calls):
    after = command_for(tmp_path, template, arguments)
    assert (after.get("--reasoning-parser"), after.get("--tool-call-parser")) == (reasoning, calls)
    assert json.loads(after.get("--default-chat-template-kwargs", "null")) == arguments


@pytest.mark.parametrize(("rank", "allowed", "context", "length"), [(2, "8", 8192, "4096"), (48, "64", 3000, "3000")])
def test_the_rank_is_one_that_vllm_takes_and_the_context_is_the_runs(tmp_path, rank, allowed, context, length):
    after = command_for(tmp_path, "qwen2_5", rank=rank, **{"sampling.context": context})
    assert (after["--max-lora-rank"], after["--max-model-len"], after["serve"]) == (allowed, length, "tiny")
    assert after["--host"] == "127.0.0.1"


def test_calls_that_were_trained_as_text_stay_text_and_private_text_stays_out(tmp_path):
    after = command_for(tmp_path, "qwen2_5", {"notes": "/home/ann/notes"}, **{"sampling.tools": "text"})
    assert "--tool-call-parser" not in after and after["--default-chat-template-kwargs"] == '{"notes": "..."}'
