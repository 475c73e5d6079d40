"""Import a log with the command, and read back what it stored."""

import json
from pathlib import Path

from agentr.store.transcripts import read_transcripts
from tests.support import agentr, rows_of

LOGS, TRACES = Path(__file__).with_name("logs"), Path(__file__).with_name("traces")


def imported(source, folder, *options):
    """Return the command's result, with the run's `episodes` and `rows` if it stored any."""
    run = folder / f"run-{len(list(folder.glob('run-*')))}"
    result = agentr("import", source, "--out", run, "--json", *options)
    transcripts, samples = run / "iter-01/transcripts.jsonl", run / "iter-01/samples.jsonl"
    result.run, result.text = run, transcripts.read_text() if transcripts.exists() else ""
    result.episodes = list(read_transcripts(transcripts)) if result.text else []
    result.rows = rows_of(samples) if samples.exists() else []
    return result


def saved(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def losses(row):
    return [int(message["loss"]) for message in row["messages"] if message["role"] == "assistant"]


def trained(row):
    return [message["content"] for message in row["messages"] if message["loss"]]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, id="c", content=None):
    return said("assistant", content, tool_calls=[{"id": id, "function": {"name": name, "arguments": "{}"}}])
