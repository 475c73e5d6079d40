"""Which rows of a source are trained, as token sequences. `agentr show` and the trainer both go through here."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from agentr.chat.messages import Conversation, PreferencePair
from agentr.config import Train
from agentr.errors import NothingToTrain, UsageError
from agentr.importers import conversations
from agentr.importers.counts import ReadCounts
from agentr.model.source import ModelText
from agentr.revise.samples import Preference, Sample
from agentr.store import samples
from agentr.training.examples import Example, resized, tokenise
from agentr.training.mixing import draw, general_rows_needed

Item = Conversation | PreferencePair
_STORED_ROW = re.compile(rb'(?:\xef\xbb\xbf)?\{"format": ?\d+, ?"id":')  # no export has a format


def check_training_inputs(train: Train, warm_data: str | None) -> None:
    """Read the files that training will need, so that a bad row is found before hours of search."""
    if train.general_data and train.objective == "dpo":
        raise UsageError("train.general_data cannot be mixed into train.objective=dpo, which takes pairs only.")
    if train.load_in_4bit and train.rank == "full":
        raise UsageError("Weights in 4 bits cannot be trained. Unset train.load_in_4bit, or give train.rank a number.")
    if train.load_in_4bit and find_spec("bitsandbytes") is None:
        raise UsageError('train.load_in_4bit needs bitsandbytes. In the checkout, run pip install ".[4bit]".')
    for key, source in (("train.general_data", train.general_data), ("warm_start.data", warm_data)):
        if source:
            rows = read_conversations(source, ReadCounts(), train.min_reward)
            # A Hub dataset may be huge, so only its first row is tried.
            if not (sum(1 for _ in rows) if Path(source).exists() else next(rows, None)):
                raise UsageError(f"{key} = {source} holds no conversation to train on.")


def item_of(row: Sample | Preference) -> Item:
    """Return what a stored row trains. The rows of one task share a group, so that they are packed together."""
    if isinstance(row, Preference):
        return replace(row.pair, prompt=replace(row.pair.prompt, group=f"{row.env}/{row.task}"))
    return replace(row.conversation, group=f"{row.env}/{row.relabelled_from or row.task}")


def read_conversations(source: str, counts: ReadCounts, min_reward: float | None) -> Iterator[Conversation]:
    """Read a source that the user named: our own samples strictly, and anything else through the importers."""
    if not _is_stored(source, b'"messages":'):
        return conversations.read_conversations(source, counts, min_reward)
    return cast("Iterator[Conversation]", map(item_of, samples.read_samples(Path(source).expanduser())))


def read_source(source: str, train: Train, counts: ReadCounts) -> Iterator[Item]:
    """Read the rows of a source that suit `train.objective`."""
    if train.objective != "dpo":
        return read_conversations(source, counts, train.min_reward)
    if not _is_stored(source, b'"chosen":'):
        return conversations.read_preferences(source, counts)
    return map(item_of, samples.read_preferences(Path(source).expanduser()))


def read_items(source: str, train: Train, notes: Counter[str]) -> Iterator[Item]:
    """Read a source for training. Once it ends, `notes` gains all that was left out or mended."""
    counts = ReadCounts()
    yield from read_source(source, train, counts)
    notes.update(counts.by_reason)


def _is_stored(source: str, key: bytes) -> bool:
    """Whether `source` is a file of rows as a run stores them, each with this key."""
    path = os.path.expanduser(source)  # noqa: PTH111  (never raises)
    if not (os.path.isfile(path) and os.access(path, os.R_OK) and Path(path).stat().st_size):  # noqa: PTH113
        return False
    with Path(path).open("rb") as stream:
        lines = iter(partial(stream.readline, samples.MAX_ROW_CHARACTERS), b"")
        return all(_STORED_ROW.match(line) and key in line for line in lines if line.strip())


def training_examples(
    items: Iterable[Item],
    train: Train,
    text: ModelText,
    seed: int,
    dropped: Counter[str],
    rows: int | None,
    left_out: dict[int, str] | None = None,
) -> tuple[list[Example], dict[str, int]]:
    """Tokenise the agent's rows and mix in general ones. `dropped` and `left_out` are as in `tokenise`."""
    limit = min(train.max_length, text.window)
    agent = list(tokenise(items, text.template, limit, dropped, train.reflection_weight, left_out=left_out))
    if not agent:
        reasons = ", ".join(f"{count} {reason}" for reason, count in (+dropped).items()) or "there are no rows"
        remedy = f" Rows may hold {limit} tokens; see train.max_length." if dropped["too_long"] else ""
        raise NothingToTrain(f"Nothing to train on: {reasons}.{remedy}", {"rows": 0, "dropped": dict(+dropped)})
    distinct = {example.place for example in agent}
    if rows is not None and rows != len(distinct):
        agent = resized(agent, rows, seed)
        spare = distinct - {example.place for example in agent}
        dropped["over_budget"] += len(spare)
        if left_out is not None:
            left_out.update(dict.fromkeys(spare, "over_budget"))
    general = general_examples(len(agent), train, text, seed, dropped, changed=dropped)
    sources = {"agent": len(agent), "general": len(general), "general_distinct": len(set(general))}
    sources["agent_distinct"] = min(len(distinct), len(agent))
    # Each general row is a group of its own, so that they spread evenly over the steps.
    return agent + [replace(example, group=f"general {index}") for index, example in enumerate(general)], sources


def general_examples(
    agent_rows: int, train: Train, text: ModelText, seed: int, dropped: Counter[str], *, changed: Counter[str]
) -> list[Example]:
    """Draw the rows of `train.general_data` that go with this many of the agent's."""
    needed, limit = general_rows_needed(agent_rows, train.eta), min(train.max_length, text.window)
    if not (train.general_data and needed):
        return []
    counts, unusable = ReadCounts(), Counter[str]()
    chats = read_conversations(train.general_data, counts, train.min_reward)
    general = draw(tokenise(chats, text.template, limit, unusable, changed=counts.changed), needed, seed)
    for total, own in ((dropped, counts.skipped + unusable), (changed, counts.changed)):
        total.update({f"general data, {reason}": count for reason, count in own.items()})
    if not general:
        raise UsageError(f"No row of train.general_data fits in {limit} tokens. Raise train.max_length.")
    return general
