"""Peak memory and time of search, splice and export for many tasks. Fails if a command reaches 1 GB.

The sampler is instant, and the environment is TextCraft with its goals repeated under new ids.

On 2 virtual cores of an Intel Xeon (Ice Lake), 2,000 tasks with trees of about 120 nodes peak at 103 MB in search, 115
MB in splice and 208 MB in export. With `--tasks 300 --paper-trees`, trees have about 2,800 nodes, and the peaks are
494, 758 and 206 MB. Splicing 2,000 copies of ten such trees peaked at 832 MB. The figures leave out the model.
"""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from export_scale import LIMIT_MB, measure

PAPER = ["search.adaptive=false", "splice.judge=actor"]
SMALL_TREES = ["search.simulations=2", "search.rollouts=3", "search.depth=8"]
COMMAND_LINE = f"""
import sys
sys.path.append({str(Path(__file__).resolve().parents[1])!r})
from unittest.mock import patch
from agentr.cli.main import main
from benchmarks.overhead import Instant
with patch("agentr.samplers.backends.make_sampler", lambda *_: Instant()):
    main()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--paper-trees", action="store_true", help="the paper's sizes, which take far longer")
    options = parser.parse_args()
    settings = ["envs.endless.depth=[1,2]", *PAPER, *([] if options.paper_trees else SMALL_TREES)]
    search = ["--env", "benchmarks.crafter:Endless", "--model", "instant", "--tasks", options.tasks]
    search += [part for setting in settings for part in ("--set", setting)]
    peaks = []
    with TemporaryDirectory() as folder:
        run = Path(folder, "run")
        for arguments, shown in (
            (["build-trees", *search, "--out", run], ("trees", "nodes", "model_calls")),
            (["splice", run], ("revision", "good")),
            (["export", run, "--to", Path(folder, "data")], ("rows",)),
        ):
            result, peak, seconds = measure(COMMAND_LINE, *arguments)
            if result.get("trees", options.tasks) != options.tasks:
                sys.exit(f"{arguments[0]} covered {result['trees']} tasks.")
            peaks.append(peak)
            figures = ", ".join(f"{result[key]:,} {key}" for key in shown)
            print(f"{arguments[0]}: {figures}; {peak:.0f} MB, {seconds:.0f} s", flush=True)
    if max(peaks) >= LIMIT_MB:
        sys.exit(f"The peak was {max(peaks):.0f} MB.")


if __name__ == "__main__":
    main()
