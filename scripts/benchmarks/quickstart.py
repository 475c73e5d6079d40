"""The quickstart's time, now and at the last release."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.training import megabytes

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "8fd11f8"


def _timed(source: Path, out: Path, *settings: str) -> dict[str, float]:
    command = [sys.executable, "-m", "agentr", "self-train", "--out", out, *settings]
    started = time.perf_counter()
    child = subprocess.Popen(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The quickstart failed in {source}.")
    figures = Counter(total_seconds=time.perf_counter() - started, megabytes=megabytes(usage))
    for line in map(json.loads, (out / "metrics.jsonl").read_text().splitlines()):
        figures[f"{line['stage']}_seconds"] += line.get("seconds", 0)
    return dict(figures)


def against_release(work: Path) -> dict[str, dict[str, float]]:
    """Seconds in all and by stage. Both sides take the release's recipe, so that they do the same work."""
    folder = work / "quickstart"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", RELEASE, "agentr"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    recipe = ("--config", str(folder / "agentr/quickstart.toml"))
    same_work = ("--set", "eval.validate=false", "--set", "train.earlier_rows=0")
    same_work += ("--set", "search.adaptive=false")
    now = _timed(ROOT, folder / "now", *recipe, *same_work)
    return {"now": now, "release": _timed(folder, folder / "then", *recipe)}
