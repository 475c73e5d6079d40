"""Measure one published claim about online RL: its arms over several seeds, with intervals and the curves.

.venv/bin/python scripts/benchmarks/rl_claims.py CLAIM [--seeds 0 1 2] [--out FOLDER] [--set KEY=VALUE ...]

The same command resumes. It writes FOLDER/claim.json and FOLDER/curves.html. To choose settings, for all arms alike,
add --set eval.split=validation and use another folder.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

import agentr
from agentr.config.loading import parse_assignments
from agentr.evaluation.differences import compare_arms
from agentr.files import read_json, write_json
from agentr.report import charts
from agentr.report.charts import Chart, estimate, series
from agentr.store.run import Run

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
Json = dict[str, Any]
_PAGE = """{% import "parts.html" as parts %}<!doctype html><meta charset="utf-8"><title>{{ claim }}</title>
<style>{% include "report.css" %}</style><main><h1>{{ claim }}</h1>
<div class="cards">{% for each in curves %}{{ parts.chart(each) }}{% endfor %}</div></main>"""


class Trial:
    """One seed of a claim. The arm that is run last is the one that the claim favours."""

    def __init__(self, folder: Path, seed: int, given: Json) -> None:
        self.folder, self.seed, self.given = folder, seed, given
        self.arms: dict[str, Json] = {}

    def place(self, arm: str) -> Json:
        return {"seed": self.seed, "out": self.folder / f"{arm}-seed{self.seed}"}

    def rl(self, arm: str, recipe: str, changes: Json, start: str | None = None) -> None:
        """With `start`, the actor before the first step is an arm too."""
        result = agentr.rl(CONFIGS / recipe, **self.given | changes | self.place(arm))
        run = Run(result["run"])
        if start:
            self._note(start, run, 0, {"rows": 0, "steps": 0})
        steps = [line.figures() | {"step": line.iteration} for line in run.read_metrics() if line.stage == "rl"]
        own = {key: result[key] for key in ("steps", "best", "validations", "warnings")}
        curve = {step["step"]: step["outcome"] for step in steps}
        self._note(arm, run, 1, own | {"rows": sum(step["rollouts"] for step in steps), "curve": curve})

    def _note(self, arm: str, run: Run, iteration: int, figures: Json) -> None:
        episodes = read_json(run.iteration(iteration).evaluation)["episodes"]
        self.arms[arm] = {"seed": self.seed, "run": str(run.folder), "episodes": episodes, **figures}


def revisions_then_rl(trial: Trial) -> None:
    """RL alone gets more steps, so that it samples as many replies as the search and the later RL do together."""
    recipe = "rl-textcraft-cpu.toml"
    taught = Run(agentr.self_train("quickstart", **trial.given | trial.place("agent-r"))["run"])
    trial.rl("revisions-then-rl", recipe, {"adapter": taught.folder, "warm_start.demonstrations": 0}, "revisions")
    favoured = trial.arms.pop("revisions-then-rl")
    wanted, steps = _replies(taught) + _replies(Run(favoured["run"])), favoured["steps"]
    alone = Run(trial.place("rl-alone")["out"])
    steps = max([steps, *(line.iteration for line in alone.read_metrics() if line.stage == "rl")])
    trial.rl("rl-alone", recipe, {"rl.steps": steps})
    while (sampled := _replies(alone)) < wanted:
        steps = max(steps + 1, int(steps * wanted / sampled))
        trial.rl("rl-alone", recipe, {"rl.steps": steps})
    trial.arms["rl-alone"]["replies"] = sampled
    trial.arms["revisions-then-rl"] = favoured | {"replies": wanted}


def _replies(run: Run) -> int:
    """Those that were sampled to learn from: by the search, or in RL's rollouts."""
    lines = [(line.stage, line.figures()) for line in run.read_metrics()]
    searched = sum(figures.get("model_calls", 0) for stage, figures in lines if stage == "search")
    return round(searched + sum(figures["turns"] * figures["rollouts"] for stage, figures in lines if stage == "rl"))


