"""A tiny random model of each family, with the family's real chat template as the trl package ships it.

The families are tested on transformers 5.27.1, and on 5.19, which the `vllm` extra installs. For each, the tests check
that:

- a scripted reply with reasoning and calls is parsed, and is then trained token for token, through the token that ends
  it;
- two training steps lower the loss and move every layer of the adapter;
- the `transformers` backend and a merged export both give PEFT's output;
- vLLM's own name mapping takes each key of the adapter to a layer of the checkpoint (in `scripts/test-vllm.sh`).

These are the families:

- Llama 3 (`llama`). Templates: 3.1, 3.2. Calls: bare JSON, one in a turn. On the real vLLM engine: as SmolLM2.
- Qwen3 (`qwen3`, `qwen3_moe`, `qwen3_vl`). Templates: Qwen3, VL. Calls: JSON in `<tool_call>`. On the real vLLM engine:
  not run.
- Qwen3.5 to 3.8 (`qwen3_5`, `qwen3_5_text`, `qwen3_5_moe`). Templates: 3.5, 3.6, 3.8. Calls: a tag for each argument.
  On the real vLLM engine: `qwen3_5`.
- Gemma 3 (`gemma3`, `gemma3_text`). Templates: Gemma 3. Calls: the text protocol. On the real vLLM engine: not run.
- Gemma 4 (`gemma4`, `gemma4_text`). Templates: two revisions. Calls: `call:NAME{...}`. On the real vLLM engine:
  `gemma4`.
- Mistral (`mistral3`, `ministral3`). Templates: Medium 3.5. Calls: `[TOOL_CALLS]`. On the real vLLM engine: `mistral3`.
- gpt-oss (`gpt_oss`). Templates: gpt-oss. Calls: a message to `functions.NAME`, one in a turn. On the real vLLM engine:
  `gpt_oss`.
- GLM (`glm4`, `glm4_moe`). Templates: 4.5, 4.7, 5.3. Calls: a tag for each argument. On the real vLLM engine:
  `glm4_moe`, but not in CI.
- Granite (`granite`, `granitemoehybrid`). Templates: 4.0. Calls: JSON in `<tool_call>`. On the real vLLM engine: not
  run.

On the real CPU engine, log-probabilities through the adapter are compared with PEFT's. `AGENTR_ALL_FAMILIES=1
scripts/test-vllm.sh -k trainer_computes` tries every model type. For a mixture of experts the test limits
`lora_target_modules` to dense layers, since the CPU build has no LoRA kernel for experts.
"""

import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny
from tests.envs.tool_worlds import QWEN_STYLE

_SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>')
_ALWAYS = {"<|user|>", "<|assistant|>", "<|system|>", "<|observation|>", "<|constrain|>"}  # some templates build these


def template_text(name):
    if name == "granite":  # no package ships it
        try:
            return Path(hf_hub_download("ibm-granite/granite-4.0-350m", "chat_template.jinja")).read_text()
        except OSError as error:
            pytest.skip(f"Granite's chat template cannot be downloaded: {type(error).__name__}")
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def tokenizer_for(text, eos):
    """Each mark of the template is a special token, as it is in the real tokenizer."""
    return tiny.tokenizer(text, sorted(set(_SPECIAL.findall(text)) | _ALWAYS), eos, "<s>")


@dataclass(frozen=True)
class Family:
    kind: str  # of the language model
    template: str | None
    eos: str
    text: dict = field(default_factory=dict)
    wrapper: str | None = None  # the model type of a checkpoint that also takes images
    vision: dict = field(default_factory=dict)
    outer: dict = field(default_factory=dict)

    def tokenizer(self):
        return tokenizer_for(template_text(self.template) if self.template else QWEN_STYLE, self.eos)


_SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 4,  # PEFT shortens a list of more than 20 targets, which then may match others
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_WINDOWED = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_interleaved": True}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4 = _WINDOWED | {"global_head_dim": 64, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32}
_GLM_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "first_k_dense_replace": 1,
}
_MAMBA = {"layer_types": ["mamba", "attention"] * 2, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_CHATML_END = "<|im_end|>"

FAMILIES = {
    "llama": Family("llama", "llama3_1", "<|eot_id|>"),
    "qwen3": Family("qwen3", "qwen3", _CHATML_END, {"tie_word_embeddings": True}),
    "qwen3_moe": Family("qwen3_moe", "qwen3", _CHATML_END, _EXPERTS),
    "qwen3_vl": Family(
        "qwen3_vl_text",
        "qwen3_vl",
        _CHATML_END,
        {"rope_parameters": _MROPE | {"mrope_section": [6, 5, 5]}},
        "qwen3_vl",
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5_text": Family("qwen3_5_text", "qwen3_8", _CHATML_END, _QWEN3_5),
    "qwen3_5": Family("qwen3_5_text", "qwen3_5_think", _CHATML_END, _QWEN3_5, "qwen3_5", _QWEN_VISION),
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        "qwen3_6",
        _CHATML_END,
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64},
        "qwen3_5_moe",
        _QWEN_VISION,
    ),
    "gemma3_text": Family("gemma3_text", "gemma3", "<eos>", _WINDOWED),
    "gemma3": Family(
        "gemma3_text",
        "gemma3",
        "<eos>",
        _WINDOWED,
        "gemma3",
        _VISION | {"image_size": 28, "patch_size": 14},
        {"mm_tokens_per_image": 4},
    ),
    "gemma4_text": Family("gemma4_text", "gemma4_v10", "<eos>", _GEMMA4),
    "gemma4": Family(
        "gemma4_text",
        "gemma4_v10",
        "<eos>",
        _GEMMA4,
        "gemma4",
        _VISION | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16},
    ),
    "ministral3": Family("ministral3", "mistral_medium_3_5", "</s>"),
    "mistral3": Family(
        "ministral3",
        "mistral_medium_3_5",
        "</s>",
        {},
        "mistral3",
        _VISION | {"model_type": "pixtral", "head_dim": 32, "image_size": 28, "patch_size": 14},
    ),
    "gpt_oss": Family(
        "gpt_oss", "gptoss", "<|return|>", _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2}
    ),
    "glm4": Family("glm4", "glm4moe", "<|endoftext|>"),
    "glm4_moe": Family("glm4_moe", "glm4_7", "<|endoftext|>", _GLM_EXPERTS),
    # A stand-in for Granite's template, so that these two run without the Hub. test_replies.py has the real one.
    "granite": Family("granite", None, _CHATML_END),
    "granitemoehybrid": Family(
        "granitemoehybrid",
        None,
        _CHATML_END,
        _MAMBA | {"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 64},
    ),
}


def save(name, folder, dtype=torch.float32):
    family = FAMILIES[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family.kind, **_SIZES | family.text)
    if family.wrapper:
        parts = {"text_config": config.to_dict(), "vision_config": dict(family.vision)}
        config = AutoConfig.for_model(family.wrapper, **parts, **family.outer)
    auto = AutoModelForImageTextToText if family.wrapper else AutoModelForCausalLM
    auto.from_config(config).to(dtype).save_pretrained(folder)
    family.tokenizer().save_pretrained(folder)
    return str(folder)
