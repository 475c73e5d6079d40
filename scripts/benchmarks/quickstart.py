"""The quickstart's time, now and at the last release."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "8fd11f8"


def _timed(source: Path, out: Path, *settings: str) -> dict[str, float]:
    command = [sys.executable, "-m", "agentr", "self-train", "--out", out, *settings]
    started = time.perf_counter()
    subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, stdout=sys.stderr, check=True)
    seconds = Counter(total=time.perf_counter() - started)
    for line in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()):
        seconds[line["stage"]] += line.get("seconds", 0)
    return dict(seconds)


def against_release() -> dict[str, dict[str, float]]:
    """Seconds in all and by stage. Both sides take the release's recipe, so that they do the same work."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        archive = subprocess.run(["git", "archive", RELEASE, "agentr"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        recipe = ("--config", str(folder / "agentr/quickstart.toml"))
        same_work = ("--set", "eval.validate=false", "--set", "train.earlier_rows=0")
        release = _timed(folder, folder / "then", *recipe)
        return {"release": release, "now": _timed(ROOT, folder / "now", *recipe, *same_work)}
