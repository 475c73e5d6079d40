"""Inspect's logs: one .json object, or an .eval, which is a zip with a file for each sample."""

import copy
import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentr.chat.messages import rewrite_json
from agentr.errors import UsageError
from agentr.importers.fields import Fields, number_of, word
from agentr.importers.logs import Format, LogFile, Logged, Part
from agentr.importers.rewards import named_reward
from agentr.importers.rows import SourceRow

MAX_SAMPLE_BYTES = 256_000_000
_ZSTD = 93  # zip's number for the method
_GRADES = {"C": True, "I": False, "P": 0.5, "N": False, "YES": True, "NO": False}
_HEADERS = ("header.json", "_journal/start.json")  # a run that is not over has only the second


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".eval" and path.is_file()


def archive_rows(path: Path, name: str) -> Iterator[SourceRow]:
    """Yield each sample of an .eval as a log of its own. A sample that was written again counts once."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {member.filename: member for member in archive.infolist()}
            header: Fields = next((_member(archive, members[each]) for each in _HEADERS if each in members), {})
            for each, member in members.items():
                if each.startswith("samples/") and each.endswith(".json"):
                    row = {"eval": header.get("eval", {}), "samples": [_member(archive, member)]}
                    yield SourceRow(f"{name}, {each}", row)
    except (zipfile.BadZipFile, OSError, ValueError, zlib.error, RuntimeError, AttributeError) as error:
        raise UsageError(f"{name} is not a whole .eval log ({error}). Copy it again.") from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if member.file_size > MAX_SAMPLE_BYTES:
        raise UsageError(f"{archive.filename}: {member.filename} has more than {MAX_SAMPLE_BYTES:,} bytes.")
    if member.compress_type != _ZSTD:
        return json.loads(archive.read(member))
    import pyarrow

    # zipfile knows zstd only from Python 3.14, so it is asked for the packed bytes.
    packed = copy.copy(member)
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC
    data = pyarrow.CompressedInputStream(pyarrow.BufferReader(archive.read(packed)), "zstd").read(member.file_size)
    if zlib.crc32(data) != member.CRC:
        raise zipfile.BadZipFile(f"the checksum of {member.filename} is wrong")
    return json.loads(data)


def _read(file: LogFile) -> Iterator[Logged]:
    for row in file.rows:
        for sample in row.get("samples") or []:
            yield _episode(sample, row["eval"].get("task"))


def _episode(sample: Fields, env: str | None) -> Logged:
    attachments = sample.get("attachments") or {}

    def resolved(text: str) -> str:
        return (
            str(attachments.get(text.removeprefix("attachment://"), text)) if text.startswith("attachment://") else text
        )

    calls = (event for event in sample.get("events") or [] if event.get("event") == "model")
    used = {call["function"] for item in sample["messages"] for call in item.get("tool_calls") or []}
    offered = [event.get("tools") or [] for event in calls]  # a sub-agent or a grader may have others
    own = next((tools for tools in offered if used <= {tool["name"] for tool in tools}), [])
    tools = [{key: tool.get(key) for key in ("name", "description", "parameters")} for tool in own]
    part = Part(*rewrite_json([list(map(_respelled, sample["messages"])), tools], resolved))
    scores = dict(_scores(sample.get("scores") or {}))
    reward = named_reward(scores)
    if reward is None and len(set(map(number_of, scores.values()))) == 1:  # one scorer, or several that agree
        reward = next(iter(scores.values()))
    skipped = "sample that was marked as invalid" if sample.get("invalidation") else ""
    metadata = sample.get("metadata") or {}
    return Logged([part], task=sample["id"], env=env, reward=reward, scores=scores, metadata=metadata, skipped=skipped)


def _respelled(item: Fields) -> Fields:
    content = item.get("content")
    if isinstance(content, list):  # redacted reasoning is a cipher
        content = [part for part in content if not part.get("redacted")]
    message = {"role": item["role"], "content": content or ""}
    if word(item["role"]) == "assistant":
        calls = item.get("tool_calls") or []
        message["tool_calls"] = [{"id": c["id"], "name": c["function"], "arguments": c["arguments"]} for c in calls]
        message["weight"] = word(item.get("source")) in ("", "generate")  # any other is an example in the prompt
    elif word(item["role"]) == "tool":
        message["tool_call_id"] = item.get("tool_call_id")
        if item.get("error"):
            message |= {"content": item["error"]["message"], "is_error": True}
    return message


def _scores(scores: Fields) -> Iterator[tuple[str, Any]]:
    for scorer, score in scores.items():
        value = score.get("value")
        named = {f"{scorer}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {scorer: value}
        for name, each in named.items():
            yield name, _GRADES.get(each.upper(), each) if isinstance(each, str) else each


FORMAT = Format("inspect", lambda row, _: isinstance(row.get("eval"), dict) and "samples" in row, _read)
