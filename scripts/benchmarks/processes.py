"""The processor time of a command and of its floor, each in a process of its own."""

import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple


class Row(NamedTuple):
    command: str
    group: str
    size: str
    way: str  # cli or api
    seconds: float
    floor: float

    @property
    def name(self) -> str:
        return "_".join((*re.findall("[a-z]+", self.command), self.group, self.size, self.way))

    @property
    def ratio(self) -> float:
        return self.seconds / self.floor

    def __str__(self) -> str:
        figures = f"{self.seconds:7.2f} s {self.floor:7.2f} s {self.ratio:6.1f}x"
        return f"{self.command:16} {self.group:9} {self.size:6} {self.way:4} {figures}"


def timed(*arguments: object, given: str = "") -> tuple[float, str]:
    """Run Python, and return its processor time, with that of its children, and what it printed."""
    paths = [str(folder) for folder in Path(__file__).resolve().parents[1:3]]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    command, before = [sys.executable, *map(str, arguments)], resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=variables, input=given, capture_output=True, text=True, check=False)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        sys.exit(f"Failed: {' '.join(command)}\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


def floor(**work: Any) -> float:
    with TemporaryDirectory() as to:
        seconds, printed = timed("-m", "benchmarks.floors", given=json.dumps(work | {"to": to}, default=str))
    return seconds - float(printed)
