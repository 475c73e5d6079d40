"""Draw the curves of the claims that rl_claims.py has measured, on one page. The results page has a picture of it.

python -m scripts.benchmarks.rl_curves data/rl-claims/*.json --to curves.html
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from agentr.files import read_json
from agentr.report.charts import Chart, Series, series
from agentr.report.page import report_templates

Json = dict[str, Any]
_PAGE = """{% import "parts.html" as parts %}<!doctype html><meta charset="utf-8"><title>Online RL</title>
<style>{% include "report.css" %}</style>
<main><div class="cards">{% for each in curves %}{{ parts.chart(each) }}{% endfor %}</div></main>"""
_SHOWN = (
    ("curve", "outcome", "Outcome in training"),
    ("validations", "score", "Validation score"),
    ("validations", "recovery", "Validation recovery"),
)


def _mean_of_seeds(arm: str, points: Iterable[Json], key: str) -> Series:
    by_step = defaultdict(list)
    for point in points:
        if point[key] is not None:
            by_step[point["step"]].append(point[key])
    return series(arm, ((step, fmean(values), None) for step, values in sorted(by_step.items())))


def _charts(result: Json) -> list[Chart]:
    trained = {name: arm["seeds"] for name, arm in result["arms"].items() if "curve" in arm["seeds"][0]}
    drawn = []
    for kind, key, title in _SHOWN:
        lines = [_mean_of_seeds(arm, (p for seed in seeds for p in seed[kind]), key) for arm, seeds in trained.items()]
        drawn.append(Chart(result["claim"], f"{title}, as the mean of the seeds.", "step", lines, share=True))
    return [chart for chart in drawn if chart]


def draw(results: Iterable[Json], page: Path) -> None:
    """The charts look as the report's do."""
    curves = [chart for result in results for chart in _charts(result)]
    page.write_text(report_templates().from_string(_PAGE).render(curves=curves), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="each is the claim.json of one claim")
    parser.add_argument("--to", type=Path, default=Path("curves.html"))
    options = parser.parse_args()
    draw(map(read_json, options.results), options.to)


if __name__ == "__main__":
    main()
