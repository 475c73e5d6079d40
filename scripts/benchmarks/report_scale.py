"""How long the report of a large run takes to write, and to open in Chromium. Fails if opening takes 2 s or more.

For 200 trees of 500 nodes, with 32 revisions each and about 400 characters a turn, the file has 27 MB and takes 7 s to
write. Headless Chromium opens it and draws a tree in 0.4 s, and draws another in 0.1 s. These are the medians of five
openings, on 2 virtual cores of an AMD EPYC (Zen 3).
"""

import argparse
import random
import shutil
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright

from agentr.chat.messages import Conversation, Message
from agentr.chat.turns import Turn
from agentr.commands.report import write_report
from agentr.config import load_settings
from agentr.files import json_line
from agentr.revise.pairs import find_pairs
from agentr.revise.reflections import reflection_for
from agentr.revise.rows import Revision, revision_rows
from agentr.revise.samples import Sample
from agentr.search.tree import Tree
from agentr.store.record import Record, write_record
from agentr.store.run import Run
from agentr.store.trees import save_tree
from agentr.types import Ending

GOAL_SECONDS = 2.0
DEPTH = 20
REVISIONS = 32
# The page's own clock, from the start of navigation to the frame after a tree is drawn.
DRAWN = """index => new Promise(resolve => {
    const check = () => document.querySelector(`#explorer[data-tree="${index}"]`)
        ? requestAnimationFrame(() => setTimeout(() => resolve(performance.now() / 1000))) : setTimeout(check, 2);
    check();
})"""


def grow(task: str, nodes: int, rng: random.Random, words: list[str]) -> Tree:
    """Every turn has its own random words, about 400 characters of them, so it compresses worse than real text."""

    def text(length: int) -> str:
        return " ".join(rng.choices(words, k=length))

    tree = Tree("scale", task, 0, Conversation((Message("user", text(200)),)))
    while len(tree.nodes) < nodes:
        node = rng.choice([node for node in tree.nodes if not node.ending])
        steps, outcome = min(DEPTH - node.depth, rng.randint(1, 10), nodes - len(tree.nodes)), rng.random() < 0.3
        for step in range(1, steps + 1):
            action = text(4)
            reply, reached = f"Thought: {text(18)}\nAction: {action}", float(outcome and step == steps)
            node = tree.add(node, Turn(reply, action, text(30), valid=rng.random() > 0.2, outcome=reached))
        node.ending = Ending.TURNS
        node.record(1)
    return tree


def write_run(run: Run, trees: int, nodes: int) -> None:
    rng = random.Random(0)
    words = [f"{rng.getrandbits(24):x}" for _ in range(5000)]
    settings = load_settings()
    write_record(run, Record(settings))
    iteration = run.iteration(1)
    iteration.folder.mkdir()
    with iteration.samples.open("wb") as samples:
        for number in range(trees):
            tree = grow(f"task {number}", nodes, rng, words)
            save_tree(tree, iteration.tree_path(tree.env, tree.task))
            for pair in find_pairs(tree, 0.5, 0.2, 0)[:REVISIONS]:
                reflection = reflection_for(tree, settings.splice, "", pair.bad.id)
                recovery = pair.good.turns()[pair.fork :]
                (messages,) = revision_rows(Revision(tree.opening, pair.bad_start.turns(), reflection, recovery))
                cut = (pair.fork, pair.fork + 1, True, 1.0, 0.0, "value", "off", pair.good.id, pair.bad.id)
                sample = Sample("revision", tree.env, tree.task, 0, 1, messages, *cut)
                samples.write(json_line(sample.as_row()))


def measure(page: Page, path: Path, nodes: int) -> tuple[float, float]:
    """Seconds to open the file and draw the first tree, then to draw another."""
    page.goto(path.as_uri())
    opened = page.evaluate(DRAWN, page.input_value("#trees"))
    assert page.locator(".node").count() == nodes
    other = page.locator("#trees option").last.get_attribute("value")
    before = page.evaluate("performance.now() / 1000")
    page.select_option("#trees", other)
    return opened, page.evaluate(DRAWN, other) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trees", type=int, default=200)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", metavar="FILE", help="where to leave the report")
    options = parser.parse_args()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        write_run(Run(folder), options.trees, options.nodes)
        started = time.perf_counter()
        report = write_report(folder, options.keep)
        print(
            f"{report['trees']} trees, {report['bytes'] / 1e6:.1f} MB, written in {time.perf_counter() - started:.1f} s"
        )
        if report["trees_left_out"]:
            sys.exit(f"{report['trees_left_out']} trees were left out.")
        times = []
        for _ in range(options.repeats):  # a new browser each time, so that nothing is cached
            with playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser:
                times.append(measure(browser.new_page(), Path(report["path"]).resolve(), options.nodes))
    opened, switched = zip(*times, strict=True)
    print(f"opens in {median(opened):.2f} s (median; {min(opened):.2f} to {max(opened):.2f})")
    print(f"draws another tree in {median(switched):.2f} s")
    if median(opened) >= GOAL_SECONDS:
        sys.exit(f"The goal is under {GOAL_SECONDS:g} s.")


if __name__ == "__main__":
    main()
