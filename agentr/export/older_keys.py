"""A merged model's settings under the names that transformers 4 gave them, too.

Ollama's converter reads only those. Without them it takes a default RoPE base and no chat template, and says nothing.
"""

from pathlib import Path

from agentr.files import read_json, read_text, write_json


def add_older_keys(folder: Path) -> None:
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters") or {}
    if "rope_theta" in rope:  # otherwise each kind of layer has its own, which had no common name
        config["rope_theta"] = rope["rope_theta"]
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = rope
        write_json(folder / "config.json", config, indent=True)
    template, tokenizer = folder / "chat_template.jinja", folder / "tokenizer_config.json"
    if template.exists() and tokenizer.exists():
        write_json(tokenizer, read_json(tokenizer) | {"chat_template": read_text(template)}, indent=True)
