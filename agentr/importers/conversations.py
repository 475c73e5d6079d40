"""Conversations and preference pairs, from any source and in any dialect.

A row is left out, and counted, if it has:

- a `reward` below `train.min_reward` or, by default, of 0 or less;
- `success` or `resolved` false, or a `reward` that is no number, unless `train.min_reward` is negative;
- `label` or `kto_tag` false;
- images, video or audio, or a tool that the provider ran itself, such as `web_search`;
- a call that cannot be read, a call without a result before the last trained turn, or a result that answers none of its
  turn's calls;
- nothing to train, more tokens than `train.max_length`, or messages that the chat template refuses.

Untidy rows are mended, and each change is counted:

- Assistant turns before the first user turn are cut, and so are turns after the last trained one.
- Two turns of one role are joined by a blank line, unless they are replies whose flags differ.
- A result inside a reply becomes a user turn, so that it is seen and not trained. It is an `Observation:` after an
  `Action:`, or is in tags, such as `<information>` after `</search>`.
- A later system message becomes a user turn too, and so does a result that follows no call in a row without `tools`.
- An empty assistant turn is not trained.

A preference pair is the first two assistant replies that differ: turns that both sides share join the prompt, and later
turns are cut. A row whose sides are equal, or first differ on a user turn, is skipped.

Rows of token ids are refused.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

from agentr.chat.messages import Conversation, Message, PreferencePair, Schema
from agentr.chat.text_protocol import spelled_out
from agentr.dialects.base import Refusal
from agentr.dialects.openai_common import read_template
from agentr.errors import UsageError
from agentr.files import sanitize
from agentr.importers import shapes
from agentr.importers.counts import ReadCounts
from agentr.importers.fields import BadRow, Fields, SkippedRow, decoded, fields_of, first_key, first_value, number_of
from agentr.importers.inline import with_bare_results, with_structured_calls, without_inline_observations
from agentr.importers.masks import masked, row_flags, untrained
from agentr.importers.messages import NOT_TEXT, items_of, read_messages
from agentr.importers.ordering import alternating, with_results_matched
from agentr.importers.padding import without_copied_padding
from agentr.importers.shapes import Column
from agentr.importers.sources import source_rows
from agentr.importers.tools import tools_of

_TASK_KEYS = ("task", "task_id", "task_num", "item_id", "instance_id")
VERDICT_KEYS = ("label", "kto_tag")  # unpaired preference data marks a bad reply on the row
SUCCESS_KEYS = ("success", "resolved")
_SWIFT_REJECTED = ("rejected_response", "rejected_messages")
_MEDIA_FILE = re.compile(r"^data:|\.(?:png|jpe?g|gif|webp|bmp|tiff?|mp[34]|wav|flac|ogg|avi|mov|webm)$", re.IGNORECASE)

T = TypeVar("T")


class _Protocol(Enum):
    """How a system message tells the model to write its calls."""

    TAGS = auto()  # <tool_call>
    REACT = auto()  # Action Input


def read_conversations(source: str, counts: ReadCounts, min_reward: float | None = None) -> Iterator[Conversation]:
    """Stream a file, a folder or a Hub dataset. `counts` gains whatever is skipped, cut or changed, by reason.

    `min_reward` is the setting `train.min_reward`.
    """
    return read_each(source, counts, partial(_conversation, min_reward=min_reward))


def read_preferences(source: str, counts: ReadCounts) -> Iterator[PreferencePair]:
    """Stream pairs of single replies to one prompt. `counts` is as in `read_conversations`."""
    return read_each(source, counts, _preference)


def read_each(source: str, counts: ReadCounts, convert: Callable[[Fields, Counter[str]], T]) -> Iterator[T]:
    """Convert each row of a source. What `convert` notes about a row is counted only if the row is kept."""
    for place, value in source_rows(source, counts.files):
        notes: Counter[str] = Counter()
        try:
            result = convert(prepared(shapes.flattened(value), notes), notes)
        except BadRow as problem:
            raise UsageError(f"{place}: {problem}.") from None
        except SkippedRow as reason:
            counts.rows[str(reason)] += 1
        else:
            counts.changed.update(+notes)
            yield result


def prepared(row: Fields, notes: Counter[str]) -> Fields:
    """Skip a row that has media, and take Arrow's padding out of any other."""
    if _has_media(row):
        raise SkippedRow(NOT_TEXT)
    return without_copied_padding(row, notes)


def _conversation(row: Fields, notes: Counter[str], min_reward: float | None) -> Conversation:
    if shapes.side_keys(row):
        raise SkippedRow("preference row")
    _require_success(row, min_reward)  # first, since a run that crashed may have logged no messages
    return through_last_trained(whole_conversation(row, notes), notes)


