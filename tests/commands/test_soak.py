import json
import subprocess
import sys

from tests.support import ROOT


def test_self_train_survives_sigkill_in_every_stage():
    command = [sys.executable, ROOT / "scripts/soak.py", "--kills", "4", "--iters", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["kills"] == {"search": 1, "splice": 1, "train": 1, "eval": 1} and report["adapter_gap"] <= 1e-5
