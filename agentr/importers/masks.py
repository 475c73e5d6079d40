"""Which messages of a row are trained, from the flags that different trainers use.

A null counts as no flag, and turns in a `prompt` are never trained. A row may instead have a `loss_mask` list, with one
flag for each message. Agent-R's own `sharegpt` export is recognised by its columns, and trains each row's last turn.

An assistant turn is not trained if any of its flags is false or 0. One without a flag is trained, unless its row
switches another turn on, or is a `revise_log` with any switch, whose opening acknowledgement has none. An XTuner round
without a flag is always trained.

These stop the command, since reading on could train a mistake:

- a flag with another value, such as `"maybe"` or `-1`;
- an unflagged turn with an unknown key that looks like a mask, such as `masked`;
- a mask on part of a turn, or a `loss_mask` list of the wrong length;
- a revision (`"kind": "revision"`, or a row with `low_log`) with several assistant turns and no flags.
"""

import re
from collections import Counter
from typing import Any, NamedTuple

from agentr.chat.messages import Message
from agentr.importers.fields import BadRow, Fields, decoded, fields_of, first_key, shown, weight_of

_ROW_MASKS = ("loss_mask", "loss_masks", "message_loss_mask")
_SWITCHES = ("loss", "train", "training", "output_with_loss", "loss_mask")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_FLAG_LIKE = re.compile(r"mask|loss|(?<![a-z])train")  # ignoring another tool's flag could train a mistake

Flags = dict[str, float]


class Flagged(NamedTuple):
    """A message whose `loss` is not decided yet, and the flags that its file gave it."""

    message: Message
    flags: Flags


def flags_of(fields: Fields) -> Flags:
    return {key: weight_of(fields[key], key) for key in _SWITCHES + _WEIGHTS if key in fields}


def is_flagged(row: Fields, items: list[Any]) -> bool:
    return bool(first_key(row, _ROW_MASKS)) or any(flags_of(fields_of(item, "a message")) for item in items)


def refuse_unknown_flags(fields: Fields, what: str) -> None:
    if fields.get("train_detail"):
        raise BadRow(f"{what} masks part of a turn with train_detail. Flag whole turns with loss")
    unknown = next(filter(_FLAG_LIKE.search, fields), None)
    if unknown and not flags_of(fields):
        raise BadRow(f"{what} has {shown(unknown)}, which looks like a mask. Flag turns with loss: true or false")


def row_flags(row: Fields, messages: int) -> list[Flags]:
    """Read the flags that a list on the row gives to each of its messages."""
    key = first_key(row, _ROW_MASKS)
    if key is None or row[key] == "":
        for name, value in row.items():
            is_flags = isinstance(value, list) and all(isinstance(item, int | float) for item in value)
            if is_flags and len(value) == messages > 0 and (_FLAG_LIKE.search(name) or name == "weights"):
                raise BadRow(f"the row has {shown(name)}, which looks like a mask. If it is one, name it loss_mask")
        return [{} for _ in range(messages)]
    mask = decoded(row[key])
    remedy = f"but the row has {messages} messages. Give a list with one flag for each"
    if not isinstance(mask, list):
        raise BadRow(f"{key} is {shown(mask)}, {remedy}")
    if len(mask) != messages:
        raise BadRow(f"{key} has {len(mask)} flags, {remedy}")
    return [{"row_mask": weight_of(flag, key)} for flag in mask]


def masked(entries: list[Flagged], notes: Counter[str], *, opt_in: bool = False) -> list[Message]:
    """Decide each message's loss. Any flag that says no wins.

    Trainers disagree on a turn with no flag. It is trained unless the row switches other turns on, which shows that
    its writer lists what to train; with `opt_in`, any switch shows that. Weights default to 1 everywhere.
    """
    replies = [flags for message, flags in entries if message.role == "assistant"]
    switches = [flags[key] for flags in replies for key in _SWITCHES if key in flags]
    default = not (any(switches) or (opt_in and switches))
    messages = []
    for message, flags in entries:
        wanted = all(flags.values()) if flags else default
        if message.role != "assistant":
            notes["not trained: flagged turn that is not the assistant's"] += bool(flags) and wanted
        elif not flags and not default:
            notes["not trained: unflagged turn among flagged ones"] += 1
        elif wanted and any(weight != 1 for weight in flags.values()):
            notes["changed: weight taken as 1"] += 1
        messages.append(message._replace(loss=wanted and message.role == "assistant"))
    return messages


def untrained(entries: list[Flagged]) -> list[Message]:
    return [entry.message for entry in entries]
