"""No child or descendant is left, however its owner ends."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from agentr.processes import supervised
from tests.commands.support import survivors
from tests.support import ROOT

# It starts a helper that leaves its session and ignores SIGTERM, prints both ids, and waits for a line.
PROGRAM = """
import json, os, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
helper = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL)
print(json.dumps([os.getpid(), helper.pid]), flush=True)
sys.exit(int(input()))
"""
OWNERS = {
    "supervised": "subprocess.run(supervised(sys.argv[1:]), start_new_session=True)",
    "watched": "watchdog = Watchdog('agentr-test-'); child = subprocess.Popen(sys.argv[1:]); "
    "watchdog.adopt(child.pid); child.wait()",
}
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to a supervisor")


def family_of(process):
    return [psutil.Process(pid) for pid in json.loads(process.stdout.readline())]


def all_end(family):
    deadline = time.monotonic() + 20
    while survivors(family) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not survivors(family)


@linux_only
def test_a_programs_status_comes_back_and_its_helper_ends_with_it():
    with subprocess.Popen(supervised([sys.executable, "-c", PROGRAM]), **PIPES) as process:
        family = family_of(process)
        process.communicate("3\n")
    assert process.returncode == 3 and not survivors(family)


@linux_only
def test_a_program_that_ignores_sigterm_is_killed():
    with subprocess.Popen(supervised([sys.executable, "-c", PROGRAM]), **PIPES) as process:
        family = family_of(process)
        process.terminate()
        assert process.wait() == 128 + signal.SIGKILL
    assert not survivors(family)


@linux_only
@pytest.mark.parametrize("mode", OWNERS)
def test_nothing_outlives_a_killed_owner(mode, tmp_path):
    owner = f"import subprocess, sys; from agentr.processes import Watchdog, supervised; {OWNERS[mode]}"
    program = PROGRAM.replace("SIG_IGN", "SIG_DFL")
    command = [sys.executable, "-c", owner, sys.executable, "-c", program]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **PIPES) as process:
        family = family_of(process) + psutil.Process(process.pid).children()
        process.kill()
        assert all_end(family)
    assert not list(tmp_path.iterdir())


def test_a_program_that_cannot_run_is_named():
    result = subprocess.run(supervised(["no-such-program"]), capture_output=True, text=True)
    assert result.returncode == 127 and "Cannot run no-such-program" in result.stderr
