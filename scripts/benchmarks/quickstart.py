"""How soon the quickstart reaches the score and the recovery with which the last release's ends."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
RELEASE = "9fdc25d"


class Point(NamedTuple):
    """An iteration's result on the test goals, and the time from the start of the command until it was stored."""

    minutes: float
    score: float
    recovery: float


def _curve(source: Path, out: Path, seed: int) -> list[Point]:
    command = [sys.executable, "-m", "agentr", "self-train", "--out", out, "--seed", str(seed)]
    started = time.time()
    subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, stdout=sys.stderr, check=True)
    results = {path: json.loads(path.read_text()) for path in sorted(out.glob("iter-*/eval.json"))}
    return [
        Point((path.stat().st_mtime - started) / 60, own["score"], own["recovery"]) for path, own in results.items()
    ]


def _mean(curves: list[list[Point]]) -> list[Point]:
    return [Point(*map(fmean, zip(*points, strict=True))) for points in zip(*curves, strict=True)]


def speedup(now: list[list[Point]], release: list[list[Point]]) -> float:
    """Compare the mean curves of the seeds. 0 if ours never reaches both of the release's last figures."""
    goal = _mean(release)[-1]
    reached = (point for point in _mean(now) if point.score >= goal.score and point.recovery >= goal.recovery)
    return next((goal.minutes / point.minutes for point in reached), 0.0)


def against_release(work: Path, seeds: int) -> dict[str, list[float]]:
    """Each side runs its own recipe, in turns. A side's figures are those of its last iteration, one for each seed."""
    folder = work / "quickstart"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", RELEASE, "agentr"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    curves: dict[str, list[list[Point]]] = {"now": [], "release": []}
    for seed in range(seeds):
        for side, source in (("now", ROOT), ("release", folder)):
            curves[side].append(_curve(source, folder / f"{side}-{seed}", seed))
    figures = {
        f"quickstart_{side}_{name}": [getattr(curve[-1], name) for curve in own]
        for side, own in curves.items()
        for name in Point._fields
    }
    return {"time_to_score_vs_release": [speedup(**curves)], **figures}
