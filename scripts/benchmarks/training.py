"""An epoch over real revision rows, by our trainer and by TRL's."""

import asyncio
import json
import resource
import sys
import tempfile
import time
from collections import Counter, defaultdict
from datetime import date
from pathlib import Path
from typing import Any

from agentr.commands.runs import searching_run
from agentr.importers.conversations import read_conversations
from agentr.importers.counts import ReadCounts
from agentr.model.source import load_text
from agentr.stages.search import TreeBuilder
from agentr.stages.splice import splice
from agentr.store.run import Iteration
from agentr.store.trees import load_tree
from agentr.training.examples import Example, tokenise
from benchmarks.generation import settings_for

ENOUGH_ROWS = 20
SPARE_TREES = 8  # a 135M actor leaves most trees with fewer rows, and which ones depends on the CPU's rounding


def peak_megabytes() -> float:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    return megabytes(resource.getrusage(resource.RUSAGE_SELF))


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def choose_rows(work: Path, tasks: int) -> dict[str, float]:
    """Search and splice for real, and keep the revisions of the first tasks that have enough, or else the most."""
    changes = {
        "envs.textcraft.depth": 1,
        "search.simulations": 3,
        "splice.judge": "value",
        "out": work / f"rows-{tasks}",
    }
    settings = settings_for(work, tasks + SPARE_TREES, **changes)

    async def grow() -> Iteration:
        async with searching_run(settings, evaluates=False) as (own, run, actor, pools):
            await TreeBuilder(await pools.train_tasks(1), own.search_spec, run.iteration(1)).build_all(actor, pools)
            await splice(actor, run.iteration(1), pools, own.splice_spec)
            return run.iteration(1)

    iteration, by_task = asyncio.run(grow()), defaultdict(list)
    for line in iteration.samples.read_text().splitlines():
        if (row := json.loads(line))["kind"] == "revision":
            by_task[row["task"]].append(line)
    text = size = 0
    for path in iteration.tree_paths():
        tree = load_tree(path)
        text += sum(len(node.turn.reply + node.turn.observation) for node in tree.nodes)
        text += sum(len(message.content) for message in tree.opening.messages)
        size += path.stat().st_size
    chosen = sorted(by_task.values(), key=lambda rows: -min(len(rows), ENOUGH_ROWS))[:tasks]
    if not chosen:
        sys.exit("No tree gave a revision. Raise --train-tasks.")
    (work / "revisions.jsonl").write_text("".join(f"{line}\n" for rows in chosen for line in rows))
    (work / "unshared.jsonl").write_text("".join(f"{rows[0]}\n" for rows in by_task.values()))
    return {"tasks": len(chosen), "rows": sum(map(len, chosen)), "tree_file_vs_text": size / text}


def _ours(model: Any, examples: list[Example], settings: Any) -> dict[str, float]:
    from agentr.training.fitting import fit
    from agentr.training.trainer import Trainer

    started = time.perf_counter()
    report = asyncio.run(fit(Trainer(model, settings.train), examples, 1, 0))
    return report | {"seconds": time.perf_counter() - started}


def _trl(model: Any, examples: list[Example], settings: Any) -> dict[str, float]:
    import torch
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from agentr.model.memory import reuse_freed_memory

    reuse_freed_memory()  # it is a setting of the process, so both sides get it
    batch = 1 if model.device.type == "cpu" else 8  # a CPU is busy with one row, and then pads nothing
    rows = []
    for sequence in (sequence for example in examples for sequence in example.sequences):
        ids, trained = sequence.ids, sequence.trained
        labels = ids.copy()
        labels[:] = -100
        labels[trained] = ids[trained]
        rows.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            num_train_epochs=1,
            max_length=None,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=settings.train.batch_rows // batch,
            gradient_checkpointing=False,
            learning_rate=settings.train.learning_rate,
            bf16=model.dtype == torch.bfloat16,
            use_cpu=model.device.type == "cpu",
            save_strategy="no",
            report_to=[],
        )
        tokenizer = load_text(settings.actor, date.today()).template.tokenizer
        trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        started = time.perf_counter()
        loss = trainer.train().training_loss
        return {"seconds": time.perf_counter() - started, "loss": loss}


def epoch(work: Path, trainer: str, rows: str, dtype: str) -> dict[str, float]:
    from agentr.training.trainable import load_trainable

    train = {"batch_rows": 64, "learning_rate": 2e-4}  # TRL needs both as numbers
    settings = settings_for(work, train=train, engine={"dtype": dtype})
    read = read_conversations(str(work / f"{rows}.jsonl"), ReadCounts())
    examples = list(
        tokenise(read, load_text(settings.actor, date.today()).template, settings.train.max_length, Counter())
    )
    model = load_trainable(settings.actor, None, 0)
    result = {"ours": _ours, "trl": _trl}[trainer](model, examples, settings)
    return result | {"megabytes": peak_megabytes(), "bits": 8 * model.dtype.itemsize}
