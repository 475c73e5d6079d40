"""Conversations and preference pairs as token sequences with exact masks."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from agentr.chat.messages import Conversation, PreferencePair
from agentr.chat.template import ChatTemplate, TokenRow
from agentr.errors import TemplateRefusal
from agentr.seeds import shuffled

Floats = NDArray[np.float32]
T = TypeVar("T")
_MOST_ROWS_OF_A_TASK = 32  # in one step


@dataclass(frozen=True, eq=False)
class Tokens:
    """A sequence. The optional arrays hold one number for each trained token."""

    ids: NDArray[np.int32]
    trained: NDArray[np.int64]  # the places whose prediction carries loss
    weights: Floats | None = None  # in SFT, of its loss; in RL, its advantage
    sampled: Floats | None = None  # log-probabilities: the sampler's,
    before: Floats | None = None  # the trainer's before this step's first update,
    reference: Floats | None = None  # and the starting model's
    returns: Floats | None = None  # what the critic should have said


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a dataset: a conversation's sequences, or a pair's chosen and rejected one."""

    sequences: tuple[Tokens, ...]
    group: str = ""
    place: int = 0  # among the items that were tokenised

    @property
    def trained_tokens(self) -> int:
        return sum(len(sequence.trained) for sequence in self.sequences)


def tokens_of(row: TokenRow) -> Tokens:
    return Tokens(np.array(row.ids, dtype=np.int32), np.flatnonzero(row.trained))


def _rows(item: Conversation | PreferencePair, template: ChatTemplate, notes: Counter[str]) -> list[TokenRow]:
    if isinstance(item, Conversation):
        return template.rows(item, notes)
    prompt = replace(item.prompt, messages=tuple(message._replace(loss=False) for message in item.prompt.messages))
    sides = (prompt.followed_by(reply._replace(loss=True)) for reply in (item.chosen, item.rejected))
    return [row for side in sides for row in template.rows(side, notes)]


def _weighted(row: TokenRow, weight: float) -> Tokens:
    """Give the tokens of reflections this weight. Each unbroken run of trained tokens is one trained turn."""
    sequence = tokens_of(row)
    runs = np.split(sequence.trained, np.flatnonzero(np.diff(sequence.trained) > 1) + 1)
    in_reflection = np.repeat(row.reflections, [len(run) for run in runs])
    return replace(sequence, weights=np.where(in_reflection, weight, 1.0).astype(np.float32))


def tokenise(
    items: Iterable[Conversation | PreferencePair],
    template: ChatTemplate,
    max_length: int,
    dropped: Counter[str],
    reflection_weight: float = 1.0,
    changed: Counter[str] | None = None,
    left_out: dict[int, str] | None = None,
) -> Iterator[Example]:
    """Turn rows into tokens. One that is too long is dropped whole: a cut would remove just the part that is trained.

    Changes to the rows that are kept are counted in `changed` or, without it, in `dropped`. `left_out` gains the
    reason for each dropped row, by its place.
    """
    if changed is None:
        changed = dropped

    def drop(place: int, reason: str) -> None:
        dropped[reason] += 1
        if left_out is not None:
            left_out[place] = reason

    for place, item in enumerate(items):
        notes: Counter[str] = Counter()
        try:
            rows = _rows(item, template, notes)
        except TemplateRefusal as refusal:
            drop(place, f"skipped: refused by the chat template ({refusal.reason[:120]})")
            continue
        if not rows:
            drop(place, "nothing_to_train")
        elif max(len(row.ids) for row in rows) > max_length:
            drop(place, "too_long")
        else:
            changed.update(notes)
            conversation = item if isinstance(item, Conversation) else item.prompt
            # Without a named task, rows that open alike are the ones worth packing together.
            opening = next((message.content for message in conversation.messages if message.role == "user"), "")
            sequences: Iterable[Tokens] = map(tokens_of, rows)
            if reflection_weight != 1 and isinstance(item, Conversation):
                sequences = (_weighted(row, reflection_weight) for row in rows)
            yield Example(tuple(sequences), conversation.group or opening, place)


def resized(examples: Sequence[Example], count: int, seed: int) -> list[Example]:
    """Return exactly `count` rows: whole passes over them, then a part of one. A repeat goes into another step."""
    (order,) = plan_steps(examples, len(examples), seed, -1)
    rows = order[:count]
    for index in range(len(order), count):
        again, place = divmod(index, len(order))
        rows.append(replace(order[place], group=f"{order[place].group} again {again}"))
    return rows


def plan_steps(examples: Sequence[Example], rows: float | None, seed: int, epoch: int) -> list[list[Example]]:
    """Split an epoch into optimiser steps, of equal size and at most `rows` each. A task's rows stay side by side.

    Without `rows`, a step takes whole tasks, so that their shared prefixes are computed once.
    """
    groups: dict[str, list[Example]] = {}
    for example in shuffled(examples, seed, "rows", epoch):
        groups.setdefault(example.group, []).append(example)
    tasks = [groups[name] for name in shuffled(sorted(groups), seed, "groups", epoch)]
    if rows:
        return _even_parts(list(chain(*tasks)), rows)
    # A small set needs many steps to be learned at all, and a large one gains from steadier gradients.
    parts = [part for task in tasks for part in _even_parts(task, _MOST_ROWS_OF_A_TASK)]
    steps = [list(chain(*step)) for step in _even_parts(parts, math.ceil(math.sqrt(len(parts)) / 8))]
    return shuffled(steps, seed, "steps", epoch)


def _even_parts(items: list[T], most: float) -> list[list[T]]:
    count = math.ceil(round(len(items) / most, 6))
    return [items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count)]
