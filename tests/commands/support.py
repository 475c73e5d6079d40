"""Commands against servers and in processes of their own, and what they leave behind."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from tests.support import ROOT, VAULT, agentr, sets

SEARCH = sets(search__simulations=3, search__rollouts=3, search__depth=5, splice__max_pairs=3, splice__max_good=1)
SEARCH += sets(search__adaptive="false")  # every tree takes several simulations, so a stop leaves checkpoints


def searching(run, *servers, tasks=8, env=VAULT):
    """The arguments of a small build-trees."""
    served = [part for server in servers for part in ("--backend", "openai", "--server", server.url)]
    return ["build-trees", "--env", env, "--model", "m", "--tasks", tasks, "--out", run, "--json", *served, *SEARCH]


def stored(run):
    """The bytes of a run's trees and samples, by name."""
    patterns = ("iter-*/trees/[!.]*", "iter-*/samples.jsonl", "iter-*/preferences.jsonl")
    return {str(path.relative_to(run)): path.read_bytes() for pattern in patterns for path in run.glob(pattern)}


def spliced(run):
    result = agentr("splice", run)
    assert result.exit_code == 0 and "lack" not in result.stderr, result.stderr
    files = stored(run)
    assert b'"revision"' in files["iter-01/samples.jsonl"]
    return files


@contextmanager
def launched(*arguments, **options):
    command = [sys.executable, "-m", "agentr", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def family_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive
