"""The training stage: from rows to a stored adapter."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Self

from agentr.config import scheduled
from agentr.config.specs import TrainSpec
from agentr.files import staged
from agentr.model.source import load_text
from agentr.revise.samples import Preference, Sample
from agentr.runtime.policy import Model
from agentr.runtime.progress import progress
from agentr.seeds import derive_seed
from agentr.stages.earlier_rows import earlier_good_rows
from agentr.stages.values import Samples
from agentr.store.adapters import weights_digest, whole_adapter
from agentr.store.prompts import PromptCounter, write_prompts
from agentr.store.results import DIGESTS, TRAINED, TrainResult, write_result
from agentr.store.run import Iteration
from agentr.store.samples import read_preferences, read_samples, rows_digest
from agentr.training.data import Item, item_of, training_examples

log = logging.getLogger(__name__)


@dataclass
class TrainingSet:
    """The rows of one training, which may be a stream."""

    items: Iterable[Item]
    dropped: Counter[str]  # by reason; it grows as the items are read
    earlier_rows: int = 0  # how many of the items come from earlier iterations
    digest: str = ""  # of the files, if they are an iteration's own
    ids: list[str] = field(default_factory=list)  # of the items that are stored rows, which come first

    @classmethod
    def of(cls, rows: Iterable[Sample | Preference], earlier_rows: int, digest: str) -> Self:
        ids: list[str] = []

        def items() -> Iterator[Item]:
            for row in rows:
                ids.append(row.id)
                yield item_of(row)

        return cls(items(), Counter(), earlier_rows, digest, ids)


async def train(
    actor: Model, samples: Samples, spec: TrainSpec, rows: int | None = None, steps: int | None = None
) -> Model:
    """Train the actor on an iteration's samples and some earlier good ones, unless its adapter is stored.

    With `rows`, an epoch has just that many: some are repeated, or left out. Unless `train.batch_rows` is set,
    it has `steps` optimiser steps.
    """
    if not samples.folder.adapter.exists():
        await train_adapter(actor, _training_set(samples, spec), spec, samples.folder, rows, steps)
    return actor.with_adapter(whole_adapter(samples.folder.adapter))


def _training_set(samples: Samples, spec: TrainSpec) -> TrainingSet:
    folder = samples.folder
    digest = rows_digest(folder, spec.train)
    if spec.train.objective == "dpo":
        return TrainingSet.of(read_preferences(folder.preferences), 0, digest)
    earlier = earlier_good_rows(samples, spec.train.earlier_rows, spec.seed)
    return TrainingSet.of(chain(read_samples(folder.samples), earlier), len(earlier), digest)


def rows_for_tokens(actor: Model, samples: Samples, spec: TrainSpec, tokens: int) -> int:
    """Estimate how many of the iteration's rows hold this many trained tokens."""
    items = _training_set(samples, spec).items
    text = load_text(actor.spec, actor.policy.today)
    examples, _ = training_examples(items, spec.train, text, seed=0, dropped=Counter(), rows=None)
    agent_share = spec.train.eta if spec.train.general_data else 1.0
    return max(1, round(agent_share * tokens * len(examples) / sum(each.trained_tokens for each in examples)))


async def train_adapter(
    actor: Model,
    data: TrainingSet,
    spec: TrainSpec,
    folder: Iteration,
    rows: int | None = None,
    steps: int | None = None,
) -> None:
    """Train on from the actor's adapter, and store the new one. The actor gives up its memory to the trainer."""
    seed = derive_seed(spec.seed, "train", folder.number)
    text = load_text(actor.spec, actor.policy.today)
    prompts = PromptCounter()
    items = prompts.counting(data.items)
    left_out: dict[int, str] = {}
    examples, sources = training_examples(items, spec.train, text, seed, data.dropped, rows=rows, left_out=left_out)
    log.info(
        "Training on %d agent rows and %d general rows%s.",
        sources["agent"],
        sources["general"],
        f" ({sources['general_distinct']} distinct)" if sources["general"] else "",
    )
    for reason, count in (+data.dropped).items():
        log.warning("Training data: %s (%d).", reason, count)
    await actor.policy.release()

    from agentr.training.factory import open_trainer
    from agentr.training.fitting import Checkpoint, fit

    model = actor.spec.model_copy(update={"train": spec.train})  # a warm start has its own
    epochs = scheduled(spec.train.epochs, folder.number)
    checkpoint = Checkpoint(folder.checkpoint, spec.checkpoint_seconds)
    with (
        open_trainer(model, actor.adapter, seed) as trainer,
        progress(f"train {folder.number}", None, "step") as bar,
    ):

        def on_step(done: int, total: int, loss: float) -> None:
            bar.total = total
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(done - bar.n)

        fitted = await fit(trainer, examples, epochs, seed, on_step, checkpoint, steps_per_epoch=steps)
        data.dropped["out_of_memory"] += trainer.count_left_out(examples)
        unfit = [each.place for each in examples[: sources["agent"]] if not trainer.passes.fits(each.sequences)]
        left_out |= dict.fromkeys(unfit, "out_of_memory")
        result = TrainResult(
            rows=len(examples),
            trained_tokens=sum(example.trained_tokens for example in examples),
            objective=spec.train.objective,
            sources=sources,
            dropped=dict(+data.dropped),
            earlier_rows=data.earlier_rows,
            rows_digest=data.digest,
            row_fates={id: left_out.get(place, TRAINED) for place, id in enumerate(data.ids)},
            **fitted,
        )
        write_prompts(folder, prompts.result())
        with staged(folder.adapter) as adapter:
            trainer.save(adapter)
            result = replace(result, weights_digest=weights_digest(adapter))
            write_result(folder.train_report, result)
            folder.run.record_metrics(folder.number, "train", result.as_json(*DIGESTS))
    checkpoint.path.unlink(missing_ok=True)
