"""Tiny real models and tokenizers, made on the spot. Their imports are late, so that `--fast` can skip by test."""

from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TEXT = (
    "Action: search take key unlock Thought: wait You see the note says is in Judgement: Good Bad user assistant\n\n"
)


@cache
def _vocabulary():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pieces = [f" {word}" for word in _TEXT.split()] + ["\n\n", "Action"]
    tokenizer.train_from_iterator(pieces * 3, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer.to_str()


def tokenizer(template=CHATML, specials=("<|im_start|>", "<|im_end|>"), eos="<|im_end|>", bos=None):
    from transformers import PreTrainedTokenizerFast

    made = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()), eos_token=eos, pad_token=eos, bos_token=bos
    )
    made.add_tokens(list(specials), special_tokens=True)
    made.chat_template = template
    return made


ARCHITECTURES = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "gpt2": {},
    "gpt_neox": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": {"sliding_window": 4, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]},
}
MISFITS = {"bloom": {}, "lfm2": {"layer_types": ["conv", "full_attention"]}, "gemma2": {"head_dim": 8}}


def model(kind="llama", seed=0, **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 48, "max_position_embeddings": 1024, "initializer_range": 0.2}
    if kind not in ("gpt2", "gpt_neox", "bloom"):
        sizes["num_key_value_heads"] = 2
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | ends | (ARCHITECTURES | MISFITS)[kind] | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def save(folder, kind="llama", **changes):
    made = tokenizer()
    model(kind, vocab_size=len(made), **changes).save_pretrained(folder)
    made.save_pretrained(folder)
    return str(folder)
