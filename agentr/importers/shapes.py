"""Where each kind of row keeps its messages. docs/data.md lists the shapes."""

from typing import Any, NamedTuple

from agentr.importers.fields import (
    BadRow,
    Fields,
    decoded,
    fields_of,
    first_key,
    first_value,
    shown,
    shown_keys,
    weight_of,
)
from agentr.importers.masks import is_flagged
from agentr.importers.messages import items_of

LISTS = ("revise_log", "messages", "conversations", "conversation", "traj", "trajectory", "contents", "chat")
_PROMPTS = ("prompt", "instruction", "query", "input")
REPLIES = ("completion", "response", "output", "choices")
_SIDES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
    ("preferred_output", "non_preferred_output"),
)
_ORIGIN = {"id", "kind", "iteration"}


class Column(NamedTuple):
    """Messages that are still in their dialect, and the name that an error should give them."""

    key: str
    items: list[Any]
    is_prompt: bool = False  # nothing in it is trained


def flattened(value: Any) -> Fields:
    """Return a row's fields, with those of a logged request among them."""
    if isinstance(value, list):
        value = {"messages": value}
    row = fields_of(value, "a row")
    for key in ("request", "input"):
        request = row.get(key)
        if isinstance(request, dict) and not first_key(row, LISTS):
            inner = fields_of(request, key)
            prompt = first_key(inner, (*LISTS, "input"))
            if prompt:
                others = {name: item for name, item in (row | inner).items() if name not in (key, prompt)}
                return others | {"prompt": inner[prompt]}
    return row


def is_exported(row: Fields) -> bool:
    """Whether `agentr export` wrote this row. Its columns say so, wherever the file now lies."""
    if row.get("kind") == "general":
        return "id" in row
    return row.keys() >= _ORIGIN | {"env", "task"}


def conversation_columns(row: Fields) -> list[Column]:
    listed = first_key(row, LISTS)
    if "prompt" in row and "completion" in row:
        listed = None
    if listed is None:
        if "query" in row and "answers" in row and "tools" in row:  # xLAM
            return [*prompt_columns(row), Column("answers", [{"role": "tool_call", "content": row["answers"]}])]
        reply = first_key(row, REPLIES)
        if reply is None or not first_key(row, _PROMPTS):
            raise unknown_shape(row, "messages, conversations, traj, prompt and completion, or instruction and output")
        return [*prompt_columns(row), _reply(row, reply)]
    items = items_of(row[listed], listed)
    if listed == "conversation":
        items = _from_xtuner(items)
    if listed == "conversations" and is_exported(row) and not is_flagged(row, items):
        # Our ShareGPT export has a row for each trained turn. LLaMA-Factory masks the rest by a setting, not by flags.
        return [Column(listed, items[:-1], is_prompt=True), Column(listed, items[-1:])]
    reply = first_key(row, ("choices", "response", "completion"))
    if reply and row[reply] and _awaits_reply(items):  # a log of one request and its answer
        return [Column(listed, items), _reply(row, reply)]
    return [Column(listed, items)]


def _awaits_reply(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[-1], dict) and items[-1].get("role") in ("user", "tool")


def prompt_columns(row: Fields) -> list[Column]:
    """What comes before the reply, in a row that keeps the two apart."""
    key = first_key(row, ("prompt", *LISTS, *_PROMPTS, "question"))
    if key is None:
        raise BadRow("the row has no prompt. Add one, or give chosen and rejected as whole conversations")
    prompt = row[key]
    if key == "instruction":  # Alpaca, and Dolly
        texts = (prompt, first_value(row, "input", "context"))
        if any(isinstance(text, list | dict) for text in texts):
            raise BadRow("instruction and input must be text")
        prompt = "\n".join(str(text) for text in texts if text not in (None, ""))
    column = Column(key, items_of(prompt, key, "user"), is_prompt=True)
    if key in LISTS or "completion" in row:
        return [column]
    return [*_history(row), column]


def _history(row: Fields) -> list[Column]:
    """Earlier rounds. LLaMA-Factory and ms-swift, whose column this is, train their replies too."""
    items: list[Any] = []
    for item in items_of(row.get("history") or [], "history"):
        if isinstance(item, list | tuple) and len(item) == 2:
            items += ({"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]})
        else:
            items.append(item)
    return [Column("history", items)] if items else []


def _reply(row: Fields, key: str) -> Column:
    return Column(key, _logged_reply(row[key]) or items_of(row[key], key, "assistant"))


def _logged_reply(value: Any) -> list[Any]:
    """The messages in the body of a provider's answer, or none if `value` is no such thing."""
    choices = value
    if isinstance(value, dict):
        if isinstance(value.get("output"), list):
            return list(value["output"])
        if "role" in value:
            return [value]
        choices = value.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict) and "message" in choices[0]:
        return [choices[0]["message"]]
    return []


def _from_xtuner(rounds: list[Any]) -> list[Any]:
    """XTuner's rounds as messages. Other datasets keep plain messages under the same name."""
    messages = []
    for number, value in enumerate(rounds, 1):
        item = fields_of(decoded(value), f"item {number} of conversation")
        if "output" not in item or "type" in item:
            messages.append(item)
            continue
        if item.get("system"):
            messages.append({"role": "system", "content": item["system"]})
        messages.append({"role": "user", "content": item.get("input")})
        # A round with no flag is trained, whatever the other rounds say.
        loss = weight_of(item.get("output_with_loss", True), "output_with_loss")
        messages.append(item | {"role": "assistant", "content": item["output"], "output_with_loss": loss})
    return messages


def side_keys(row: Fields) -> tuple[str, str] | None:
    """The columns of a pair's better and worse side, if the row has both."""
    return next((keys for keys in _SIDES if row.keys() >= set(keys)), None)


def system_column(row: Fields) -> Column | None:
    keys = ["system", "system_prompt", "systeminstruction", "system_instruction"]
    if not first_key(row, LISTS):
        keys.append("instructions")  # as the Responses API calls it; beside a list of messages it may be anything
    system = first_value(row, *keys)
    if system is None:
        return None
    return Column("system", items_of(system, "system", "system"), is_prompt=True)


def unknown_shape(row: Fields, expected: str) -> BadRow:
    if "input_ids" in row:
        return BadRow("the row holds token ids, which suit one tokenizer only. Export with --format messages")
    if "role" in row:
        return BadRow(f'the row is one message, of the role {shown(row["role"])}. Write {{"messages": [...]}}')
    return BadRow(f"expected {expected}, but the row has {shown_keys(row)}. docs/data.md lists the shapes")
