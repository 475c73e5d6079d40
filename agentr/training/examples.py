"""Conversations and preference pairs as token sequences with exact masks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agentr.chat.template import ChatTemplate, Row
from agentr.readers.conversations import Conversation, PreferenceRow
from agentr.seeds import shuffled


class Tokens(NamedTuple):
    ids: NDArray[np.int32]
    trained: NDArray[np.int64]  # the places whose prediction carries loss


@dataclass(frozen=True, eq=False)
class Example:
    """One row of a dataset: a conversation's sequences, or a pair's chosen and rejected one."""

    sequences: tuple[Tokens, ...]
    group: str = ""

    @property
    def trained_tokens(self) -> int:
        return sum(len(sequence.trained) for sequence in self.sequences)


def tokens_of(row: Row) -> Tokens:
    return Tokens(np.array(row.ids, dtype=np.int32), np.flatnonzero(row.trained))


def _rows(item: Conversation | PreferenceRow, template: ChatTemplate) -> list[Row]:
    if isinstance(item, Conversation):
        return template.rows(item.messages)
    turns = (template.turn(item.prompt, reply) for reply in (item.chosen, item.rejected))
    return [Row(prompt + reply, [False] * len(prompt) + [True] * len(reply)) for prompt, reply in turns]


def tokenise(
    items: Iterable[Conversation | PreferenceRow], template: ChatTemplate, max_length: int, dropped: Counter[str]
) -> Iterator[Example]:
    """A row that is too long is dropped whole: cutting it would remove just the part that is trained."""
    for item in items:
        rows = _rows(item, template)
        if not rows:
            dropped["nothing_to_train"] += 1
        elif max(len(row.ids) for row in rows) > max_length:
            dropped["too_long"] += 1
        else:
            # Without a named task, rows that open alike are the ones worth packing together.
            messages = item.messages if isinstance(item, Conversation) else item.prompt
            opening = next((message.content for message in messages if message.role == "user"), "")
            yield Example(tuple(map(tokens_of, rows)), item.group or opening)


def plan_steps(examples: Sequence[Example], rows: int, seed: int, epoch: int) -> list[list[Example]]:
    """An epoch's optimiser steps, of equal size and at most `rows` each. A task's rows stay side by side."""
    groups: dict[str, list[Example]] = {}
    for example in shuffled(examples, seed, "rows", epoch):
        groups.setdefault(example.group, []).append(example)
    order = [example for name in shuffled(sorted(groups), seed, "groups", epoch) for example in groups[name]]
    count = -(-len(order) // rows)
    return [order[len(order) * step // count : len(order) * (step + 1) // count] for step in range(count)]
