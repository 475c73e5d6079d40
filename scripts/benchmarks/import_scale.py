"""Measure the memory and the processor time of `agentr import` on copies of a log.

    python scripts/benchmarks/import_scale.py gpt-4o-airline.json 200 400

Each size is in megabytes. Every copy of an episode keeps its task and gets a reply of its own, so that none is a
duplicate and the tasks grow with the log.
"""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory


def write_copies(episodes, path, size):
    lines = []
    for episode in episodes:
        reply = next(message for message in episode["traj"] if message["role"] == "assistant")
        reply["content"] = f"{reply['content'] or ''} @COPY@"
        lines.append(json.dumps(episode))
    with path.open("w") as stream:
        for copy in count():
            for line in lines:
                if stream.tell() >= size:
                    return
                stream.write(line.replace("@COPY@", str(copy)) + "\n")


def main(source, *sizes):
    for megabytes in map(int, sizes):
        with TemporaryDirectory() as folder:
            log = Path(folder) / "log.jsonl"
            write_copies(json.loads(Path(source).read_text()), log, megabytes * 10**6)
            command = [sys.executable, "-m", "agentr", "import", log, "--out", Path(folder) / "run", "--json"]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
                result = json.load(process.stdout)
                usage = os.wait4(process.pid, 0)[2]
        seconds = usage.ru_utime + usage.ru_stime
        print(
            f"{megabytes} MB, {result['episodes']:,} episodes, {result['good']:,} rows: "
            f"{usage.ru_maxrss * 1024 / 10**6:.0f} MB of memory, {seconds:.1f} s of processor time, "
            f"{megabytes / seconds:.1f} MB a second"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
