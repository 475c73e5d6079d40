"""Time the report of many imported episodes: writing it, and opening and searching it in Chromium.

It fails if opening takes 3 s or more. Each episode has a shared prompt of 5 kB and 12 steps of its own random words,
which compress worse than real text. Two in five succeed, and so give a row as well.
"""

import argparse
import random
import shutil
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from playwright.sync_api import Page, sync_playwright

from agentr.commands.import_logs import import_logs
from agentr.commands.report import write_report
from agentr.config import load_settings
from agentr.files import json_line

GOAL_SECONDS = 3.0
STEPS = 12
# Go to a view, and wait for the frame after it is drawn. The page's own clock starts with its navigation.
DRAWN = """([hash, selector]) => new Promise(resolve => {
    location.hash = hash;
    const check = () => document.querySelector(`[aria-busy=false] ${selector}`)
        ? requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000))) : setTimeout(check, 2);
    setTimeout(check, 2);
})"""
VIEWS = {
    "opens and lists its episodes": ("find?type=episode", "#found li"),
    "opens one": ("item/episode-1-2", "#item .message"),
    "searches every message": ("find?q=needle", "#found li:first-child:nth-last-child(-n+2)"),
}


def episodes(count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    words = [f"{rng.getrandbits(24):x}" for _ in range(5000)]

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    system = {"role": "system", "content": text(700)}
    for number in range(count):
        solved = rng.random() < 0.4
        messages: list[dict[str, Any]] = [system, {"role": "user", "content": text(30)}]
        for step in range(1, STEPS):
            call = {"id": f"c{step}", "function": {"name": f"tool_{rng.randrange(9)}", "arguments": {"id": text(2)}}}
            result = "Error: not found" if not solved and rng.random() < 0.1 else text(50)
            messages.append({"role": "assistant", "content": text(12), "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        messages.append({"role": "assistant", "content": "needle" if number == count - 1 else text(20)})
        yield {"task_id": number // 4, "reward": float(solved), "messages": messages}


def measure(page: Page, path: Path) -> list[float]:
    """Return the seconds that each view takes, the first one from the start of navigation."""
    page.goto(path.as_uri())
    ends = [0.0, *(page.evaluate(DRAWN, list(view)) for view in VIEWS.values())]
    return [end - start for start, end in pairwise(ends)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="where to leave the run, or to find it again")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        run = options.keep or Path(scratch) / "run"
        if not run.exists():
            log = Path(scratch) / "log.jsonl"
            with log.open("wb") as stream:
                stream.writelines(map(json_line, episodes(options.episodes)))
            import_logs(str(log), run, load_settings())
        started = time.process_time()
        report = write_report(run)
        held = f"{report['episodes']:,} episodes and {report['rows']:,} rows, {report['bytes'] / 1e6:.1f} MB"
        print(f"{held}, written in {time.process_time() - started:.1f} s of processor time")
        times = []
        with sync_playwright() as playwright:
            for _ in range(options.repeats):  # a new browser each time, so that nothing is cached
                with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                    times.append(measure(browser.new_page(), Path(report["path"]).resolve()))
    for name, own in zip(VIEWS, zip(*times, strict=True), strict=True):
        print(f"{name} in {median(own):.2f} s (median; {min(own):.2f} to {max(own):.2f})")
    if median(each[0] for each in times) >= GOAL_SECONDS:
        sys.exit(f"The goal is to open in under {GOAL_SECONDS:g} s.")


if __name__ == "__main__":
    main()