def starpo_s(trial: Trial) -> None:
    trial.rl("starpo", "rl-sokoban-cpu.toml", {"rl.algorithm": "starpo"}, "start")
    trial.rl("starpo-s", "rl-sokoban-cpu.toml", {"rl.algorithm": "starpo-s"})


def mt_grpo(trial: Trial) -> None:
    trial.rl("outcome-only", "rl-lookup-cpu.toml", {"rl.algorithm": "grpo", "rl.reward": "final"}, "start")
    trial.rl("merged", "rl-lookup-cpu.toml", {"rl.algorithm": "grpo"})
    trial.rl("mt-grpo", "rl-lookup-cpu.toml", {"rl.algorithm": "mt-grpo"})


def multi_hop(trial: Trial) -> None:
    trial.rl("one-retrieval", "rl-two-hop-cpu.toml", {"envs.qa.baseline": "naive-rag"})
    trial.rl("multi-hop", "rl-two-hop-cpu.toml", {}, "start")


CLAIMS: dict[str, Callable[[Trial], None]] = {
    claim.__name__.replace("_", "-"): claim for claim in (revisions_then_rl, starpo_s, mt_grpo, multi_hop)
}


def _mean_curve(arm: str, curves: list[dict[int, float | None]]) -> Any:
    by_step = defaultdict(list)
    for step, value in (point for curve in curves for point in curve.items() if point[1] is not None):
        by_step[step].append(value)
    return series(arm, ((step, fmean(values), None) for step, values in sorted(by_step.items())))


def _charts(arms: dict[str, list[Json]]) -> list[Chart]:
    trained = {arm: seeds for arm, seeds in arms.items() if "curve" in seeds[0]}
    lines = {"Outcome in training": [_mean_curve(a, [s["curve"] for s in seeds]) for a, seeds in trained.items()]}
    for key in ("score", "recovery"):
        lines[f"Validation {key}"] = [
            _mean_curve(arm, [{each["step"]: each[key] for each in seed["validations"]} for seed in seeds])
            for arm, seeds in trained.items()
        ]
    return [
        chart for title, own in lines.items() if (chart := Chart(title, "The mean of the seeds.", "step", own, True))
    ]


def _page(claim: str, curves: list[Chart]) -> str:
    """The curves as the report draws them."""
    templates = jinja2.Environment(loader=jinja2.PackageLoader("agentr.report", "assets"), autoescape=True)
    templates.globals.update(charts=charts)
    templates.filters.update(number=charts.number, rounded=charts.rounded, commas="{:,}".format)
    return templates.from_string(_PAGE).render(claim=claim, curves=curves)


def measure(claim: str, seeds: list[int], folder: Path, given: Json) -> Json:
    arms: dict[str, list[Json]] = defaultdict(list)
    for seed in seeds:
        trial = Trial(folder, seed, given)
        CLAIMS[claim](trial)
        for arm, figures in trial.arms.items():
            arms[arm].append(figures)
    result = compare_arms(arms)
    for arm, own in arms.items():
        for row, figures in zip(result["arms"][arm]["seeds"], own, strict=True):
            row |= {key: figures[key] for key in ("best", "validations", "warnings", "replies") if key in figures}
    write_json(folder / "claim.json", result, indent=True)
    (folder / "curves.html").write_text(_page(claim, _charts(arms)), encoding="utf-8")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claim", choices=CLAIMS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, help="default: runs/claims/CLAIM")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting, for every arm")
    options = parser.parse_args()
    folder = options.out or Path("runs/claims") / options.claim
    result = measure(options.claim, list(dict.fromkeys(options.seeds)), folder, parse_assignments(options.set))
    for name, arm in result["arms"].items():
        figures = (estimate(arm["score"], arm["interval"]), estimate(arm["recovery"], arm["recovery_interval"]))
        print(f"{name:20} score {figures[0]:22} recovery {figures[1]}")
    print(*result["summary"], f"Each seed's figures and warnings are in {folder / 'claim.json'}.", sep="\n")


if __name__ == "__main__":
    main()
