import asyncio
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from agentr.chat.messages import Message
from agentr.config import load_settings
from agentr.errors import BackendError, ContextOverflow
from agentr.samplers.vllm.engine import VllmSampler
from tests.real_vllm.models import TODAY, ask, assert_sampled_from, make_adapter, misname
from tests.samplers.fake_server import closing


def sampler_for(model, **vllm):
    values = {"model": model, "sampling.context": 256, "engine.cache_gb": 0.25, "engine.vllm": vllm}
    return closing(VllmSampler(load_settings(overrides=values), TODAY))


def engines(parent=None):
    family = psutil.Process(parent).children(recursive=True)
    return [p for p in family if alive(p) and "resource_tracker" not in " ".join(p.cmdline())]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_merged_weights_follow_an_overwritten_adapter(small_model, tmp_path, capfd):
    async def run():
        async with sampler_for(small_model, enable_lora=False, enable_sleep_mode=False) as sampler:
            folder = make_adapter(small_model, tmp_path / "adapter", seed=1)
            await sampler.use(folder)
            first = await asyncio.gather(*(sampler.sample(ask(seed=seed)) for seed in range(8)))
            assert len({reply.token_ids for reply in first}) > 4
            crowd = [ask(messages=[Message("user", f"{n} " + "word " * 190)], seed=n) for n in range(48)]
            assert all(reply.token_ids for reply in await asyncio.gather(*map(sampler.sample, crowd)))  # several steps
            scratch = sampler._engine.scratch
            assert engines() and any(scratch.iterdir())
            await sampler.release()
            assert not engines() and not scratch.exists()

            old = shutil.copytree(folder, tmp_path / "old")
            await sampler.use(make_adapter(small_model, folder, seed=2))
            second = await sampler.sample(ask())
        assert not engines()
        assert capfd.readouterr().out == ""
        assert_sampled_from(small_model, old, first[0], rather_than=None)
        assert_sampled_from(small_model, folder, second, rather_than=old)

    asyncio.run(run())


def test_adapters_are_swapped_in_one_engine(small_model, tmp_path):
    async def run():
        async with sampler_for(small_model, enable_lora=True) as sampler:
            folder = make_adapter(small_model, tmp_path / "adapter", seed=1, rank=24)
            await sampler.use(folder)
            assert_sampled_from(small_model, folder, await sampler.sample(ask()), rather_than=None)
            processes = set(engines())

            # The CPU build frees nothing, but it does pause, drop its cache and resume.
            sampler._arguments["enable_sleep_mode"] = True
            await sampler.release()
            assert await sampler._llm.is_sleeping()
            old = shutil.copytree(folder, tmp_path / "old")
            await sampler.use(make_adapter(small_model, folder, seed=2))
            assert_sampled_from(small_model, folder, await sampler.sample(ask()), rather_than=old)

            await sampler.use(None)
            whole = await sampler.sample(ask())
            assert_sampled_from(small_model, None, whole, rather_than=folder)
            assert set(engines()) == processes

            mark = sampler.text.template.decode(whole.token_ids[:3])[-3:]
            stopped = await sampler.sample(ask(stop=(mark,)))
            assert stopped.text.endswith(mark) and not stopped.cut_short
            assert len(stopped.token_ids) == len(stopped.logprobs) <= 3
            with pytest.raises(ContextOverflow):
                await sampler.sample(ask(messages=[Message("user", "word " * 300)]))

            await sampler.use(misname(old))
            with pytest.raises(BackendError, match="changes nothing"):
                await sampler.sample(ask())
        assert not engines()

    asyncio.run(run())


OWNER = """
import asyncio, signal, sys
from datetime import date
from agentr.config import load_settings
from agentr.samplers.base import Request
from agentr.samplers.vllm.engine import VllmSampler
from agentr.chat.messages import Message

async def main():
    values = {"model": sys.argv[1], "sampling.context": 256, "engine.cache_gb": 0.25}
    sampler = VllmSampler(load_settings(overrides=values), date.today())
    try:
        await sampler.sample(Request([Message("user", "Hello")], 0, 2))
        print("ready", flush=True)
        await asyncio.sleep(600)
    finally:
        await sampler.close()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
asyncio.run(main())
"""


@pytest.mark.parametrize(("how", "when"), [(signal.SIGTERM, "running"), (signal.SIGINT, "starting")])
def test_no_process_outlives_a_signal(small_model, how, when):
    plain = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
    with subprocess.Popen([sys.executable, "-c", OWNER, small_model], stdout=subprocess.PIPE, env=plain) as owner:
        try:
            if when == "running":
                assert owner.stdout.readline() == b"ready\n"
            while not any("spawn_main" in " ".join(p.cmdline()) or "VLLM" in p.name() for p in engines(owner.pid)):
                assert owner.poll() is None
                time.sleep(0.2)
            family = engines(owner.pid)
            owner.send_signal(how)
            owner.wait(timeout=30)
        finally:
            owner.kill()
    deadline = time.monotonic() + 20
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert len(family) >= 2 and not any(map(alive, family))
