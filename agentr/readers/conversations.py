"""Conversations and preference pairs, from any source and in any row shape. docs/inputs.md lists them."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from agentr.chat.calls import json_or_text
from agentr.chat.messages import Conversation, Message, PreferencePair
from agentr.errors import UsageError
from agentr.files import storable
from agentr.readers.messages import (
    BadRow,
    SkippedRow,
    alternating,
    fields_of,
    has_flag,
    masked,
    shown,
    turns_of,
    untrained,
    weight_of,
)
from agentr.readers.sources import source_rows
from agentr.versions import FORMAT, current

_LISTS = ("revise_log", "messages", "conversations", "conversation")
_TASK_KEYS = ("task", "task_id", "task_num", "item_id")
_VERDICT_KEYS = ("label", "kto_tag")  # unpaired preference data marks a bad reply on the row

T = TypeVar("T")
Fields = dict[str, Any]


def read_conversations(source: str, counts: Counter[str]) -> Iterator[Conversation]:
    """Stream a file, a folder or a Hub dataset. `counts` gains whatever is skipped, cut or changed, by reason."""
    return _read(source, counts, _conversation)


def read_preferences(source: str, counts: Counter[str]) -> Iterator[PreferencePair]:
    """Stream pairs of single replies to one prompt. `counts` is as in `read_conversations`."""
    return _read(source, counts, _preference)


def _read(source: str, counts: Counter[str], convert: Callable[[Fields, Counter[str]], T]) -> Iterator[T]:
    for (place, value), exported in source_rows(source, counts):
        notes: Counter[str] = Counter()
        try:
            row = fields_of(value, "a row")
            if isinstance(version := row.get("format"), int | float) and version > FORMAT:
                raise BadRow(f"the row has format {version}, and this Agent-R reads up to {FORMAT}. Upgrade it")
            row = current(row, place) if row.get("format") == 1 else row
            result = convert(_from_export(row) if exported else row, notes)
        except BadRow as problem:
            raise UsageError(f"{place}: {problem}.") from None
        except SkippedRow as reason:
            counts[f"skipped: {reason}"] += 1
        else:
            counts.update(+notes)
            yield result


def _from_export(row: Fields) -> Fields:
    """Our ShareGPT export trains each row's last turn only, by a setting of LLaMA-Factory's and not by flags."""
    turns = row.get("conversations")
    return {"prompt": turns[:-1], "completion": turns[-1:]} | row if isinstance(turns, list) else row


def _conversation(row: Fields, notes: Counter[str]) -> Conversation:
    if "chosen" in row and "rejected" in row:
        raise SkippedRow("preference row")
    if any(isinstance(row.get(key), int | float) and row[key] == 0 for key in _VERDICT_KEYS):
        raise SkippedRow("row labelled as bad")
    if "completion" in row and "prompt" in row:
        messages = untrained(turns_of(row["prompt"], "prompt", "user"))
        messages += masked(turns_of(row["completion"], "completion", "assistant"), notes)
    else:
        messages = _listed(row, notes)
    messages = alternating([*_system(row, messages), *messages], notes, tools=bool(_tools(row)))
    if not any(message.loss for message in messages):
        raise SkippedRow("nothing to train")
    while not messages[-1].loss:
        notes[
            "cut: trailing observation" if messages.pop().role != "assistant" else "cut: trailing untrained turn"
        ] += 1
    return Conversation(tuple(messages), _tools(row), _group(row))


def _listed(row: Fields, notes: Counter[str]) -> list[Message]:
    key = next((key for key in _LISTS if key in row), None)
    if key is None:
        raise _unknown_shape(row, "messages, conversations, conversation, revise_log, or prompt and completion")
    turns = turns_of(_from_xtuner(row[key]) if key == "conversation" else row[key], key)
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    revision = _label(row.get("kind")) == "revision" or "low_log" in row
    if revision and len(replies) > 1 and not any(map(has_flag, replies)):
        raise BadRow("this revision has no loss flags, so its mistake would be trained. Use a copy that has them")
    return masked(turns, notes, opt_in=key == "revise_log")


def _from_xtuner(rounds: Any) -> Any:
    """XTuner's rounds as messages. Other datasets keep plain messages under the same name."""
    if not isinstance(rounds, list):
        return rounds
    messages = []
    for number, value in enumerate(rounds, 1):
        item = fields_of(value, f"item {number} of conversation")
        if "output" not in item:
            messages.append(item)
            continue
        if item.get("system"):
            messages.append({"role": "system", "content": item["system"]})
        messages.append({"role": "user", "content": item.get("input")})
        # A round with no flag is trained, whatever the other rounds say.
        loss = weight_of(item.get("output_with_loss", True), "output_with_loss")
        messages.append(item | {"role": "assistant", "content": item["output"], "output_with_loss": loss})
    return messages


def _preference(row: Fields, notes: Counter[str]) -> PreferencePair:
    if "chosen" not in row or "rejected" not in row:
        if "chosen" not in row and "rejected" not in row and any(key in row for key in (*_LISTS, "completion")):
            raise SkippedRow("not a preference row")
        raise _unknown_shape(row, "chosen and rejected")
    chosen, rejected = (untrained(turns_of(row[key], key, "assistant")) for key in ("chosen", "rejected"))
    prompt: list[Message] = []
    if not chosen or chosen[0].role == "assistant":  # else each side is a whole conversation, prompt included
        key = next((key for key in ("prompt", *_LISTS) if key in row), None)
        if key is None:
            raise BadRow("the row has no prompt. Add one, or give chosen and rejected as whole conversations")
        prompt = untrained(turns_of(row[key], key, "user"))
    pairs = enumerate(zip(chosen, rejected, strict=False))
    fork = next((index for index, (better, worse) in pairs if better != worse), None)
    if fork is None:
        raise SkippedRow("no differing reply")
    prompt += chosen[:fork]
    prompt = alternating([*_system(row, prompt), *prompt], notes, tools=bool(_tools(row)))
    if (
        not prompt
        or prompt[-1].role not in ("user", "tool")
        or {chosen[fork].role, rejected[fork].role} != {"assistant"}
    ):
        raise SkippedRow("not two replies to one user turn")
    notes["cut: turns after the first differing reply"] += len(chosen) + len(rejected) - 2 * (fork + 1)
    return PreferencePair(Conversation(tuple(prompt), _tools(row), _group(row)), chosen[fork], rejected[fork])


def _unknown_shape(row: Fields, expected: str) -> BadRow:
    if "input_ids" in row:
        return BadRow("the row holds token ids, which suit one tokenizer only. Export with --format messages")
    return BadRow(f"expected {expected}, but the row has {', '.join(map(shown, list(row)[:8])) or 'no fields'}")


def _tools(row: Fields) -> tuple[Any, ...]:
    listed = json_or_text(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
    return tuple(listed) if isinstance(listed, list) else ()


def _system(row: Fields, messages: list[Message]) -> list[Message]:
    """ShareGPT keeps the system message in a column of its own."""
    if not row.get("system") or (messages and messages[0].role == "system"):
        return []
    return untrained(turns_of(row["system"], "system", "system"))


def _label(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        value = int(value)
    return storable(str(value)) if isinstance(value, str | int) else ""


def _group(row: Fields) -> str:
    task = next((label for key in _TASK_KEYS if (label := _label(row.get(key)))), "")
    env = _label(row.get("env"))
    return f"{env}/{task}" if env and task else task
