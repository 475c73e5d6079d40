"""Measure one published claim about online RL: its arms over several seeds, with intervals and the curves.

python -m scripts.benchmarks.rl_claims CLAIM [--seeds 0 1 2] [--out FOLDER] [--set KEY=VALUE ...]

The same command resumes. It writes FOLDER/claim.json and FOLDER/curves.html. To choose settings, for all arms alike,
add --set eval.split=validation and use another folder.
"""

import argparse
import shutil
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import agentr
from agentr.config.loading import parse_assignments
from agentr.evaluation.differences import compare_arms
from agentr.files import read_json, staged, write_json
from agentr.report.charts import estimate
from agentr.store.evaluations import EVALUATION
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from scripts.benchmarks.rl_curves import draw

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
Json = dict[str, Any]
_UNSCORED = {"eval.tasks": 1}  # for a run whose own evaluations would go unused
_KEPT = ("best", "validations", "warnings", "replies", "curve")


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
        curve = [{key: step[key] for key in ("step", "outcome")} for step in steps]
        self._note(arm, run, 1, own | {"rows": sum(step["rollouts"] for step in steps), "curve": curve})

    def rivals(self, recipe: str, arms: dict[str, Json]) -> None:
        """Arms that differ only in `rl` settings. The first one's warm start and its evaluation serve them all."""
        first, *others = arms
        self.rl(first, recipe, arms[first], "start")
        source = Run(self.place(first)["out"])
        later = shutil.ignore_patterns(
            RlFolder(source).folder.name, source.iteration(1).folder.name, source.metrics.name
        )
        for arm in others:
            if not (folder := self.place(arm)["out"]).exists():
                with staged(folder) as copy:
                    shutil.copytree(source.folder, copy, ignore=later, dirs_exist_ok=True)
            self.rl(arm, recipe, arms[arm])

    def score(self, arm: str, recipe: str) -> None:
        """Evaluate the last adapter of an arm that was trained `_UNSCORED`."""
        place = self.place(f"{arm}-scored")
        if not (stored := place["out"] / EVALUATION).exists():
            agentr.evaluate(CONFIGS / recipe, **self.given | place | {"adapter": self.arms[arm]["run"]})
        self.arms[arm]["episodes"] = read_json(stored)["episodes"]

    def _note(self, arm: str, run: Run, iteration: int, figures: Json) -> None:
        episodes = read_json(run.iteration(iteration).evaluation)["episodes"]
        self.arms[arm] = {"seed": self.seed, "run": str(run.folder), "episodes": episodes, **figures}


def revisions_then_rl(trial: Trial) -> None:
    """RL alone gets more steps, so that it samples as many replies as the search and the later RL do together."""
    recipe = "rl-textcraft-cpu.toml"
    brief = {"iters": 1, "eval.validate": False, "eval.from_failure": False} | _UNSCORED
    taught = Run(agentr.self_train("quickstart", **trial.given | brief | trial.place("agent-r"))["run"])
    trial.rl("revisions-then-rl", recipe, {"adapter": taught.folder, "warm_start.demonstrations": 0}, "revisions")
    favoured = trial.arms.pop("revisions-then-rl")
    wanted, steps = _replies(taught) + _replies(Run(favoured["run"])), favoured["steps"]
    alone = Run(trial.place("rl-alone")["out"])
    steps = max([steps, *(line.iteration for line in alone.read_metrics() if line.stage == "rl")])
    trial.rl("rl-alone", recipe, _UNSCORED | {"rl.steps": steps})
    while (sampled := _replies(alone)) < wanted:
        steps = max(steps + 1, int(steps * wanted / sampled))
        trial.rl("rl-alone", recipe, _UNSCORED | {"rl.steps": steps})
    trial.score("rl-alone", recipe)
    trial.arms["rl-alone"]["replies"] = sampled
    trial.arms["revisions-then-rl"] = favoured | {"replies": wanted}


def _replies(run: Run) -> int:
    """Those that were sampled to learn from: by the search, by the judge, or in RL's rollouts."""
    lines = [(line.stage, line.figures()) for line in run.read_metrics()]
    searched = sum(figures.get("model_calls", 0) for stage, figures in lines if stage == "search")
    judged = sum(figures.get("judge_calls", 0) for stage, figures in lines if stage == "splice")
    played = sum(figures["turns"] * figures["rollouts"] for stage, figures in lines if stage == "rl")
    return round(searched + judged + played)


def starpo_s(trial: Trial) -> None:
    """The paper fixes the size of a minibatch, so a quarter of the rollouts make a quarter of the updates."""
    arms: dict[str, Json] = {"starpo": {"rl.algorithm": "starpo", "rl.minibatches": 4}, "starpo-s": {}}
    trial.rivals("rl-slippery-cpu.toml", arms)


def mt_grpo(trial: Trial) -> None:
    merged = {"rl.algorithm": "grpo"}
    arms = {"outcome-only": merged | {"rl.reward": "final"}, "merged": merged, "mt-grpo": {"rl.algorithm": "mt-grpo"}}
    trial.rivals("rl-lookup-cpu.toml", arms)


def multi_hop(trial: Trial) -> None:
    trial.rl("one-retrieval", "rl-two-hop-cpu.toml", {"envs.qa.baseline": "naive-rag"})
    trial.rl("multi-hop", "rl-two-hop-cpu.toml", {}, "start")


CLAIMS: dict[str, Callable[[Trial], None]] = {
    claim.__name__.replace("_", "-"): claim for claim in (revisions_then_rl, starpo_s, mt_grpo, multi_hop)
}


def measure(claim: str, seeds: list[int], folder: Path, given: Json) -> Json:
    arms: dict[str, list[Json]] = defaultdict(list)
    for seed in seeds:
        trial = Trial(folder, seed, given)
        CLAIMS[claim](trial)
        for arm, figures in trial.arms.items():
            arms[arm].append(figures)
    result = {"claim": claim} | compare_arms(arms)
    for arm, own in arms.items():
        for row, figures in zip(result["arms"][arm]["seeds"], own, strict=True):
            row |= {key: figures[key] for key in _KEPT if key in figures}
    write_json(folder / "claim.json", result, indent=True)
    draw([result], folder / "curves.html")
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
