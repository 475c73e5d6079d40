"""An environment's own code cannot derail the run, and Agent-R leaves alone what it did not start."""

import asyncio
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import numpy as np
import psutil
import pytest

from agentr.envs.episode import Episode
from agentr.envs.registry import load_env
from agentr.errors import EnvironmentFault, RewardFault, UsageError
from tests.commands.support import survivors
from tests.support import ROOT, agentr, choosing, pool_of, sets
from tests.worlds import Lamp


def one_step(step, **attributes):
    async def run():
        async with pool_of(type("Odd", (Lamp,), {"step": step, **attributes}), timeout=60) as pool:
            return await (await Episode.start(pool, "t", 0)).act("go")

    return asyncio.run(run())


def write_env(folder, source):
    (folder / "world.py").write_text(f"from tests.worlds import Lamp\n{dedent(source)}")
    return f"{folder}/world.py:World"


def python(*arguments, **options):
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=variables, **options)


@pytest.mark.parametrize("done", [{"done": False}, "false", [], 0.5])
def test_a_done_that_is_no_truth_value_is_named(done):
    with pytest.raises(EnvironmentFault, match="done") as raised:
        one_step(lambda self, action: ("ok", 0.0, done))
    assert repr(done) in str(raised.value)


@pytest.mark.parametrize("done", [np.True_, np.array([True]), 1, 0, None])
def test_truth_values_of_other_types_are_taken(done):
    assert one_step(lambda self, action: ("ok", 0.0, done)).done is bool(done)


def test_a_reward_may_be_an_array_of_one_number():
    assert one_step(lambda self, action: ("ok", np.array([0.5]), True)).outcome == 0.5
    with pytest.raises(RewardFault, match="not a finite number"):
        one_step(lambda self, action: ("ok", np.array([0.5, 0.5]), True))


def cancelled(self, action):
    raise asyncio.CancelledError


async def cancelled_later(self, action):
    task = asyncio.create_task(asyncio.sleep(60))
    task.cancel()
    await task


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("step", [cancelled, cancelled_later])
def test_a_leaked_cancellation_is_a_fault_of_the_environment(step, blocking):
    with pytest.raises(EnvironmentFault, match="CancelledError"):
        one_step(step, blocking=blocking)


def test_an_exit_on_import_is_an_error(tmp_path):
    with pytest.raises(UsageError, match=r"sys\.exit\(0\)"):
        load_env(write_env(tmp_path, "import sys; sys.exit(0)"))


@pytest.mark.parametrize("blocking", [True, False])
def test_a_change_of_folder_moves_nothing_of_the_run(blocking, scripted, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    source = f"""
        import os, time
        class World(Lamp):
            blocking = {blocking}
            def reset(self, task, seed):
                os.chdir({str(tmp_path / "elsewhere")!r})
                return super().reset(task, seed)
            def step(self, action):
                time.sleep(0.002)
                assert os.getcwd().endswith("elsewhere")
                return super().step(action)
    """
    monkeypatch.chdir(tmp_path)
    scripted.policy = choosing("take", "strike", "look")
    given = ("--env", write_env(tmp_path, source), "--model", "m", "--out", "run", *sets(search__depth=3))
    assert agentr("build-trees", *given).exit_code == 0
    assert len(list(tmp_path.glob("run/iter-01/trees/*.json"))) == 4
    assert Path.cwd() == tmp_path and not list((tmp_path / "elsewhere").iterdir())


def test_a_neighbour_wins_over_a_package_and_does_not_replace_it(tmp_path):
    import click

    (tmp_path / "click.py").write_text("WORDS = 'from the neighbour'")
    spec = load_env(write_env(tmp_path, "import click\nclass World(Lamp):\n    instructions = click.WORDS"))
    assert spec.cls.instructions == "from the neighbour" and sys.modules["click"] is click


def test_a_spawned_pool_works_and_a_print_at_exit_leaves_the_json_whole(tmp_path):
    source = """
        import atexit, multiprocessing
        from concurrent.futures import ProcessPoolExecutor
        atexit.register(print, "goodbye")
        def square(number):
            return number * number
        class World(Lamp):
            def reset(self, task, seed):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    return str(pool.submit(square, 7).result())
    """
    result = python("-m", "agentr", "play", "--env", write_env(tmp_path, source), "--json", input="")
    assert json.loads(result.stdout) == {"observation": "49"} and "goodbye" in result.stderr


def test_a_hang_ends_the_environments_children_and_spares_the_callers(tmp_path):
    script = f"""
        import asyncio, subprocess, sys
        from agentr.envs.episode import Episode
        from tests.commands.worlds import HangingInThread
        from tests.support import pool_of
        async def run():
            async with pool_of(HangingInThread, timeout=0.5, how="in_a_child", pids={str(tmp_path)!r}) as pool:
                print(subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).pid)
                await Episode.start(pool, "train-1", 0)
        asyncio.run(run())
    """
    result = python("-c", dedent(script))
    own = psutil.Process(int(result.stdout))
    try:
        strays = [int(path.name) for path in tmp_path.iterdir()]
        assert "gave no answer" in result.stderr and strays
        assert not survivors(psutil.Process(pid) for pid in strays if psutil.pid_exists(pid))
        assert survivors([own])
    finally:
        own.kill()


def test_the_alarm_signal_is_left_as_it_was_found():
    one_step(lambda self, action: ("ok", 0.0, False))
    assert signal.getsignal(signal.SIGALRM) is signal.SIG_DFL
    signal.alarm(600)
    try:
        one_step(lambda self, action: ("ok", 0.0, False))
    finally:
        assert signal.alarm(0) > 0


@pytest.mark.parametrize(("limit", "value"), [("RLIMIT_AS", 2 * 2**30), ("RLIMIT_NOFILE", 256)])
def test_the_pool_keeps_within_the_systems_limits(limit, value):
    script = f"""
        import asyncio, resource
        resource.setrlimit(resource.{limit}, ({value}, {resource.getrlimit(getattr(resource, limit))[1]}))
        from agentr.envs.episode import Episode
        from agentr.envs.pool import EnvPool
        from agentr.envs.registry import EnvSpec
        from tests.worlds import Lamp
        class Holding(Lamp):
            blocking = True
            def __init__(self):
                self.files = [open("/dev/null"), open("/dev/null")]
        async def run():
            async with EnvPool(EnvSpec("holding", Holding, {{}})) as pool:
                episodes = [await Episode.start(pool, str(number), 0) for number in range(256)]
                print(len([await episode.act("look") for episode in episodes]))
        asyncio.run(run())
    """
    result = python("-c", dedent(script))
    assert result.stdout == "256\n", result.stderr
