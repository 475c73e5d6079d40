"""From rows to a stored adapter."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from agentr.config import Settings, scheduled
from agentr.files import staged
from agentr.model.source import load_text
from agentr.runtime.adapters import adapter_before
from agentr.runtime.policy import Policy
from agentr.runtime.progress import progress
from agentr.seeds import derive_seed
from agentr.stages.earlier_rows import earlier_good_rows
from agentr.store.adapters import weights_digest
from agentr.store.prompts import PromptCounter, write_prompts
from agentr.store.results import DIGESTS, TrainResult, read_train_result, write_result
from agentr.store.run import Iteration
from agentr.store.samples import rows_digest
from agentr.training.data import Item, read_items, training_examples

log = logging.getLogger(__name__)


async def train(
    policy: Policy, settings: Settings, iteration: Iteration, source: str | None = None, rows: int | None = None
) -> TrainResult:
    """Train on `source`, or on the iteration's own rows and some earlier good ones, from the adapter before it.

    With `rows`, an epoch has just that many: some are repeated, or left out.
    """
    made_from = "" if source else rows_digest(iteration, settings.train)
    notes: Counter[str] = Counter()
    items, earlier = _items(iteration, settings, source, notes)
    epochs = scheduled(settings.train.epochs, iteration.number)
    return await train_adapter(
        policy, iteration, items, settings, epochs, notes, rows, earlier_rows=earlier, made_from=made_from
    )


def _items(
    iteration: Iteration, settings: Settings, source: str | None, notes: Counter[str]
) -> tuple[Iterable[Item], int]:
    """What an iteration trains on, and how many of those rows are earlier ones."""
    pairs = settings.train.objective == "dpo"
    earlier = [] if source or pairs else earlier_good_rows(iteration, settings)
    source = source or str(iteration.preferences if pairs else iteration.samples)
    return chain(read_items(source, settings.train, notes), earlier), len(earlier)


def rows_for_tokens(policy: Policy, settings: Settings, iteration: Iteration, tokens: int) -> int:
    """How many of the iteration's rows hold about this many trained tokens."""
    items, _ = _items(iteration, settings, None, Counter())
    examples, _ = training_examples(items, settings.train, load_text(settings.actor, policy.today), 0, Counter(), None)
    agent_share = settings.train.eta if settings.train.general_data else 1.0
    return max(1, round(agent_share * tokens * len(examples) / sum(each.trained_tokens for each in examples)))


async def train_adapter(
    policy: Policy,
    iteration: Iteration,
    items: Iterable[Item],
    settings: Settings,
    epochs: int,
    dropped: Counter[str],
    rows: int | None = None,
    *,
    earlier_rows: int = 0,
    made_from: str = "",
) -> TrainResult:
    """The policy gives up its memory to the trainer. An adapter that is stored already is kept."""
    if iteration.adapter.exists():
        return read_train_result(iteration)
    seed = derive_seed(settings.seed, "train", iteration.number)
    text = load_text(settings.actor, policy.today)
    prompts = PromptCounter()
    examples, sources = training_examples(prompts.counting(items), settings.train, text, seed, dropped, rows)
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
        open_trainer(settings.actor, start, seed) as trainer,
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
            earlier_rows=earlier_rows,
            rows_digest=made_from,
            **fitted,
        )
        write_prompts(iteration, prompts.result())
        with staged(iteration.adapter) as folder:
            trainer.save(folder)
            result = replace(result, weights_digest=weights_digest(folder))
            write_result(iteration.train_report, result)
            iteration.run.record_metrics(iteration.number, "train", result.as_json(*DIGESTS))
    checkpoint.path.unlink(missing_ok=True)
    return result
