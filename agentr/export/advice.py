"""The settings that each format's trainer needs to keep the mask and to cut no row."""

import shlex
from collections.abc import Collection
from typing import Any, NamedTuple

import orjson

LLAMA_FACTORY_INDEX = "dataset_info.json"
_LLAMA_FACTORY_NAMES = {"train": "agent_r", "validation": "agent_r_validation"}
_WITH_IMAGES = "# If the model also takes images, load it with AutoModelForImageTextToText."


class Target(NamedTuple):
    place: str  # a folder or a Hub id
    folder: str  # a local copy, for trainers that take only files
    model: str
    train_files: list[str]
    splits: list[str]


def quoted(text: object) -> str:
    """Write a string literal that Python and YAML read alike."""
    return orjson.dumps(str(text)).decode()


def llama_factory_index(splits: Collection[str]) -> dict[str, Any]:
    entry = {"formatting": "sharegpt", "columns": {"messages": "conversations"}}
    return {_LLAMA_FACTORY_NAMES[split]: {"file_name": f"{split}.jsonl"} | entry for split in splits}


def trainer_settings(format_name: str, target: Target, length: int) -> str:
    """Write the settings for a format's trainer. No row has more than `length` tokens."""
    place, folder, model, train_files, splits = target
    files = shlex.join(f"{folder}/{name}" for name in train_files)
    load = f'data = datasets.load_dataset({quoted(place)}, split="train")'
    train_file = quoted(f"{folder}/train.jsonl")
    lines = {
        "messages": [
            "# TRL and LLaMA-Factory ignore `loss` and would train the mistakes. They need trl, turns or sharegpt.",
            "# ms-swift 4.6 or later reads `loss` and calls as they are, and leaves out any `reasoning_content`:",
            f"#   swift sft --dataset {files} --max_length {length}",
            "# Axolotl:",
            f"sequence_len: {length}",
            "datasets:",
            f"  - path: {quoted(place)}",
            "    type: chat_template",
            "    message_field_training: loss",
            "    roles_to_train: []",
            "    train_on_eos: turn",
        ],
        "trl": [
            f"# TRL. The ids suit only the tokenizer of {quoted(model)}.",
            load,
            "trl.SFTTrainer(model, train_dataset=data, args=trl.SFTConfig(max_length=None))",
        ],
        "turns": [
            "# TRL",
            load,
            "trl.SFTTrainer(model, train_dataset=data, args=trl.SFTConfig(max_length=None, completion_only_loss=True))",
        ],
        "preference": ["# TRL", load, "trl.DPOTrainer(model, train_dataset=data, args=trl.DPOConfig(max_length=None))"],
        "sharegpt": [
            "# LLaMA-Factory",
            f"dataset_dir: {quoted(folder)}",
            f"dataset: {_LLAMA_FACTORY_NAMES['train']}",
            *([f"eval_dataset: {_LLAMA_FACTORY_NAMES['validation']}"] if "validation" in splits else []),
            "mask_history: true  # without it, the mistakes are trained",
            f"cutoff_len: {length}",
        ],
        "openai": [
            "# OpenAI fine-tuning skips replies of weight 0.",
            f'client.files.create(file=open({train_file}, "rb"), purpose="fine-tune")',
        ],
        "xtuner": [
            "# XTuner, in train_dataset:",
            f'dataset=dict(type=load_dataset, path="json", data_files=dict(train={train_file})),',
            f"dataset_map_fn=None, max_length={length}, pack_to_max_length=False,",
        ],
        "agent-r": ["# Train on revise_log, and only on its messages whose loss is true:", f"agentr train {files}"],
        "graphml": [f"graphs = map(networkx.read_graphml, pathlib.Path({quoted(folder)}).rglob('*.graphml'))"],
        "adapter": [
            _WITH_IMAGES,
            f"base = transformers.AutoModelForCausalLM.from_pretrained({quoted(model)})",
            f"model = peft.PeftModel.from_pretrained(base, {quoted(place)})",
        ],
        "merged": [_WITH_IMAGES, f"model = transformers.AutoModelForCausalLM.from_pretrained({quoted(place)})"],
    }
    return "\n".join(lines[format_name])
