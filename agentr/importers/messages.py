"""One message of a file as `Message`s. `agentr.dialects` reads OpenAI's and Anthropic's; others are respelled:

- OpenAI chat, as older logs have it: a call is `function_call`; results are the role `function`.
- Gemini: calls are `functionCall` parts; results are `functionResponse` parts.
- LangChain, from `messages_to_dict`, `dumpd` or `model_dump`: calls are an `ai` message's `tool_calls`; results are
  `tool` messages.
- LLaMA-Factory, ms-swift: calls are the role `function_call` or `tool_call`, or a `tool_call` part; results are the
  role `observation` or `tool_response`.
- Hermes, Qwen, GLM: calls are `<tool_call>` blocks in the text; results are the role `tool`, with or without
  `<tool_response>` tags.

Reasoning is read from `reasoning_content`, `reasoning` or `thinking`, as a field or as a part. Where the template has
no place for it, it is left out and counted.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from agentr.chat.calls import to_json
from agentr.chat.messages import Call, Message
from agentr.chat.replies import split_reasoning
from agentr.dialects.anthropic import is_block, read_block
from agentr.dialects.base import Refusal
from agentr.dialects.openai_chat import read_calls, read_message
from agentr.dialects.openai_common import TEXT_PARTS
from agentr.dialects.openai_responses import is_item, read_item
from agentr.files import sanitize
from agentr.importers.fields import (
    BadRow,
    Fields,
    SkippedRow,
    decoded,
    fields_of,
    first_key,
    first_value,
    json_value,
    number_of,
    shown,
    shown_keys,
)
from agentr.importers.masks import Flagged, Flags, flags_of, refuse_unknown_flags
from agentr.importers.tools import UNREADABLE_CALL, calls_of, trainable

NOT_TEXT = "content that is not text"
_HIDDEN_REASONING = "cut: reasoning that the provider encrypted"
_CALLERS = ("function_call", "tool_call", "tool_calls")  # as a role: the content is the call
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys((*_CALLERS, "reasoning"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function_call_output"), "tool"),
}
_PLAIN_KEYS = frozenset(("role", "content", "tool_calls", "tool_call_id", "name"))
_CONTENT_KEYS = ("content", "value", "text", "parts", "output", "refusal")
_REASONING_PARTS = ("reasoning", "thinking", "reasoning_text", "summary_text")
_CALL_PARTS = ("tool_call", "tool_use", "function_call", "functioncall")
_RESULT_PARTS = ("tool_result", "tool_response", "function_response", "functionresponse", "tool_call_response")
_MEDIA_KEYS = ("source", "data", "image_url", "value", "file_id")
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "input_file")


def items_of(value: Any, key: str, role: str | None = None) -> list[Any]:
    """List a column's messages as the file has them. Where the column implies a `role`, it may be bare text."""
    listed = decoded(value)
    if role is None:
        if not isinstance(listed, list):
            raise BadRow(f"{key} must be a list of messages, not {shown(value)}")
        return listed
    # Text that only looks like JSON, such as a reply that is a JSON object, stays text.
    if isinstance(value, str | int | float) and not (isinstance(listed, list) and _all_have_roles(listed)):
        return [{"role": role, "content": str(value)}]
    items = listed if isinstance(listed, list) else [listed]
    if role == "system" and isinstance(value, dict):
        return [value | {"role": role}]
    if role == "system" and not _all_have_roles(items):  # Anthropic's blocks
        return [{"role": role, "content": value}]
    return items


def plain_text(content: Any) -> str:
    """Return the text of a content, and pass over its other parts."""
    if isinstance(content, list):
        return "".join(_content(part) for part in content if _is_text_part(part))
    return content if isinstance(content, str) else ""


def _all_have_roles(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, dict) and _speaker(fields_of(item, "")) in _ROLES for item in items)


