"""Kill `self-train` with SIGKILL at random moments, and compare what it resumes to with an unbroken run.

The sampler is deterministic, and the trainer is the real one, on a tiny model. Each attempt is forked from this
process, which has imported torch once.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import shutil
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers.models.llama.modeling_llama  # noqa: F401
from safetensors.numpy import load_file

import agentr.commands.self_train
import agentr.training.trainer  # noqa: F401
from agentr.cli.main import main as command_line
from agentr.samplers.base import Completion, Request
from agentr.store.best import standings
from agentr.store.run import Run
from agentr.store.samples import read_samples
from tests import tiny
from tests.commands.support import family_of, stored, survivors, wait_until
from tests.support import ROOT, VAULT, choosing, sets, vault_player

STAGES = ("search", "splice", "train", "eval", "validation")
FORK = multiprocessing.get_context("fork")
SMALL = sets(
    search__simulations=4, search__rollouts=3, search__depth=5, splice__max_pairs=3, splice__max_good=1,
    train__epochs=2, train__rank=2, train__batch_rows=2, train__learning_rate=0.01, eval__tasks=6,
)  # fmt: skip


@dataclass(frozen=True)
class Case:
    """A kind of run. In `arguments`, FOLDER stands for the folder that holds the runs."""

    arguments: list[str]
    player: Callable[[Request], str]
    tasks: int = 4
    stages: tuple[str, ...] = STAGES
    fixture: Path | None = None  # a run of the first release, with one iteration, from which this one goes on
    tolerance: float = 1e-5
    guided: bool = False


CASES = {
    "plain": Case(
        ["--env", VAULT, *SMALL, *sets(splice__verdict_rows=1, warm_start__demonstrations=4, warm_start__batch_rows=1)],
        vault_player,
    ),
    "guided": Case(
        ["--env", "tests.worlds:GuidedLamp", *SMALL, *sets(guide__source="expert", eval__max_turns=5)],
        choosing("burn", "burn", "dance", "look", "take"),
        guided=True,
    ),
    "migrated": Case(
        ["--config", str(ROOT / "tests/fixtures/run-format-1.toml")],
        choosing("take", "strike", "take", "strike", "burn"),
        tasks=2,
        stages=STAGES[:-1],
        fixture=ROOT / "tests/fixtures/run-format-1",
        tolerance=1e-6,  # its learning rate is low
    ),
    "agent": Case(
        [
            *("--env", "agent", *SMALL, "--judge", "end"),
            *sets(envs__agent__tasks="FOLDER/tasks.jsonl", search__simulations=2, search__rollouts=2),
            *sets(envs__agent__command=json.dumps([sys.executable, "-S", str(ROOT / "tests/commands/soak_agent.py")])),
        ],
        choosing("take", "strike", "take", "strike", "dance"),
        tasks=2,
    ),
}


class Player:
    """Its replies depend on the seed and on which iteration's adapter it was given, so a stale one shows."""

    def __init__(self, play: Callable[[Request], str]) -> None:
        self.play, self.version = play, 0

    async def use(self, adapter: Path | None) -> None:
        self.version = 1 + int(adapter.parent.name.removeprefix("iter-")) if adapter else 0

    async def sample(self, request: Request) -> Completion:
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.01))
        return Completion(self.play(replace(request, seed=request.seed + self.version)))

    async def release(self) -> None:
        self.version = -1

    close = release


def forked(work: Callable[..., object], *arguments: object) -> BaseProcess:
    process = FORK.Process(target=work, args=arguments)
    process.start()
    return process


