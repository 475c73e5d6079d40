"""The benchmark's search against llama.cpp's server, on the same weights."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from benchmarks import generation

# The fastest tried, of 2 to 32 slots, with and without a unified cache, flash attention and BLAS. With more slots,
# the server computes more prompts again. The similarity makes it look in its prompt cache before it takes a slot over.
FLAGS = [
    "--parallel", "4", "--ctx-size", "16384", "--no-kv-unified", "--flash-attn", "off",
    "--slot-prompt-similarity", "0.9", "--device", "none", "--no-op-offload",
]  # fmt: skip
SAME_SAMPLING = ["--top-k", "0", "--min-p", "0"]


def write_gguf(folder: Path, target: Path) -> None:
    """A Llama model with a byte-level BPE tokenizer, at 16 bits. conda-forge's package has no converter."""
    import gguf
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    if config.model_type != "llama":
        raise SystemExit(f"search_vs_llama_cpp converts only Llama models, not {config.model_type}.")
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    ids, special = range(config.vocab_size), tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers the two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def serving(program: str, weights: Path, flags: list[str]) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [program, "--model", weights, "--host", "127.0.0.1", "--port", port, *SAME_SAMPLING, *flags]
    with weights.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not _is_up(port):
                if server.poll() is not None:
                    raise SystemExit(f"llama-server did not start. See {log.name}.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _is_up(port: str) -> bool:
    try:
        urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True


def search(work: Path, program: str, kind: str, tasks: int, repeats: int, flags: list[str] = FLAGS) -> list[float]:
    """Samples a second, with weights of the `kind` F16 or Q8_0."""
    half, weights = work / "F16.gguf", work / f"{kind}.gguf"
    if not half.exists():
        write_gguf(work / "actor", half)
    if not weights.exists():
        subprocess.run(
            [Path(program).with_name("llama-quantize"), half, weights, kind], check=True, capture_output=True
        )
    with serving(program, weights, flags) as url:
        return generation.search(work, "openai", tasks, repeats, server=url)
