"""The GPU checklist at its tiny size, among only the packages that its docstring names."""

import re
import subprocess
import sys
from importlib.metadata import distribution

from packaging.requirements import Requirement

from tests.support import ROOT

SCRIPT = ROOT / "scripts/gpu_checklist.py"
OPTIONAL = {"four_bits", "vllm_adapters", "vllm_self_train", "vllm_rl", "benchmark_vllm", "benchmark_trl"}


def with_requirements(*names):
    found, waiting = {}, list(names)
    while waiting:
        package = distribution(waiting.pop())
        if found.setdefault(package.name, package) is package:
            needed = map(Requirement, package.requires or [])
            waiting += [each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})]
    return list(found.values())


def bare_site(folder):
    """Link torch, transformers and peft, with what they require, and the wheels alone."""
    wheels = re.search(r"MB in all:\n\n(.+?)\n\n", SCRIPT.read_text(), re.DOTALL)[1].split()
    for package in [*with_requirements("torch", "transformers", "peft"), *map(distribution, wheels)]:
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(package.locate_file(name))
    return folder


def test_every_check_passes_or_says_what_it_lacks(tmp_path):
    site = bare_site(tmp_path)
    assert not any((site / name).exists() for name in ("pyarrow", "datasets", "numba", "trl"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    variables = {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", "HOME": str(tmp_path), "USER": "checklist"}
    command = [tmp_path / "venv/bin/python", SCRIPT, "--cpu"]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    print(result.stdout, result.stderr)
    statuses = {name: status for status, name in re.findall(r"^(\w+) +(\w+) +\d+ s ", result.stdout, re.MULTILINE)}
    assert result.returncode == 0 and len(statuses) == 27
    assert {name for name, status in statuses.items() if status != "ok"} == OPTIONAL | {"row_too_long"}
    assert result.stdout.count("is not installed") == len(OPTIONAL)
