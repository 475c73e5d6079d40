"""From rows to a stored adapter."""

import logging
from collections import Counter
from collections.abc import Iterable

from agentr.config import Settings, scheduled
from agentr.files import staged
from agentr.model.source import load_text
from agentr.runtime.adapters import adapter_before
from agentr.runtime.policy import Policy
from agentr.runtime.progress import progress
from agentr.seeds import derive_seed
from agentr.store.results import TrainResult, read_train_result, write_result
from agentr.store.run import Iteration
from agentr.training.data import Item, read_items, training_examples

log = logging.getLogger(__name__)


async def train(
    policy: Policy, settings: Settings, iteration: Iteration, source: str | None = None, rows: int | None = None
) -> TrainResult:
    """Train on `source`, or on the iteration's own rows, starting from the adapter before it.

    With `rows`, an epoch has just that many: some are repeated, or left out.
    """
    source = source or str(iteration.preferences if settings.train.objective == "dpo" else iteration.samples)
    notes: Counter[str] = Counter()
    items = read_items(source, settings.train, notes)
    epochs = scheduled(settings.train.epochs, iteration.number)
    return await train_adapter(policy, iteration, items, settings, epochs, notes, rows)


async def train_adapter(
    policy: Policy,
    iteration: Iteration,
    items: Iterable[Item],
    settings: Settings,
    epochs: int,
    dropped: Counter[str],
    rows: int | None = None,
) -> TrainResult:
    """The policy gives up its memory to the trainer. An adapter that is stored already is kept."""
    if iteration.adapter.exists():
        return read_train_result(iteration)
    seed = derive_seed(settings.seed, "train", iteration.number)
    text = load_text(settings, policy.today)
    examples, sources = training_examples(items, settings.train, text, seed, dropped, rows)
    log.info(
        "Training on %d agent rows and %d general rows%s.",
        sources["agent"],
        sources["general"],
        f" ({sources['general_distinct']} distinct)" if sources["general"] else "",
    )
    for reason, count in (+dropped).items():
        log.warning("Training data: %s (%d).", reason, count)
    await policy.release()

    from agentr.training.factory import open_trainer
    from agentr.training.fitting import Checkpoint, fit

    start = adapter_before(iteration, settings)
    checkpoint = Checkpoint(iteration.checkpoint, settings.checkpoint_seconds)
    with (
        open_trainer(settings, start, seed) as trainer,
        progress(f"train {iteration.number}", None, "step") as bar,
    ):

        def on_step(done: int, steps: int, loss: float) -> None:
            bar.total = steps
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(done - bar.n)

        fitted = await fit(trainer, examples, epochs, seed, on_step, checkpoint)
        result = TrainResult(
            rows=len(examples),
            trained_tokens=sum(example.trained_tokens for example in examples),
            objective=settings.train.objective,
            sources=sources,
            dropped=dict(+dropped),
            **fitted,
        )
        write_result(iteration.train_report, result)
        iteration.run.record_metrics(iteration.number, "train", result.as_json())
        with staged(iteration.adapter) as folder:
            trainer.save(folder)
    checkpoint.path.unlink(missing_ok=True)
    return result