def read_messages(items: list[Any], key: str, notes: Counter[str], row_flags: Sequence[Flags] = ()) -> list[Flagged]:
    """Read messages with their flags. A result's `tool_call_id` is the file's id, or else its tool's name."""
    entries: list[Flagged] = []
    for index, item in enumerate(items):
        if not (row_flags and row_flags[index]) and (plain := _plain(item)):
            entries.append(Flagged(plain, {}))
            continue
        what = f"message {index + 1} of {key}"
        fields = _unwrapped(decoded(item), what)
        speaker = _speaker(fields)
        role = _role(fields, speaker, what)
        flags = flags_of(fields)
        if row_flags:
            flags |= row_flags[index]
        if role == "assistant":
            refuse_unknown_flags(fields, what)
        if speaker in _CALLERS and not flags and entries and entries[-1].message.role == "assistant":
            flags = entries[-1].flags  # the call belongs to the turn that it follows
        if first_value(fields, "images", "audio", "videos"):
            raise SkippedRow(NOT_TEXT)
        if is_item(fields):
            messages = [_responses_item(fields, what, notes)]
        elif role == "tool" and not _holds_results(_content(fields)):
            messages = [_result(fields, what)]
        else:
            messages = _spoken(fields, speaker, what, notes)
        entries += (Flagged(message, flags) for message in messages)
    return entries


def _plain(item: Any) -> Message | None:
    """Read a message that is just as OpenAI's API has it, as most are. Any other needs the slower search for fields."""
    if type(item) is not dict or not all(key in _PLAIN_KEYS or value is None for key, value in item.items()):
        return None
    role, content, calls = item.get("role"), item.get("content"), item.get("tool_calls")
    if role == "assistant" and (content is None or type(content) is str):
        if not calls:
            return Message(role, sanitize(content or ""))
        try:
            if all(type(call["function"]["arguments"]) is str and "call_id" not in call for call in calls):
                read = read_calls(item)
                return Message(role, sanitize(content or ""), tool_calls=read) if all(c.name for c in read) else None
        except (Refusal, KeyError, TypeError):
            return None
    elif type(content) is str and role in ("system", "user"):
        return Message(role, sanitize(content))
    elif type(content) is str and role == "tool":
        return Message(role, sanitize(content), tool_call_id=str(item.get("tool_call_id") or item.get("name") or ""))
    return None


def _unwrapped(item: Any, what: str) -> Fields:
    """Return a message's fields. LangChain writes one as a pair, or nests them under `data` or `kwargs`."""
    if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str):
        item = {"role": item[0], "content": item[1]}
    fields = fields_of(item, what)
    if "lc" in fields and isinstance(fields.get("id"), list) and fields["id"]:
        fields = fields | {"type": fields["id"][-1], "data": fields.get("kwargs")}
    if "type" in fields and isinstance(fields.get("data"), dict):
        fields = fields | fields_of(fields["data"], what)
    extra = fields.get("additional_kwargs")
    if isinstance(extra, dict):
        fields = fields | {key: value for key, value in fields_of(extra, what).items() if not fields.get(key)}
    return fields


def _speaker(fields: Fields) -> str:
    speaker = str(first_value(fields, "role", "from", "speaker", "type") or "")
    return speaker.strip().lower().replace("-", "_").removesuffix("chunk").removesuffix("message")


def _role(fields: Fields, speaker: str, what: str) -> str:
    if speaker in _ROLES:
        return _ROLES[speaker]
    if "type" in fields and speaker.endswith(("_call", "_call_output", "_tools")):  # such as web_search_call
        raise SkippedRow("call of a tool that is not a function")
    named = first_value(fields, "role", "from", "speaker", "type")
    if named:
        raise BadRow(f"the role of {what} is {shown(named)}. Use system, user, assistant or tool")
    raise BadRow(f"{what} has no role, only {shown_keys(fields)}. Use system, user, assistant or tool")


def _content(fields: Fields) -> Any:
    return next((fields[key] for key in _CONTENT_KEYS if key in fields), None)


