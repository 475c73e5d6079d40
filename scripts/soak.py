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
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(Path(__file__).parents[1]))

import transformers.models.llama.modeling_llama  # noqa: F401
from safetensors.numpy import load_file

import agentr.commands.self_train
import agentr.training.trainer  # noqa: F401
from agentr.cli.main import main as command_line
from agentr.samplers.base import Completion, Request
from agentr.store.run import Run
from tests import tiny
from tests.commands.support import stored
from tests.support import VAULT, sets, vault_player

STAGES = ("search", "splice", "train", "eval")
TASKS, TOLERANCE = 4, 1e-5
SETTINGS = {
    "search": {"simulations": 4, "rollouts": 3, "depth": 5},
    "splice": {"max_pairs": 3, "max_good": 1, "verdict_rows": 1},
    "warm_start": {"demonstrations": 4, "batch_rows": 1},
    "train": {"epochs": 2, "rank": 2, "batch_rows": 2, "learning_rate": 0.01},
    "eval": {"tasks": 6},
}
FORK = multiprocessing.get_context("fork")


class Player:
    """Its replies depend on the seed and on which iteration's adapter it was given, so a stale one shows."""

    version = 0

    async def use(self, adapter: Path | None) -> None:
        self.version = 1 + int(adapter.parent.name.removeprefix("iter-")) if adapter else 0

    async def sample(self, request: Request) -> Completion:
        await asyncio.sleep(random.SystemRandom().uniform(0, 0.01))
        return Completion(vault_player(replace(request, seed=request.seed + self.version)))

    async def release(self) -> None:
        self.version = -1

    close = release


def forked(work: Callable[..., object], *arguments: object) -> BaseProcess:
    process = FORK.Process(target=work, args=arguments)
    process.start()
    return process


def self_train(run: Run, model: Path, iterations: int) -> None:
    with run.folder.with_suffix(".log").open("a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    flat = {f"{section}.{key}": value for section, values in SETTINGS.items() for key, value in values.items()}
    given = ["--iters", iterations, "--env", VAULT, "--model", model, "--tasks", TASKS, "--out", run.folder]
    with patch("agentr.samplers.backends.make_sampler", lambda *_: Player()):
        command_line(["self-train", *map(str, given), "--concurrency", "8", *sets(**flat, checkpoint_seconds=0)])


def stage_of(run: Run, iterations: int) -> tuple[int, str] | None:
    """The first piece of work whose final name does not exist."""
    for iteration in map(run.iteration, range(iterations + 1)):
        done = {
            "search": not iteration.number or len(iteration.tree_paths()) == TASKS,
            "splice": not iteration.number or iteration.splice_report.exists(),
            "train": iteration.adapter.exists(),
            "eval": iteration.evaluation.exists(),
        }
        if left := [stage for stage in STAGES if not done[stage]]:
            return iteration.number, left[0]
    return None


def require_success(process: BaseProcess, run: Run) -> None:
    process.join()
    if process.exitcode:
        sys.exit(f"self-train ended with {process.exitcode}:\n{run.folder.with_suffix('.log').read_text()[-3000:]}")


def unbroken(run: Run, model: Path, iterations: int) -> dict[object, float]:
    """How long each piece of work takes."""
    seconds: dict[object, float] = defaultdict(float)
    process, last = forked(self_train, run, model, iterations), time.monotonic()
    while process.is_alive():
        stage = stage_of(run, iterations)
        time.sleep(0.003)
        seconds[stage] += time.monotonic() - last
        last = time.monotonic()
    require_success(process, run)
    return seconds


def broken(
    run: Run, model: Path, iterations: int, seconds: dict[object, float], owed: Counter[str], rng: random.Random
) -> Counter[str]:
    """Run to the end, killing it in the stages that are still `owed` a kill. Counts the checkpoints found after."""
    found: Counter[str] = Counter()
    process, seen, deadline = forked(self_train, run, model, iterations), None, 0.0
    while process.is_alive():
        if (stage := stage_of(run, iterations)) != seen:
            seen, deadline = stage, time.monotonic() + rng.uniform(0, 1.5 * seconds[stage])
        if stage and owed[stage[1]] and time.monotonic() > deadline:
            process.kill()
            process.join()
            if (hit := stage_of(run, iterations)) and owed[hit[1]]:
                owed[hit[1]] -= 1
                iteration = run.iteration(hit[0])
                found["tree_checkpoints"] += len(list(iteration.tree_checkpoints.glob("*/[!.]*.json")))
                found["training_checkpoints"] += iteration.checkpoint.exists()
            process, seen = forked(self_train, run, model, iterations), None
        time.sleep(0.003)
    require_success(process, run)
    return found


def adapter_gap(run: Run, reference: Run) -> float:
    """The largest difference in any adapter's weights. Any other difference ends the script."""
    ours, theirs = stored(run.folder), stored(reference.folder)
    if differing := [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]:
        sys.exit(f"After the kills, these differ: {', '.join(sorted(differing))}")
    if litter := list(run.folder.rglob("*.partial")):
        sys.exit(f"Left behind: {litter}")
    gaps = []
    for expected in reference.iterations():
        pair = (run.iteration(expected.number), expected)
        first, second = (json.loads(iteration.evaluation.read_text())["episodes"] for iteration in pair)
        if first != second:
            sys.exit(f"The evaluations of iteration {expected.number} differ.")
        first, second = (load_file(iteration.adapter / "adapter_model.safetensors") for iteration in pair)
        if not any(abs(weight).max() > 100 * TOLERANCE for name, weight in second.items() if "lora_B" in name):
            sys.exit("The adapter has hardly been trained, so comparing it shows nothing.")
        gaps += [float(abs(first[name] - second[name]).max()) for name in second]
    return max(gaps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="spread evenly over the four stages")
    parser.add_argument("--iters", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    options = parser.parse_args()
    rng, began = random.Random(options.seed), time.monotonic()
    kills = Counter(STAGES[number % len(STAGES)] for number in range(options.kills))
    owed, found, gaps = kills.copy(), Counter[str](), []
    with TemporaryDirectory() as folder:
        model, reference = Path(folder, "model"), Run(Path(folder, "unbroken"))
        forked(tiny.save, model).join()  # a fork after torch has computed can hang
        seconds = unbroken(reference, model, options.iters)
        while +owed:
            if len(gaps) > 5 * options.kills:
                sys.exit(f"These stages end too quickly to be hit: {', '.join(+owed)}")
            run = Run(Path(folder, f"broken-{len(gaps)}"))
            found.update(broken(run, model, options.iters, seconds, owed, rng))
            gaps.append(adapter_gap(run, reference))
    report = {"kills": kills, "runs": len(gaps), **found, "adapter_gap": max(gaps, default=0.0)}
    print(json.dumps(report | {"seconds": round(time.monotonic() - began)}))
    if report["adapter_gap"] > TOLERANCE:
        sys.exit(f"An adapter differs by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