def whole_conversation(row: Fields, notes: Counter[str]) -> Conversation:
    """Read every message of a row. Its calls still have the file's ids."""
    columns = shapes.conversation_columns(row)
    whole = _assembled(row, columns, _with_losses(row, columns, notes), notes)
    messages = list(whole.messages)
    for index, message in enumerate(messages):
        if message.loss and not (message.content.strip() or message.tool_calls):
            notes["not trained: empty turn"] += 1
            messages[index] = message._replace(loss=False)
    return replace(whole, messages=tuple(messages))


def through_last_trained(whole: Conversation, notes: Counter[str]) -> Conversation:
    """Cut a conversation after its last trained reply, number its calls, and match them with their results."""
    messages = list(whole.messages)
    if not any(message.loss for message in messages):
        raise SkippedRow("nothing to train")
    while not messages[-1].loss:
        is_reply = messages.pop().role == "assistant"
        notes["cut: trailing untrained turn" if is_reply else "cut: trailing observation"] += 1
    return replace(whole, messages=tuple(with_results_matched(messages, notes)))


def _require_success(row: Fields, min_reward: float | None) -> None:
    if any(number_of(row.get(key)) == 0 for key in VERDICT_KEYS):
        raise SkippedRow("row labelled as bad")
    keeps_failures = min_reward is not None and min_reward < 0
    if not keeps_failures and any(number_of(row.get(key)) == 0 for key in SUCCESS_KEYS):
        raise SkippedRow("failed episode (a negative train.min_reward keeps it)")
    if row.get("reward", "") == "":
        return
    reward = number_of(row["reward"])
    if math.isnan(reward) and not keeps_failures:
        raise SkippedRow("reward that is not a number (a negative train.min_reward keeps it)")
    if min_reward is None and reward <= 0:
        raise SkippedRow("reward of 0 or less (see train.min_reward)")
    if min_reward is not None and reward < min_reward:
        raise SkippedRow("reward below train.min_reward")


def _has_media(row: Fields) -> bool:
    for key in ("image", "video", "audio"):
        several, one = decoded(row.get(f"{key}s")), row.get(key)
        if isinstance(several, list):
            several = any(several)
        if several or (isinstance(one, dict | list | bytes) and one):
            return True
        if isinstance(one, str) and _MEDIA_FILE.search(one):  # text may name other things, such as a container's image
            return True
    return False


def _with_losses(row: Fields, columns: list[Column], notes: Counter[str]) -> list[Message]:
    flags = row_flags(row, sum(len(column.items) for column in columns))
    messages: list[Message] = []
    for key, items, is_prompt in columns:
        entries, flags = read_messages(items, key, notes, flags), flags[len(items) :]
        replies = [entry for entry in entries if entry.message.role == "assistant"]
        is_revision = label_of(row.get("kind")) == "revision" or "low_log" in row
        if is_revision and len(columns) == 1 and len(replies) > 1 and not any(entry.flags for entry in replies):
            raise BadRow("this revision has no loss flags, so its mistake would be trained. Use a copy that has them")
        if is_prompt:
            messages += untrained(entries)
        else:
            messages += masked(entries, notes, opt_in=key == "revise_log")
    return messages


def _assembled(row: Fields, columns: list[Column], messages: list[Message], notes: Counter[str]) -> Conversation:
    """Add the row's system column and tools to its messages, and give calls and results the one shape."""
    system = shapes.system_column(row)
    if system and not (messages and messages[0].role == "system"):
        messages = _unflagged([system], notes) + messages
    first = next((item for column in columns for item in column.items), None)
    tools = tools_of(row)
    if not tools and isinstance(first, dict):
        tools = tools_of(fields_of(first, "a message"))
    if shapes.is_exported(row):  # its text is what was sampled, and stays as it is
        exported = Conversation(tuple(alternating(messages, notes, tools=bool(tools))), tools, _group(row))
        template = _template_of(row, first)
        return exported.with_template(template) if template else exported
    messages = without_inline_observations(messages, notes)
    protocol = _protocol_in_prompt(messages, tools)
    if protocol:
        notes["changed: tools not listed again, since the system message lists them"] += bool(tools)
        tools = ()
    if protocol is _Protocol.TAGS:
        messages = alternating(with_bare_results(messages, from_user=False), notes, tools=True)
        return spelled_out(Conversation(tuple(messages), (), _group(row)))
    if tools or any(message.role == "tool" for message in messages):
        messages = with_structured_calls(with_bare_results(messages, from_user=bool(tools)), tools, notes)
    return Conversation(tuple(alternating(messages, notes, tools=bool(tools))), tools, _group(row))


