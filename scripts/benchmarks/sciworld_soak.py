"""Replay ScienceWorld episodes through the pool, and check that memory and the number of JVMs stay flat.

    python scripts/benchmarks/sciworld_soak.py [--replays 2000] [--jvms 2]

A replay restores a random prefix of a gold path and plays one more step. Every observation must equal the one first
seen. Reads /proc, so it runs on Linux only.

The prefixes have up to 12 steps, from 22 gold paths. On 2 virtual cores of an Intel Xeon (Ice Lake), with Java 17:

    replays  JVMs  memory of both JVMs  Python's memory  threads  open files
    200      2     696 MB               29 MB            5        15
    1,000    2     697 MB               29 MB            5        15
    2,000    2     714 MB               29 MB            5        15

No observation differed, and no JVM was left at the end.
"""

import argparse
import asyncio
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import load_env
from agentr.seeds import rng_for

ROUNDS = 10
LONGEST_PREFIX = 12
ALLOWED_GROWTH = 1.10  # from the middle of the run to its end


class Usage(NamedTuple):
    jvms: int
    jvm_mb: float
    python_mb: float
    threads: int
    open_files: int


def status(process: Path) -> dict[str, str]:
    return dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())


def megabytes(fields: dict[str, str]) -> float:
    return int(fields.get("VmRSS", "0").split()[0]) / 1024


def measure() -> Usage:
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it ended meanwhile
            if int((fields := status(process))["PPid"]) == os.getpid() and fields["Name"].strip() == "java":
                children.append(fields)
    own = status(Path("/proc/self"))
    open_files = len(list(Path("/proc/self/fd").iterdir()))
    return Usage(len(children), sum(map(megabytes, children)), megabytes(own), int(own["Threads"]), open_files)


async def record(pool: EnvPool, task: str) -> Episode:
    episode = await Episode.start(pool, task, 0)
    for action in (await episode.solution())[:LONGEST_PREFIX]:
        await episode.act(action)
    episode.close()
    return episode


async def replay(recorded: list[Episode], number: int) -> None:
    rng = rng_for("soak", number)
    original = rng.choice(recorded)
    length = rng.randrange(len(original.turns))
    expected = original.turns[length]
    episode = original.at(original.turns[:length])
    turn = await episode.act(expected.action or "")
    episode.close()
    if turn != expected:
        raise SystemExit(f"{original.task}, step {length + 1}: {expected} became {turn}")


async def soak(replays: int, jvms: int) -> list[str]:
    async with EnvPool(load_env("sciworld", {"jvms": jvms})) as pool:
        one_of_each_type = {task.partition(":")[0]: task for task in reversed(await pool.tasks("test"))}
        recorded = await asyncio.gather(*(record(pool, task) for task in one_of_each_type.values()))
        print("replays  JVMs  JVM MB  Python MB  threads  open files")
        history, started = [], time.monotonic()
        for index in range(ROUNDS):
            numbers = range(replays * index // ROUNDS, replays * (index + 1) // ROUNDS)
            await asyncio.gather(*(replay(recorded, number) for number in numbers))
            history.append(measure())
            print("{:7} {:5} {:7.0f} {:10.0f} {:8} {:11}".format(numbers.stop, *history[-1]), flush=True)
        print(f"{len(recorded)} tasks, {time.monotonic() - started:.0f} s, {dict(pool.counts)}")
    middle, last = history[ROUNDS // 2 - 1], history[-1]
    problems = [
        f"{name} grew from {before:.0f} to {after:.0f}"
        for name, before, after in zip(Usage._fields, middle, last, strict=True)
        if after > before * ALLOWED_GROWTH
    ]
    if (most := max(usage.jvms for usage in history)) > jvms:
        problems.append(f"{most} JVMs ran at once")
    if left := measure().jvms:
        problems.append(f"{left} JVMs outlived the pool")
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replays", type=int, default=2000)
    parser.add_argument("--jvms", type=int, default=2)
    arguments = parser.parse_args()
    problems = asyncio.run(soak(arguments.replays, arguments.jvms))
    print("\n".join(problems) or "Flat, and no JVM is left.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
