"""From rows to a stored adapter."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from agentr.config import Train, scheduled
from agentr.files import staged, write_json
from agentr.model.source import load_text
from agentr.runtime.session import Session, progress
from agentr.seeds import derive_seed
from agentr.store.run import Iteration
from agentr.training.data import Item, read_items, training_examples
from agentr.versions import FORMAT, read_stored

log = logging.getLogger(__name__)


async def train_iteration(
    session: Session, iteration: Iteration, source: str | None = None, rows: int | None = None
) -> dict[str, Any]:
    """Train on `source`, or on the iteration's own rows, starting from the adapter before it.

    With `rows`, an epoch has just that many: some are repeated, or left out.
    """
    train = session.settings.train
    source = source or str(iteration.preferences if train.objective == "dpo" else iteration.samples)
    notes: Counter[str] = Counter()
    items = read_items(source, train, notes)
    epochs = scheduled(train.epochs, iteration.number)
    return await train_adapter(session, iteration, items, train, epochs, notes, rows)


async def train_adapter(
    session: Session,
    iteration: Iteration,
    items: Iterable[Item],
    train: Train,
    epochs: int,
    dropped: Counter[str],
    rows: int | None = None,
) -> dict[str, Any]:
    if iteration.adapter.exists():
        return read_stored(iteration.train_report) | {"adapter": str(iteration.adapter)}
    settings = session.settings
    seed = derive_seed(settings.seed, "train", iteration.number)
    examples, sources = training_examples(items, train, load_text(settings, session.today), seed, dropped, rows)
    log.info(
        "Training on %d agent rows and %d general rows%s.",
        sources["agent"],
        sources["general"],
        f" ({sources['general_distinct']} distinct)" if sources["general"] else "",
    )
    for reason, count in (+dropped).items():
        log.warning("Training data: %s (%d).", reason, count)
    await session.release()

    from agentr.training.fitting import Checkpoint, fit
    from agentr.training.trainer import open_trainer

    start = session.actor_before(iteration.number)
    checkpoint = Checkpoint(iteration.checkpoint, settings.checkpoint_seconds)
    with (
        open_trainer(settings.model_copy(update={"train": train}), start, seed) as trainer,
        progress(f"train {iteration.number}", None, "step") as bar,
    ):

        def on_step(done: int, steps: int, loss: float) -> None:
            bar.total = steps
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update(done - bar.n)

        fitted = await fit(trainer, examples, epochs, seed, on_step, checkpoint)
        trained_tokens = sum(example.trained_tokens for example in examples)
        report = {"rows": len(examples), "trained_tokens": trained_tokens, **fitted}
        report |= {"objective": train.objective, "sources": sources, "dropped": dict(+dropped)}
        write_json(iteration.train_report, {"format": FORMAT, **report}, indent=True)
        if session.run:
            session.run.record_metrics(iteration.number, "train", report)
        with staged(iteration.adapter) as folder:
            trainer.save(folder)
    checkpoint.path.unlink(missing_ok=True)
    return report | {"adapter": str(iteration.adapter)}
