"""Models of real shapes with random weights, and a tokenizer that is trained on the spot."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_ROOT = Path(__file__).resolve().parents[2]
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_MARKS = ["<|im_start|>", "<|im_end|>"]
_LEARNT_TOKENS = 4096

_QWEN3_8B = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": False,
}
SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "initializer_range": 0.04,
    },
    "qwen3-8b": _QWEN3_8B,
    "qwen3-8b-cut": _QWEN3_8B | {"num_hidden_layers": 4},  # so that a reference in float32 fits beside other checks
    # The default shape of transformers, with three layers of linear attention and one of full attention.
    "qwen3.5-cut": {"model_type": "qwen3_5_text", "vocab_size": 248_320, "num_hidden_layers": 4},
    "gemma3-1b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,  # five of every six have the sliding window
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
}
_TINY = {
    "vocab_size": _LEARNT_TOKENS,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.12,
}
_TINY_LAYERS = {
    "gemma3-1b": {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3.5-cut": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


def make_tokenizer(size: int) -> Any:
    """Train a byte-level BPE on the environments' source, and fill it up with words that only a model can choose."""
    sources = [_ROOT / "envs/vault.py", *sorted((_ROOT / "agentr/envs/builtin").rglob("*.py"))]
    learnt = Tokenizer(models.BPE())
    learnt.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=_LEARNT_TOKENS,
        special_tokens=_MARKS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    learnt.train([str(path) for path in sources], trainer)
    description = json.loads(learnt.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"Ġw{id}": id for id in range(len(vocabulary), size)}
    filled = Tokenizer.from_str(json.dumps(description))
    filled.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=filled, eos_token=_MARKS[1], pad_token=_MARKS[1], chat_template=_CHATML
    )


def save_model(shape: str, folder: Path, device: str) -> Path:
    """Write a random model in bfloat16. For a CPU, it keeps only the shape's architecture."""
    sizes = SHAPES[shape]
    if device == "cpu":
        sizes = sizes | _TINY | _TINY_LAYERS.get(shape, {})
    tokenizer = make_tokenizer(sizes["vocab_size"])
    config = AutoConfig.for_model(**sizes, bos_token_id=None, eos_token_id=tokenizer.eos_token_id, pad_token_id=None)
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return folder
