"""Which rows of a source are trained, as token sequences. `agentr show` and the trainer both go through here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from agentr.chat.messages import Conversation, PreferencePair
from agentr.config import Settings, Train
from agentr.errors import NothingToTrain, UsageError
from agentr.importers.conversations import read_conversations, read_preferences
from agentr.model.source import ModelText
from agentr.training.examples import Example, resized, tokenise
from agentr.training.mixing import draw, general_rows_needed

Item = Conversation | PreferencePair


def check_training_inputs(settings: Settings) -> None:
    """Read the files that training will need, so that a bad row is found before hours of search."""
    if settings.train.general_data and settings.train.objective == "dpo":
        raise UsageError("train.general_data cannot be mixed into train.objective=dpo, which takes pairs only.")
    if settings.train.load_in_4bit and settings.train.rank == "full":
        raise UsageError("Weights in 4 bits cannot be trained. Unset train.load_in_4bit, or give train.rank a number.")
    if settings.train.load_in_4bit and find_spec("bitsandbytes") is None:
        raise UsageError('train.load_in_4bit needs bitsandbytes. In the checkout, run pip install ".[4bit]".')
    for key, source in (
        ("train.general_data", settings.train.general_data),
        ("warm_start.data", settings.warm_start.data),
    ):
        if source:
            rows = read_conversations(source, Counter(), settings.train.min_reward)
            # A Hub dataset may be huge, so only its first row is tried.
            if not (sum(1 for _ in rows) if Path(source).exists() else next(rows, None)):
                raise UsageError(f"{key} = {source} holds no conversation to train on.")


def read_items(source: str, train: Train, notes: Counter[str]) -> Iterator[Item]:
    if train.objective == "dpo":
        return read_preferences(source, notes)
    return read_conversations(source, notes, train.min_reward)


def training_examples(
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
        usable = tokenise(read_conversations(train.general_data, notes, train.min_reward), text.template, limit, notes)
        general = draw(usable, needed, seed)
        dropped.update({f"general data, {reason}": count for reason, count in notes.items()})
        if not general:
            raise UsageError(f"No row of train.general_data fits in {limit} tokens. Raise train.max_length.")
    sources = {"agent": len(agent), "general": len(general), "general_distinct": len(set(general))}
    sources["agent_distinct"] = min(distinct, len(agent))
    # Each general row is a group of its own, so that they spread evenly over the steps.
    return agent + [replace(example, group=f"general {index}") for index, example in enumerate(general)], sources