def _template_of(row: Fields, first: Any) -> str:
    """Read the chat template's arguments under which an exported row was sampled."""
    own = first.get("template") if isinstance(first, dict) else None
    try:
        return read_template(decoded(own or row.get("chat_template_kwargs")))
    except Refusal as refusal:
        raise BadRow(str(refusal).rstrip(".")) from None


def _protocol_in_prompt(messages: Sequence[Message], tools: Sequence[Schema]) -> _Protocol | None:
    """Find the form of calls that the system message asks for, if any. The replies must then stay in that form."""
    if not messages or messages[0].role != "system":
        return None
    system = messages[0].content
    names_tools = all(tool["function"]["name"] in system for tool in tools)
    if tools and not (names_tools and re.search("<tools>|[Pp]arameters", system)):
        return None
    if "<tool_call>" in system:
        return _Protocol.TAGS
    if "Action Input" in system and not any(message.tool_calls for message in messages):
        return _Protocol.REACT
    return None


def _unflagged(columns: list[Column], notes: Counter[str]) -> list[Message]:
    return [message for key, items, _ in columns for message in untrained(read_messages(items, key, notes))]


def _preference(row: Fields, notes: Counter[str]) -> PreferencePair:
    """Pair the first two replies that differ. What both sides share joins the prompt, and later turns are cut."""
    columns, prompt, better, worse = _sides(row, notes)
    # The flag marks the chosen replies, which keeps them apart from a prompt that ends in a reply.
    better = [message._replace(loss=message.role == "assistant") for message in better]
    whole = _assembled(row, columns, prompt + better, notes)
    chosen = [message._replace(loss=False) for message in whole.messages]
    rejected = _assembled(row, columns, prompt + worse, Counter()).messages
    pairs = enumerate(zip(map(_without_ids, chosen), map(_without_ids, rejected), strict=False))
    fork = next((index for index, (one, other) in pairs if one != other), None)
    if fork is None:
        raise SkippedRow("no differing reply")
    asked = fork > 0 and chosen[fork - 1].role in ("user", "tool")
    if not (asked and whole.messages[fork].loss and rejected[fork].role == "assistant"):
        raise SkippedRow("not two replies to one user turn")
    notes["cut: turns after the first differing reply"] += len(chosen) + len(rejected) - 2 * (fork + 1)
    *shared, reply = with_results_matched(chosen[: fork + 1], notes)
    other = with_results_matched(rejected[: fork + 1], Counter())[-1]
    return PreferencePair(replace(whole, messages=tuple(shared)), reply, other)


def _sides(row: Fields, notes: Counter[str]) -> tuple[list[Column], list[Message], list[Message], list[Message]]:
    """Split a row into the columns that open a pair, its prompt, its better side and its worse side."""
    keys = shapes.side_keys(row)
    if keys:
        sides = [Column(key, items_of(row[key], key, "assistant")) for key in keys]
        better, worse = (_unflagged([side], notes) for side in sides)
        if better and better[0].role != "assistant":  # each side is a whole conversation
            return sides, [], better, worse
        columns = shapes.prompt_columns(row)
        return columns, _unflagged(columns, notes), better, worse
    if first_key(row, ("chosen", "rejected")) or not first_key(row, (*shapes.LISTS, *shapes.REPLIES)):
        raise shapes.unknown_shape(row, "chosen and rejected")
    # ms-swift keeps the better side as a plain conversation.
    rejected = first_value(row, *_SWIFT_REJECTED)
    if rejected is None:
        raise SkippedRow("not a preference row")
    columns = shapes.conversation_columns(row)
    better = _unflagged(columns, notes)
    worse = _unflagged([Column("the rejected side", items_of(rejected, "the rejected side", "assistant"))], notes)
    if worse and worse[0].role != "assistant":
        return columns, [], better, worse
    asked = max((index + 1 for index, message in enumerate(better) if message.role != "assistant"), default=0)
    return columns, better[:asked], better[asked:], worse


def _without_ids(message: Message) -> Message:
    calls = tuple(replace(call, id="") for call in message.tool_calls)
    return message._replace(tool_calls=calls, tool_call_id="")


def label_of(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():  # as pandas writes a column with gaps
        value = int(value)
    return sanitize(str(value)) if isinstance(value, str | int) else ""


def env_and_task(row: Fields) -> tuple[str, str]:
    """Read the names of a row's environment and task. Either is empty if the row does not name it."""
    labels = (label_of(row.get(key)) for key in _TASK_KEYS)
    return label_of(row.get("env")), next(filter(None, labels), "")


def _group(row: Fields) -> str:
    env, task = env_and_task(row)
    return f"{env}/{task}" if env and task else task