def _holds_results(content: Any) -> bool:
    if not (isinstance(content, list) and content and isinstance(content[0], dict)):
        return False
    return content[0].get("type") in _RESULT_PARTS or "functionResponse" in content[0]


def _responses_item(fields: Fields, what: str, notes: Counter[str]) -> Message:
    respelled = {"arguments": decoded(fields.get("arguments")), "output": _result_text(fields.get("output"), what)}
    message = _read_by(read_item, fields | respelled, what)
    if fields.get("encrypted_content") and not message.reasoning:
        notes[_HIDDEN_REASONING] += 1
    return message._replace(
        reflection=bool(message.tool_calls) and fields.get("reflection") is True,
        failed=message.role == "tool" and _failed(fields),
    )


def _anthropic_block(part: Fields, what: str, notes: Counter[str]) -> Message:
    """Read a block. Logs stray from the API: they encode arguments, and write results and flags as any value."""
    respelled = {"input": decoded(part.get("input")), "is_error": _failed(part)}
    if part["type"] == "tool_result":
        respelled["content"] = _result_text(_content(part), what)
    notes[_HIDDEN_REASONING] += part["type"] == "redacted_thinking"
    return _read_by(read_block, part | respelled, what)


def _read_by(dialect: Callable[[Fields], Message], fields: Fields, what: str) -> Message:
    """Read with a dialect's reader. A call that it refuses skips the row, and any other refusal stops the reading."""
    try:
        message = dialect(fields)
    except Refusal as refusal:
        if fields["type"] in _CALL_PARTS:
            raise SkippedRow(UNREADABLE_CALL) from None
        raise BadRow(f"{what} cannot be read: {str(refusal).rstrip('.')}") from None
    return message._replace(reasoning=sanitize(message.reasoning), tool_calls=tuple(map(trainable, message.tool_calls)))


def _spoken(fields: Fields, speaker: str, what: str, notes: Counter[str]) -> list[Message]:
    """Read a message, after any results that were blocks of its content."""
    role, content = _ROLES[speaker], _content(fields)
    if speaker in _CALLERS and not (isinstance(content, str) and content.rstrip().endswith("</tool_call>")):
        return [_calling(fields, content)]
    if speaker == "reasoning" or fields.get("channel") == "analysis":
        return [Message(role, "", reasoning=_reasoning(fields, what, notes))]
    if content is None and role != "assistant":
        raise BadRow(f"{what} has no content, only {shown_keys(fields)}")
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[Call] = []
    results: list[Message] = []
    for kind, part in _parts(content, what):
        if kind in TEXT_PARTS:
            texts.append(_text(_content(part), what))
        elif is_block(part) and (kind == "tool_result") == (role != "assistant"):
            block = _anthropic_block(part, what, notes)
            thoughts.append(block.reasoning)
            calls += block.tool_calls
            results += [block] if block.role == "tool" else []
        elif kind in _REASONING_PARTS and role == "assistant":
            thoughts.append(_reasoning(part, what, notes))
        elif kind in _CALL_PARTS and role == "assistant":
            calls += calls_of(first_value(part, kind, "value", "content") or part)
        elif kind in _RESULT_PARTS and role in ("user", "tool"):
            if kind == "tool_call_response":  # OpenTelemetry
                part["tool_call_id"] = part.get("id")
            results.append(_result(fields_of(part.get(kind, part), what), what))
        else:
            raise SkippedRow(NOT_TEXT)
    text = "".join(texts)
    if results and not text.strip():
        return results
    if role != "assistant":
        return [*results, Message(role, text, failed=role == "user" and _failed(fields))]
    if fields.get("invalid_tool_calls"):
        raise SkippedRow(UNREADABLE_CALL)
    # LangChain repeats the provider's blocks in these fields, so they replace the blocks.
    listed = calls_of(first_value(fields, "tool_calls", "function_call", "function_calls") or [])
    thought = first_value(fields, "reasoning_content", "reasoning", "thinking")
    if isinstance(thought, str | list):
        thoughts = [_reasoning({"content": thought}, what, notes)]
    reasoning = "\n\n".join(filter(None, thoughts))
    if reasoning and split_reasoning(text)[0].strip() in (reasoning.strip(), ""):
        text = split_reasoning(text)[1]  # some servers leave the block in the content too
    return [_reply(fields, text, reasoning, listed or tuple(calls))]


