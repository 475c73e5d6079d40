import json
import subprocess
import sys

from tests.support import ROOT

STAGES = ["search", "splice", "train", "eval", "validation"]


def test_self_train_survives_sigkill_in_every_stage():
    command = [sys.executable, ROOT / "scripts/soak.py", "--kills", "5", "--iters", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = {report["case"]: report for report in map(json.loads, result.stdout.splitlines())}
    hit = {case: list(report["kills"]) for case, report in reports.items()}
    assert hit == {"plain": STAGES, "guided": STAGES, "migrated": STAGES[:-1], "agent": STAGES}
    assert all(report["adapter_gap"] <= 1e-5 for report in reports.values())
