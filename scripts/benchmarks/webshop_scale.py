"""Measure the CPU time of WebShop's loading and search on synthetic catalogues of growing size.

python scripts/benchmarks/webshop_scale.py [PRODUCTS ...]

These are CPU times from one run on a busy 2-core AMD EPYC. The full catalogue of 1.18 million products has not been
tried.

    products  load and index  median search  peak memory
    1,000     0.4 s           0.2 ms         60 MiB
    10,000    3.8 s           0.5 ms         153 MiB
    100,000   39 s            4.5 ms         1,040 MiB
"""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from agentr.envs.builtin.webshop.env import WebShop
from agentr.files import write_json

VOCABULARY = 50_000
QUERIES = 200


def write_shop(folder: Path, size: int) -> None:
    """Products of 160 words drawn by Zipf's law. Two in five have six goals each, and the others none."""
    rng = np.random.default_rng(0)
    words = np.array([f"w{number}" for number in range(VOCABULARY)], dtype=object)
    weights = 1 / np.arange(10, VOCABULARY + 10)
    rows, notes = [], {}
    options = {"Size": [{"value": v} for v in ("S", "M", "L")], "Color": [{"value": v} for v in ("Red", "Blue")]}
    for number, drawn in enumerate(rng.choice(VOCABULARY, (size, 160), p=weights / weights.sum())):
        asin, text = f"B{number:09d}", words[drawn].tolist()
        rows.append(
            {
                "asin": asin,
                "name": " ".join(text[:15]),
                "small_description": [" ".join(text[15:40])],
                "full_description": " ".join(text[40:]),
                "pricing": f"${5 + number % 200}.99",
                "query": text[0],
                "customization_options": options,
            }
        )
        if number % 5 < 2:
            wish = f"Find me {' '.join(text[5:17])}"
            notes[asin] = {"attributes": text[15:17], "instruction": wish, "instruction_attributes": text[15:17]}
    write_json(folder / "items_shuffle.json", rows)
    write_json(folder / "items_ins_v2.json", notes)


def seconds(call: Callable[..., object], *arguments: object) -> float:
    start = time.process_time()
    call(*arguments)
    return time.process_time() - start


def measure(folder: Path) -> str:
    load = seconds(WebShop, folder)
    env = WebShop(folder)
    splits = seconds(env.tasks, "test")
    searches, found = [], 0
    tasks = env.tasks("test")[:QUERIES]
    for task in tasks:
        instruction = env.reset(task, 0).split(" [SEP] ")[2]
        searches.append(seconds(env.step, f"search[{instruction}]"))  # a new query each time, so never cached
        found += any([env.step(action).done for action in env.demonstration()][-1:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return (
        f"load {load:.1f} s, splits {splits:.1f} s, median search {statistics.median(searches) * 1000:.2f} ms, "
        f"peak memory {peak:,.0f} MiB, {found} of {len(tasks)} goals bought"
    )


def in_new_process(call: Callable[..., Any], *arguments: object) -> Any:
    """So that one stage's memory does not count in the next one's peak."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(call, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("products", nargs="*", type=int, default=[1_000, 10_000, 100_000])
    for size in parser.parse_args().products:
        with tempfile.TemporaryDirectory() as name:
            in_new_process(write_shop, Path(name), size)
            print(f"{size:,} products: {in_new_process(measure, Path(name))}", flush=True)


if __name__ == "__main__":
    main()
