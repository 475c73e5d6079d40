"""One list of messages in any trainer's spelling, to `Message`s whose `loss` can be trusted."""

import math
import re
from collections import Counter
from typing import Any

from agentr.chat.calls import call_of
from agentr.chat.messages import Call, Message
from agentr.files import storable

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "tool"),
}
_SWITCHES = ("loss", "train", "training", "output_with_loss")
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
_FLAG_LIKE = re.compile(r"mask|loss|(?<![a-z])train")  # ignoring another tool's flag could train a mistake
_WORDS = {"true": 1.0, "false": 0.0}


class BadRow(Exception):
    """The row is wrong, and reading stops. The caller adds its file and line."""


class SkippedRow(Exception):
    """The row is sound but of no use here. The message is the reason under which it is counted."""


def fields_of(value: Any, what: str) -> dict[str, Any]:
    """An object's fields under lower-case names. Null counts as absent, since Parquet fills gaps with it."""
    if not isinstance(value, dict):
        raise BadRow(f"{what} must be an object, not {shown(value)}")
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def shown(value: Any) -> str:
    return {list: "a list", dict: "an object", type(None): "null"}.get(type(value)) or ascii(value)[:60]


def weight_of(value: Any, key: str) -> float:
    """A flag as a number. One that cannot be read is an error, never a default."""
    try:
        weight = float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise BadRow(f"{key} must be true, false, 1 or 0, not {shown(value)}")
    return weight


def has_flag(turn: dict[str, Any]) -> bool:
    return any(key in turn for key in _SWITCHES + _WEIGHTS)


def turns_of(value: Any, key: str, role: str | None = None) -> list[dict[str, Any]]:
    """A column's messages as fields, with a known `role` and a text `content`. Bare text takes `role`."""
    if role is not None and isinstance(value, str | dict):
        value = [{"role": role, "content": value} if isinstance(value, str) else value]
    if not isinstance(value, list):
        raise BadRow(f"{key} must be a list of messages, not {shown(value)}")
    return [_turn(item, f"message {number} of {key}") for number, item in enumerate(value, 1)]


def _turn(value: Any, what: str) -> dict[str, Any]:
    turn = fields_of(value, what)
    speaker = turn.get("role", turn.get("from"))
    role = _ROLES.get(speaker.strip().lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRow(f"the role of {what} is {shown(speaker)}. Use system, user or assistant")
    turn["tool_calls"] = tuple(map(_call, turn.get("tool_calls", ())))
    if turn["tool_calls"]:
        turn.setdefault("content", "")
    if role == "assistant" and not has_flag(turn) and (unknown := next(filter(_FLAG_LIKE.search, turn), None)):
        raise BadRow(f"{what} has {shown(unknown)}, which looks like a mask. Flag turns with loss: true or false")
    if turn.get("train_detail"):
        raise BadRow(f"{what} masks part of a turn with train_detail. Flag whole turns with loss")
    return turn | {"role": role, "content": storable(_text(turn.get("content", turn.get("value")), what))}


def _call(value: Any) -> Call:
    fields = fields_of(value, "a call")
    call = call_of(fields.get("function"))
    if isinstance(call, str):
        raise SkippedRow("call that cannot be read")
    return Call(call.name, call.arguments, fields.get("id", ""))


def _message(turn: dict[str, Any], loss: bool) -> Message:
    reasoning, answers = turn.get("reasoning_content", ""), turn.get("tool_call_id", "")
    reflection = turn.get("reflection") is True
    return Message(turn["role"], turn["content"], loss, reasoning, turn["tool_calls"], answers, reflection)


def _text(content: Any, what: str) -> str:
    if isinstance(content, list):
        parts = [fields_of(part, f"a part of {what}") for part in content]
        if any(part.get("type", "text") != "text" for part in parts):
            raise SkippedRow("content that is not text")
        if any(has_flag(part) for part in parts):
            raise BadRow(f"{what} flags a part of its content. Flag whole turns with loss")
        texts: list[Any] = [part.get("text", part.get("value")) for part in parts]
    else:
        texts = [content]
    for text in texts:
        if not isinstance(text, str):
            raise BadRow(f"the content of {what} must be text, not {shown(text)}")
    return "".join(texts)


def masked(turns: list[dict[str, Any]], notes: Counter[str], *, opt_in: bool = False) -> list[Message]:
    """Decide each turn's loss. Any flag that says no wins.

    Trainers disagree on a turn with no flag. It is trained unless the row switches other turns on, which shows that
    its writer lists what to train; with `opt_in`, any flag shows that. Weights default to 1 everywhere.
    """
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    switches = [weight_of(turn[key], key) for turn in replies for key in _SWITCHES if key in turn]
    default = not (switches if opt_in else any(switches))
    messages = []
    for turn in turns:
        weights = [weight_of(turn[key], key) for key in _SWITCHES + _WEIGHTS if key in turn]
        loss = turn["role"] == "assistant" and (all(weights) if weights else default)
        if turn["role"] != "assistant":
            notes["not trained: flagged turn that is not the assistant's"] += bool(weights) and all(weights)
        elif not weights and not default:
            notes["not trained: unflagged turn among flagged ones"] += 1
        elif loss and not (turn["content"].strip() or turn["tool_calls"]):
            notes["not trained: empty turn"] += 1
            loss = False
        elif loss and any(weight != 1 for weight in weights):
            notes["changed: weight taken as 1"] += 1
        messages.append(_message(turn, loss))
    return messages


def untrained(turns: list[dict[str, Any]]) -> list[Message]:
    return [_message(turn, False) for turn in turns]


def alternating(messages: list[Message], notes: Counter[str], *, tools: bool) -> list[Message]:
    """What chat templates expect: a system message at most, then user and assistant in turn.

    After a list of tools, their results keep their own role.
    """
    runs: list[list[Message]] = []
    for message in messages:
        started = bool(runs) and runs[-1][0].role != "system"
        if (message.role == "tool" and not ((tools or message.tool_call_id) and started)) or (
            message.role == "system" and started
        ):
            notes[f"changed: {message.role} turn given to the user"] += 1
            message = message._replace(role="user")
        if message.role == "assistant" and not started:
            notes["cut: assistant turn before any user turn"] += 1
        elif message.role == "tool" or message.tool_calls:
            runs.append([message])
        elif runs and (runs[-1][0].role, runs[-1][0].loss) == (message.role, message.loss):
            notes["changed: two turns of one role joined"] += 1
            runs[-1].append(message)
        else:  # replies whose flags differ stay apart: joined, one of them would get the wrong loss
            runs.append([message])
    return [run[0]._replace(content="\n\n".join(message.content for message in run)) for run in runs]