def _reply(fields: Fields, text: str, reasoning: str, calls: tuple[Call, ...]) -> Message:
    reflection = fields.get("reflection") is True
    return Message("assistant", text, reasoning=reasoning, tool_calls=calls, reflection=reflection)


def _calling(fields: Fields, content: Any) -> Message:
    """Read a message that is a call. LLaMA-Factory lets a `<think>` block open it."""
    reasoning = ""
    if isinstance(content, str):
        reasoning, content = split_reasoning(sanitize(content))
    return _reply(fields, "", reasoning, calls_of(content or fields.get("tool_calls") or fields))


def _parts(content: Any, what: str) -> list[tuple[str, Fields]]:
    """List each part of a content, with its type."""
    if content is None:
        return []
    if isinstance(content, dict) and "type" in content:
        content = [content]
    elif not isinstance(content, list):
        content = [{"text": content}]
    parts = []
    for item in content:
        if isinstance(item, str):
            item = {"text": item}
        part = fields_of(item, f"a part of {what}")
        if flags_of(part):
            raise BadRow(f"{what} flags a part of its content. Flag whole turns with loss")
        # Gemini names a part by its key, and marks reasoning with `thought`.
        kind = part.get("type") or first_key(part, (*_CALL_PARTS, *_RESULT_PARTS))
        if kind is None and first_key(part, _CONTENT_KEYS):
            kind = "reasoning" if part.get("thought") is True else "text"
        parts.append((str(kind).lower(), part))
    return parts


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRow(f"the content of {what} must be text, not {shown(value)}")
    return sanitize(value)


def _reasoning(fields: Fields, what: str, notes: Counter[str]) -> str:
    value = first_value(fields, "thinking", "reasoning", *_CONTENT_KEYS, "summary")
    if value is None:
        notes[_HIDDEN_REASONING] += bool(first_value(fields, "data", "encrypted_content"))
        return ""
    return "\n\n".join(_text(_content(part), what) for _, part in _parts(value, what))


def _result(fields: Fields, what: str) -> Message:
    key = first_key(fields, (*_CONTENT_KEYS, "response")) or "result"
    answers = first_value(fields, "tool_call_id", "tool_use_id", "call_id", "name", "tool_name")
    message = read_message({"role": "tool", "content": _result_text(fields.get(key), what), "tool_call_id": answers})
    return message._replace(failed=_failed(fields))


def _result_text(content: Any, what: str) -> str:
    """Return a result's text. One that is not text, or parts of text, is shown as JSON."""
    if content is None or isinstance(content, str):
        return sanitize(content or "")
    if content and isinstance(content, list):
        if any(map(_is_media, content)):
            raise SkippedRow(NOT_TEXT)
        if all(map(_is_text_part, content)):
            return "".join(_text(_content(part), what) for _, part in _parts(content, what))
    return to_json(json_value(content))


def _failed(result: Fields) -> bool:
    """Tell whether a result is marked as an error: Anthropic and MCP use a flag, LangChain and Bedrock a status."""
    return number_of(first_value(result, "is_error", "iserror")) == 1 or str(result.get("status")).lower() == "error"


def _is_text_part(item: Any) -> bool:
    """Tell a part from a tool's own data, which may have a `type` too."""
    return isinstance(item, dict) and str(item.get("type")) in TEXT_PARTS and isinstance(_content(item), str)


def _is_media(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _MEDIA_PARTS and bool(first_key(item, _MEDIA_KEYS))
