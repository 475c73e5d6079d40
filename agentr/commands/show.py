"""`agentr show FILE`: a source's rows as the trainer would see them. No weights are loaded.

In `--json`, each row also has `tokens`, `trained_tokens` and `sequence_starts`.

Most rows are one token sequence. A preference pair is two, the chosen one first, and a template that rewrites earlier
turns, such as Qwen3's, can make several. `sequence_starts` holds the index of each sequence's first span.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from agentr.commands.runs import newest_iteration, settings_of
from agentr.config import Train, load_settings
from agentr.importers.counts import ReadCounts
from agentr.model.source import load_text
from agentr.report.dialogue import Speech
from agentr.report.printing import Line, escaped, heading, margin_lines
from agentr.seeds import derive_seed
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_preferences, read_samples
from agentr.training.data import Item, general_examples, item_of, read_source
from agentr.training.examples import Example, Tokens, tokenise

_CONTEXT_TOKENS = 8
_READ_AHEAD = 20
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


@dataclass
class Shown:
    """The counts are complete once `rows` has ended."""

    rows: Iterator[ShownRow]
    skipped: Counter[str]  # rows and files that are left out
    counts: ReadCounts
    pairs: bool
    cut_at: int | None  # the number of the source's rows that were taken, if it has more

    @property
    def reasons(self) -> dict[str, dict[str, int]]:
        return {"skipped": dict(self.counts.skipped + self.skipped), "changed": dict(+self.counts.changed)}


def show(source: str, config: str | Path | None, overrides: Mapping[str, Any], most: int | None) -> Shown:
    """Tokenise a source's first rows, or all, each when it is asked for. A run stands for its newest rows."""
    settings = load_settings(config, overrides)
    settings.require_model()
    run, counts, skipped = Run(source), ReadCounts(), Counter[str]()
    if run.iterations():
        iteration = newest_iteration(run, None, lambda each: each.samples.exists(), "samples", "splice")
        # A run may be a stranger's, so it cannot ask for remote code.
        trust = {"engine.trust_remote_code": settings.engine.trust_remote_code}
        settings = settings_of(run, config, {**overrides, **trust})
        items = _stored_items(iteration, settings.train)
    else:
        items = read_source(source, settings.train, counts)
    first = list(islice(items, most or _READ_AHEAD))  # a bad file is found before the tokenizer loads
    is_cut = bool(most) and next(items, None) is not None
    text, train = load_text(settings.actor, date.today()), settings.train

    def examples() -> Iterator[Example]:
        limit, rows = min(train.max_length, text.window), 0
        for example in tokenise(
            first if most else chain(first, items), text.template, limit, skipped, changed=counts.changed
        ):
            rows += 1
            yield example
        if not is_cut:
            seed = derive_seed(settings.seed, "train", 1)
            yield from general_examples(rows, train, text, seed, skipped, changed=counts.changed)

    rows = (_row(example, text.template.tokenizer) for example in examples())
    return Shown(rows, skipped, counts, pairs=train.objective == "dpo", cut_at=most if is_cut else None)


def _stored_items(iteration: Iteration, train: Train) -> Iterator[Item]:
    if train.objective == "dpo":
        return map(item_of, read_preferences(iteration.preferences))
    return map(item_of, read_samples(iteration.samples))


def _row(example: Example, tokenizer: Any) -> ShownRow:
    sequences = [_spans(sequence, tokenizer) for sequence in example.sequences]
    return ShownRow(sequences, sum(len(sequence.ids) for sequence in example.sequences), example.trained_tokens)


def _spans(sequence: Tokens, tokenizer: Any) -> list[Span]:
    ids, decode = sequence.ids.tolist(), partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    trained = np.zeros(len(ids), bool)
    trained[sequence.trained] = True
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    spans = []
    for start, end in pairwise(edges):
        # Decoded alone, a span would lose its opening space in SentencePiece.
        context = max(0, start - _CONTEXT_TOKENS)
        spans.append(Span(decode(ids[context:end])[len(decode(ids[context:start])) :], bool(trained[start])))
    return spans


def lines_of(shown: Shown) -> Iterator[Line]:
    number = trained = 0
    for number, row in enumerate(shown.rows, 1):
        trained += row.trained_tokens
        yield heading(f"Row {number}: {row.tokens:,} tokens, {row.trained_tokens:,} trained")
        for index, spans in enumerate(row.sequences):
            if len(row.sequences) > 1:
                name = ("chosen", "rejected")[index] if shown.pairs else f"sequence {index + 1}"
                yield heading(f"-- {name} --")
            for text, loss in spans:
                yield from margin_lines(Speech("", text.removesuffix("\n"), loss))
        yield heading()
    if shown.cut_at:
        yield heading(f"Only the first {shown.cut_at:,} rows are shown and counted. Add --all for every row.")
    yield heading(f"Rows to train on: {number:,}. Tokens that carry loss: {trained:,}.")
    for counts in shown.reasons.values():
        for reason, count in counts.items():
            yield Line("context", escaped(f"{count:>7,} {_EXPLAINED.get(reason, reason)}"))
