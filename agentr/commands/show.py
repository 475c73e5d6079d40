"""`agentr show FILE`: a source's rows as the trainer would see them. No weights are loaded.

In `--json`, each row also has `tokens`, `trained_tokens` and `sequence_starts`.

Most rows are one token sequence. A preference pair is two, the chosen one first, and a template that rewrites earlier
turns, such as Qwen3's, can make several. `sequence_starts` holds the index of each sequence's first span.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from agentr.commands.runs import newest_iteration, settings_of
from agentr.config import Train, load_settings
from agentr.errors import NothingToTrain
from agentr.importers.counts import ReadCounts
from agentr.model.source import load_text
from agentr.report.printing import Line, Speech, escaped, heading, margin_lines
from agentr.seeds import derive_seed
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_preferences, read_samples
from agentr.training.data import Item, item_of, read_source, training_examples
from agentr.training.examples import Example, Tokens

_CONTEXT_TOKENS = 8
_EXPLAINED = {"too_long": "skipped: longer than train.max_length, or than the model's window"}


class Span(NamedTuple):
    text: str
    loss: bool


@dataclass(frozen=True)
class ShownRow:
    """A pair has two sequences, and a template that rewrites earlier turns gives a conversation several."""

    sequences: list[list[Span]]
    tokens: int
    trained_tokens: int

    def as_json(self) -> dict[str, Any]:
        return {
            "spans": [span._asdict() for spans in self.sequences for span in spans],
            "sequence_starts": [0, *accumulate(map(len, self.sequences[:-1]))],
            "tokens": self.tokens,
            "trained_tokens": self.trained_tokens,
        }


@dataclass(frozen=True)
class Shown:
    rows: list[ShownRow]
    skipped: dict[str, int]  # rows and files that are left out
    changed: dict[str, int]  # in the rows that are kept
    pairs: bool

    def as_json(self) -> dict[str, Any]:
        return {"rows": [row.as_json() for row in self.rows], "skipped": self.skipped, "changed": self.changed}


def show(source: str, config: str | Path | None, overrides: Mapping[str, Any]) -> Shown:
    """Tokenise the rows of a source. A run stands for its newest rows."""
    settings = load_settings(config, overrides)
    settings.require_model()
    run, counts = Run(source), ReadCounts()
    if run.iterations():
        iteration = newest_iteration(run, None, lambda each: each.samples.exists(), "samples", "splice")
        # A run may be a stranger's, so it cannot ask for remote code.
        trust = {"engine.trust_remote_code": settings.engine.trust_remote_code}
        settings = settings_of(run, config, {**overrides, **trust})
        items = _stored_items(iteration, settings.train)
    else:
        items = list(read_source(source, settings.train, counts))  # a bad row is found before the tokenizer loads
    text = load_text(settings.actor, date.today())
    skipped = counts.skipped
    examples: list[Example] = []
    with suppress(NothingToTrain):  # the counts say why
        seed = derive_seed(settings.seed, "train", 1)
        examples, _ = training_examples(items, settings.train, text, seed, skipped, None, counts.changed)
    return Shown(
        rows=[_row(example, text.template.tokenizer) for example in examples],
        skipped=dict(+skipped),
        changed=dict(+counts.changed),
        pairs=settings.train.objective == "dpo",
    )


def _stored_items(iteration: Iteration, train: Train) -> list[Item]:
    if train.objective == "dpo":
        return list(map(item_of, read_preferences(iteration.preferences)))
    return list(map(item_of, read_samples(iteration.samples)))


def _row(example: Example, tokenizer: Any) -> ShownRow:
    sequences = [list(_spans(sequence, tokenizer)) for sequence in example.sequences]
    return ShownRow(sequences, sum(len(sequence.ids) for sequence in example.sequences), example.trained_tokens)


def _spans(sequence: Tokens, tokenizer: Any) -> Iterator[Span]:
    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(sequence.ids[start:end].tolist(), clean_up_tokenization_spaces=False))

    trained, start = set(sequence.trained.tolist()), 0
    for loss, places in groupby(range(len(sequence.ids)), key=trained.__contains__):
        end = start + len(list(places))
        # Decoded alone, a span would lose its opening space in SentencePiece.
        context = max(0, start - _CONTEXT_TOKENS)
        yield Span(decode(context, end)[len(decode(context, start)) :], loss)
        start = end


def lines_of(shown: Shown) -> Iterator[Line]:
    for number, row in enumerate(shown.rows, 1):
        yield heading(f"Row {number}: {row.tokens:,} tokens, {row.trained_tokens:,} trained")
        for index, spans in enumerate(row.sequences):
            if len(row.sequences) > 1:
                name = ("chosen", "rejected")[index] if shown.pairs else f"sequence {index + 1}"
                yield heading(f"-- {name} --")
            for text, loss in spans:
                yield from margin_lines(Speech("", text.removesuffix("\n"), loss))
        yield heading()
    trained = sum(row.trained_tokens for row in shown.rows)
    yield heading(f"Rows to train on: {len(shown.rows):,}. Tokens that carry loss: {trained:,}.")
    for reason, count in (shown.skipped | shown.changed).items():
        yield Line("context", escaped(f"{count:>7,} {_EXPLAINED.get(reason, reason)}"))
