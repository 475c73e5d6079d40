"""Peak memory and time of `agentr export` as the rows grow. Fails if memory grows with them or reaches 1 GB.

Rows are streamed, and the ids that find duplicates are kept in a temporary file. Parquet rows wait as JSON in a
temporary file beside the export until the last one has settled the columns, so that disk needs room for them. Only the
general rows drawn for a mix are held in memory.

With rows of 2.9 kB and `--validation 0.05`, on a 2-core AMD EPYC, `messages` peaks at 205 MB and `openai` at 116 MB,
for 20,000 rows and for 200,000. With `--formats trl --rows 2000 20000`, the peaks are 552 and 562 MB.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentr.chat.messages import Conversation, Message
from agentr.config import load_settings
from agentr.files import json_line
from agentr.revise.samples import Sample
from agentr.store.record import Record, write_record
from agentr.store.run import Run

LIMIT_MB = 1000
MAX_GROWTH = 1.15
EXPORT = "from agentr.cli.exporting import export_command; export_command()"


def write_run(run: Run, rows: int, model: str) -> None:
    """Distinct rows of 12 messages, ten to a task; one in four is a good row."""
    rng = random.Random(0)
    words = [f"{rng.getrandbits(24):x}" for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=25)) for _ in range(5000)]
    write_record(run, Record(load_settings(overrides={"model": model})))
    run.iteration(1).folder.mkdir()
    with run.iteration(1).samples.open("wb") as stream:
        for number in range(rows):
            messages = tuple(
                Message(("user", "assistant")[turn % 2], f"{number} {text}", turn % 2 == 1 and turn > 5)
                for turn, text in enumerate(rng.choices(texts, k=12))
            )
            sample = Sample(
                "revision" if number % 4 else "good", "scale", f"task-{number // 10}", 0, 1, Conversation(messages)
            )
            stream.write(json_line({"format": 1, **sample.as_row()}))


def measure(code: str, *arguments: object) -> tuple[dict[str, Any], float, float]:
    """The result, peak resident megabytes and seconds, of a command in a process of its own."""
    command, start = [sys.executable, "-c", code, *map(str, arguments), "--json"], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command[3:])}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(printed), peak, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--formats", nargs="+", default=["messages", "openai"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the tokenizer for trl")
    options = parser.parse_args()
    peaks: dict[str, list[float]] = {name: [] for name in options.formats}
    for rows in sorted(options.rows):
        with TemporaryDirectory() as folder:
            run = Run(Path(folder, "run"))
            write_run(run, rows, options.model)
            size = run.iteration(1).samples.stat().st_size / 1e6
            for name in options.formats:
                given = ["--to", Path(folder, name), "--format", name, "--validation", 0.05]
                result, peak, seconds = measure(EXPORT, run.folder, *given)
                written = result["rows"]
                peaks[name].append(peak)
                print(f"{name}: {rows:,} samples ({size:.0f} MB) to {written:,} rows, {peak:.0f} MB, {seconds:.0f} s")
    for name, found in peaks.items():
        if max(found) >= LIMIT_MB or found[-1] > MAX_GROWTH * found[0]:
            sys.exit(f"{name}: memory went from {found[0]:.0f} to {found[-1]:.0f} MB.")


if __name__ == "__main__":
    main()