class Soak:
    def __init__(self, case: Case, folder: Path, model: Path, iterations: int) -> None:
        self.case, self.folder, self.model = case, folder, model
        self.first = 2 if case.fixture else 0
        self.last = iterations + bool(case.fixture)
        self.seconds: dict[object, float] = defaultdict(float)  # that each piece of work takes
        folder.mkdir()
        rows = ({"id": f"{split}-{n}", "split": split} for split in ("train", "validation", "test") for n in range(2))
        (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def new_run(self, name: str) -> Run:
        run = Run(self.folder / name)
        if self.case.fixture:
            shutil.copytree(self.case.fixture, run.folder)
            run.config.write_text(run.config.read_text().replace('"tiny-model"', json.dumps(str(self.model))))
        return run

    def self_train(self, run: Run) -> None:
        with run.folder.with_suffix(".log").open("a") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        own = [each.replace("FOLDER", str(self.folder)) for each in self.case.arguments]
        given = ["--iters", self.last, "--model", self.model, "--tasks", self.case.tasks, "--out", run.folder]
        with patch("agentr.samplers.backends.make_sampler", lambda *_: Player(self.case.player)):
            command_line(["self-train", *own, *map(str, given), "--concurrency", "8", *sets(checkpoint_seconds=0)])

    def stage_of(self, run: Run) -> tuple[int, str] | None:
        """The first piece of work whose final name does not exist."""
        for iteration in map(run.iteration, range(self.first, self.last + 1)):
            warm = any("warm_start" in each for each in self.case.arguments)
            done = {
                "search": not iteration.number or len(iteration.tree_paths()) == self.case.tasks,
                "splice": not iteration.number or iteration.splice_report.exists(),
                "train": not (iteration.number or warm) or iteration.adapter.exists(),
                "eval": iteration.evaluation.exists(),
                "validation": iteration.validation.exists(),
            }
            if left := [stage for stage in self.case.stages if not done[stage]]:
                return iteration.number, left[0]
        return None

    def unbroken(self, run: Run) -> None:
        process, last = forked(self.self_train, run), time.monotonic()
        while process.is_alive():
            stage = self.stage_of(run)
            time.sleep(0.003)
            self.seconds[stage] += time.monotonic() - last
            last = time.monotonic()
        require_success(process, run)
        if self.case.guided and not any(row.guide for row in read_samples(run.iteration(1).samples)):
            sys.exit("No row was guided, so this case shows nothing.")

    def broken(self, run: Run, owed: Counter[str], rng: random.Random) -> Counter[str]:
        """Run to the end, killing it in the stages that are still `owed` a kill. Counts what is found after."""
        found: Counter[str] = Counter()
        process, seen, deadline = forked(self.self_train, run), None, 0.0
        while process.is_alive():
            if (stage := self.stage_of(run)) != seen:
                seen, deadline = stage, time.monotonic() + rng.uniform(0, 1.5 * self.seconds[stage])
            if stage and owed[stage[1]] and time.monotonic() > deadline:
                found["programs_ended"] += kill(process)
                if (hit := self.stage_of(run)) and owed[hit[1]]:
                    owed[hit[1]] -= 1
                    iteration = run.iteration(hit[0])
                    found["tree_checkpoints"] += len(list(iteration.tree_checkpoints.glob("*/[!.]*.json")))
                    found["training_checkpoints"] += iteration.checkpoint.exists()
                process, seen = forked(self.self_train, run), None
            time.sleep(0.003)
        require_success(process, run)
        return found

    def adapter_gap(self, run: Run, reference: Run) -> float:
        """The largest difference in any adapter's weights. Any other difference ends the script."""
        ours, theirs = results_of(run), results_of(reference)
        if differing := [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]:
            sys.exit(f"After the kills, these differ: {', '.join(sorted(differing))}")
        if litter := list(run.folder.rglob("*.partial")):
            sys.exit(f"Left behind: {litter}")
        gaps = []
        for expected in reference.iterations():
            if expected.number >= self.first and expected.adapter.exists():
                pair = (run.iteration(expected.number), expected)
                first, second = (load_file(iteration.adapter / "adapter_model.safetensors") for iteration in pair)
                moved = max(abs(weight).max() for name, weight in second.items() if "lora_B" in name)
                if moved <= 100 * self.case.tolerance:
                    sys.exit("The adapter has hardly been trained, so comparing it shows nothing.")
                gaps += [float(abs(first[name] - second[name]).max()) for name in second]
        return max(gaps)

    def run(self, count: int, rng: random.Random) -> dict[str, Any]:
        kills = Counter(self.case.stages[number % len(self.case.stages)] for number in range(count))
        owed, found, gaps = kills.copy(), Counter[str](), list[float]()
        self.unbroken(reference := self.new_run("unbroken"))
        while +owed:
            if len(gaps) > 5 * count:
                sys.exit(f"These stages end too quickly to be hit: {', '.join(+owed)}")
            found.update(self.broken(run := self.new_run(f"broken-{len(gaps)}"), owed, rng))
            gaps.append(self.adapter_gap(run, reference))
        if max(gaps, default=0.0) > self.case.tolerance:
            sys.exit(f"An adapter differs by {max(gaps)}, which is more than {self.case.tolerance}.")
        harmful = len(standings(reference).harm)
        return {"kills": kills, "runs": len(gaps), **found, "harmful": harmful, "adapter_gap": max(gaps, default=0.0)}


def kill(process: BaseProcess) -> int:
    """Returns how many processes it had started. They must all end by themselves."""
    family = family_of(process)
    process.kill()
    process.join()
    wait_until(lambda: not survivors(family), seconds=30)
    return len(family)


def require_success(process: BaseProcess, run: Run) -> None:
    process.join()
    if process.exitcode:
        sys.exit(f"self-train ended with {process.exitcode}:\n{run.folder.with_suffix('.log').read_text()[-3000:]}")


def results_of(run: Run) -> dict[str, object]:
    results: dict[str, object] = {**stored(run.folder), "the best iteration": standings(run).best}
    for pattern in ("eval.json", "validation.json", "transcripts.jsonl"):
        for path in run.folder.glob(f"iter-*/{pattern}"):
            text = path.read_text()
            results[f"{path.parent.name}/{pattern}"] = json.loads(text)["episodes"] if path.suffix == ".json" else text
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="for each case, spread evenly over its stages")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--iters", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    options = parser.parse_args()
    rng = random.Random(options.seed)
    with TemporaryDirectory() as folder:
        model = Path(folder, "model")
        forked(tiny.save, model).join()  # a fork after torch has computed can hang
        for name in options.cases:
            began = time.monotonic()
            report = Soak(CASES[name], Path(folder, name), model, options.iters).run(options.kills, rng)
            print(json.dumps({"case": name, **report, "seconds": round(time.monotonic() - began)}), flush=True)


if __name__ == "__main__":
    main()
