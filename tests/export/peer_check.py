"""Pass an export through another trainer's own loader, and check which replies get labels.

These trainers pin versions that conflict with ours, so run this by hand with the Python of one that has it:

    python -m tests.export.peer_check write DIR                            # with Agent-R
    PEER/bin/python tests/export/peer_check.py llamafactory DIR MODEL      # or swift, or xtuner

Each check puts a marker word only in the bad step, and requires it in the inputs and never in the labels. This script
was last run with these:

- `sharegpt`: LLaMA-Factory 0.9.5: `get_dataset` with `mask_history`.
- `messages`: ms-swift 4.6.0: `load_dataset` and `Template.encode`.
- `xtuner`, `messages`: XTuner 0.2.0: `process_hf_dataset`, with `openai_map_fn` for `messages`.

The checks without calls used the tokenizer of SmolLM2-135M-Instruct. What ms-swift and LLaMA-Factory do with calls and
reasoning was read from their source. Axolotl and OpenAI's service were not run: their settings follow their published
formats.
"""

import sys
from pathlib import Path

TRAINED = ("Wrong way.", "Action: go up", "Action: climb")
MASKED = ("ZEBRA", "Action: look", "A cellar.", "Stairs.", "Reach roof")


def write(folder):
    from tests.export.runs import exported, make_run

    run = make_run(folder / "run", 1)
    for name in ("messages", "sharegpt", "xtuner"):
        exported(run, folder / name, name, kinds=("revision",))


def llamafactory(folder, model):
    from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_tokenizer

    settings = {"dataset_dir": str(folder / "sharegpt"), "dataset": "agent_r", "mask_history": True}
    usual = {"model_name_or_path": model, "stage": "sft", "do_train": True, "template": "chatml", "use_cpu": True}
    model_args, data_args, train_args, *_ = get_train_args(settings | usual | {"output_dir": str(folder / "unused")})
    parts = load_tokenizer(model_args)
    template = get_template_and_fix_tokenizer(parts["tokenizer"], data_args)
    yield "sharegpt", get_dataset(template, model_args, data_args, train_args, "sft", **parts)["train_dataset"]


def swift(folder, model):
    from swift import get_processor, get_template, load_dataset

    template = get_template(get_processor(model, model_type="llama"), template_type="chatml")
    template.set_mode("train")
    rows, _ = load_dataset([str(path) for path in folder.glob("messages/*/train-*.parquet")], strict=True)
    yield "messages", [template.encode(row) for row in rows]


def xtuner(folder, model):
    from datasets import load_dataset
    from transformers import AutoTokenizer
    from xtuner.dataset import process_hf_dataset
    from xtuner.dataset.map_fns import openai_map_fn, template_map_fn_factory
    from xtuner.utils import PROMPT_TEMPLATE

    sources = {
        "xtuner": ("json", "xtuner/train.jsonl", None),
        "messages": ("parquet", "messages/*/train-*.parquet", openai_map_fn),
    }
    for name, (loader, files, map_fn) in sources.items():
        rows = process_hf_dataset(
            load_dataset(loader, data_files={"train": str(folder / files)}),
            tokenizer=AutoTokenizer.from_pretrained(model),
            dataset_map_fn=map_fn,
            template_map_fn=template_map_fn_factory(PROMPT_TEMPLATE.qwen_chat),
            max_length=1024,
            pack_to_max_length=False,
            map_num_proc=1,
        )
        yield name, rows


def check(peer, folder, model):
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained(model).decode
    for name, rows in peer(folder, model):
        labels = "".join(decode([label for label in row["labels"] if label != -100]) for row in rows)
        assert all("ZEBRA" in decode(row["input_ids"]) for row in rows)
        assert all(labels.count(text) == 1 for text in TRAINED), labels
        assert not any(text in labels for text in MASKED), labels
        print(f"{peer.__name__} reads {name} and trains only {labels!r}")


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(Path(sys.argv[2]))
    else:
        check({one.__name__: one for one in (llamafactory, swift, xtuner)}[sys.argv[1]], Path(sys.argv[2]), sys.argv[3])
