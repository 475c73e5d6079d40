"""From rows to a stored adapter."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.config import Settings, Train, scheduled
from agentr.errors import NothingToTrain, UsageError
from agentr.files import staged, write_json
from agentr.model.source import ModelText, load_text
from agentr.readers.conversations import Conversation, PreferenceRow, read_conversations, read_preferences
from agentr.runtime.session import Session, progress
from agentr.seeds import derive_seed
from agentr.store.run import Iteration
from agentr.training.examples import Example, resized, tokenise
from agentr.training.mixing import draw, general_rows_needed
from agentr.versions import FORMAT, read_stored

log = logging.getLogger(__name__)
Item = Conversation | PreferenceRow


def check_training_inputs(settings: Settings) -> None:
    """Read the files that training will need, so that a bad row is found before hours of search."""
    if settings.train.general_data and settings.train.objective == "dpo":
        raise UsageError("train.general_data cannot be mixed into train.objective=dpo, which takes pairs only.")
    for key, source in (
        ("train.general_data", settings.train.general_data),
        ("warm_start.data", settings.warm_start.data),
    ):
        if source:
            rows = read_conversations(source, Counter())
            # A Hub dataset may be huge, so only its first row is tried.
            if not (sum(1 for _ in rows) if Path(source).exists() else next(rows, None)):
                raise UsageError(f"{key} = {source} holds no conversation to train on.")


def read_items(source: str, train: Train, notes: Counter[str]) -> Iterator[Item]:
    return read_preferences(source, notes) if train.objective == "dpo" else read_conversations(source, notes)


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
    examples, sources = _examples(items, train, load_text(settings, session.today), seed, dropped, rows)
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


def _examples(
    items: Iterable[Item], train: Train, text: ModelText, seed: int, dropped: Counter[str], rows: int | None
) -> tuple[list[Example], dict[str, int]]:
    limit = min(train.max_length, text.window)
    agent = list(tokenise(items, text.template, limit, dropped, train.reflection_weight))
    if not agent:
        reasons = ", ".join(f"{count} {reason}" for reason, count in (+dropped).items()) or "there are no rows"
        remedy = f" Rows may hold {limit} tokens; see train.max_length." if dropped["too_long"] else ""
        raise NothingToTrain(f"Nothing to train on: {reasons}.{remedy}", {"rows": 0, "dropped": dict(+dropped)})
    distinct = len(agent)
    if rows is not None and rows != distinct:
        dropped["over_budget"] += max(0, distinct - rows)
        agent = resized(agent, rows, seed)
    general: list[Example] = []
    if train.general_data and (needed := general_rows_needed(len(agent), train.eta)):
        notes: Counter[str] = Counter()
        usable = tokenise(read_conversations(train.general_data, notes), text.template, limit, notes)
        general = draw(usable, needed, seed)
        dropped.update({f"general data, {reason}": count for reason, count in notes.items()})
        if not general:
            raise UsageError(f"No row of train.general_data fits in {limit} tokens. Raise train.max_length.")
    sources = {"agent": len(agent), "general": len(general), "general_distinct": len(set(general))}
    sources["agent_distinct"] = min(distinct, len(agent))
    # Each general row is a group of its own, so that they spread evenly over the steps.
    return agent + [replace(example, group=f"general {index}") for index, example in enumerate(general)], sources
