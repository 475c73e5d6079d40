"""Try everything that needs a GPU, on one card, in about ten minutes.

scripts/setup.sh 4bit && .venv/bin/python scripts/gpu_checklist.py [--only ITEM ...]

With --cpu, the same items run small and without CUDA. That tests this script, and proves nothing about a GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 600  # for any one item


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(otherwise)


def last_line(*words: object) -> Any:
    """Run Python, and read the JSON that it prints last."""
    done = subprocess.run([sys.executable, *map(str, words)], stdout=subprocess.PIPE, text=True, cwd=ROOT)
    require(done.returncode == 0, f"Exit status {done.returncode}. {done.stdout}")
    return json.loads(done.stdout.splitlines()[-1])


class Checklist:
    def __init__(self, cpu: bool, work: Path) -> None:
        self.cpu, self.work = cpu, work
        self.backend = "transformers" if cpu else "vllm"

    def _model(self) -> str:
        """Where nothing has to be learnt, a CPU takes a random model of two layers."""
        if not self.cpu:
            return MODEL
        sys.path.insert(0, str(ROOT))
        from tests import tiny

        return tiny.save(self.work / "tiny", hidden_size=64, intermediate_size=128, max_position_embeddings=2048)

    def _agentr(self, *words: object, **settings: object) -> Any:
        # Without CUDA graphs, vLLM starts in a fraction of the time.
        settings |= {"engine__device": "cpu"} if self.cpu else {"engine__vllm__enforce_eager": "true"}
        sets = [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]
        return last_line("-m", "agentr", *words, "--backend", self.backend, "--json", *sets)

    def _trainer(self, **train: object) -> Any:
        from agentr.config import load_settings
        from agentr.training.factory import open_trainer

        changes = {"model": self._model(), "engine.device": "cpu" if self.cpu else "cuda", "train": train}
        return open_trainer(load_settings(overrides=changes), None, 0)

    @staticmethod
    def _rows(length: int) -> list[Any]:
        """Two rows that share their first half."""
        import numpy as np

        from agentr.training.examples import Example, Tokens

        first, half = np.arange(length, dtype=np.int32) % 50 + 100, length // 2
        rows = (first, np.concatenate([first[:half], first[half:] + 100]))
        return [Example((Tokens(ids, np.arange(half, length)),)) for ids in rows]

    def flex_attention(self) -> str:
        """Packed gradients equal those of separate rows, below and above the kernels' block of 128 tokens."""
        import torch

        from agentr.training.objectives import Sft

        found: dict[bool, list[Any]] = {True: [], False: []}
        for packing, gradients in found.items():
            with self._trainer(packing=packing) as trainer:
                require(trainer.scorer.packed == packing, "The rows were not packed.")
                require(self.cpu or trainer.scorer.flex == packing, "FlexAttention was not used.")
                for length in (16, 30, 60, 200, 1000):
                    trainer.backward(self._rows(length), Sft())
                    gradients.append(torch.cat([each.grad.flatten() for each in trainer.parameters.values()]))
                    trainer.update(0.0)
        error = max(float((one - two).norm() / two.norm()) for one, two in zip(*found.values(), strict=True))
        require(error < 0.2, f"The gradients differ by {error:.2f} of their norm.")  # bfloat16 rounds coarsely
        return f"gradients within {error:.3f} of separate rows'{', by dense blocks' * self.cpu}"

    def four_bits(self) -> str:
        from agentr.training.objectives import Sft

        require(find_spec("bitsandbytes"), "bitsandbytes is not installed. Run scripts/setup.sh 4bit.")
        with self._trainer(load_in_4bit=True) as trainer:
            require(trainer.scorer.model.is_loaded_in_4bit, "The model was not quantised.")
            losses = []
            for _ in range(8):
                losses.append(trainer.backward(self._rows(200), Sft())["loss"])
                trainer.update(1e-3)
        fell = f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}"
        require(losses[-1] < 0.9 * losses[0], fell)
        return fell

    def hand_over(self) -> str:
        """The engine gives way to the trainer, comes back, and samples through the new adapter."""
        given = ("--config", "quickstart", "--model", self._model(), "--tasks", 1)
        found = self._agentr("check", *given, search__simulations=1, search__depth=1, train__rank=64)
        agreed = [line for line in found["passed"] if line.startswith("adapter")]
        require(agreed, f"The adapter was not checked: {found['notes']}")
        return f"on {self.backend}, {agreed[0]}"

    def quickstart(self) -> str:
        small = {"tasks": 6, "iters": 1, "warm_start__epochs": 1, "eval__tasks": 2, "splice__judge": "end"}
        small |= {"eval__recovery": "false", "eval__from_failure": "false", "search__simulations": 1}
        given = ("--config", "quickstart", "--out", self.work / "quickstart")
        self._agentr("self-train", *given, **small if self.cpu else {})
        stored = sorted((self.work / "quickstart").glob("iter-*/eval.json"))
        scores = [json.loads(path.read_text())["score"] for path in stored]
        require(len(scores) > 1 and (self.cpu or scores[-1] > scores[0]), f"The score did not rise: {scores}")
        return f"scores {' to '.join(f'{score:.2f}' for score in scores)}"

    def rl(self) -> str:
        """The engine and the trainer share the card. Every step checks that they are the same policy."""
        given = ("--config", "configs/rl-bandit-cpu.toml", "--model", self._model(), "--out", self.work / "rl")
        small = {"rl__group_size": 8, "eval__tasks": 8} | ({"train__learning_rate": 1e-2} if self.cpu else {})
        self._agentr("rl", *given, "--steps", 3, **small)
        lines = map(json.loads, (self.work / "rl/metrics.jsonl").read_text().splitlines())
        gaps = [line["logprob_gap"] for line in lines if "logprob_gap" in line]
        require(gaps, "No step made an update.")
        return f"{len(gaps)} updates, with a gap in log-probability of at most {max(gaps):.3f}"

    def benchmark(self) -> str:
        row = "engine_busy" if self.cpu else "search_vs_sequential"  # the first needs no model
        figures = last_line("scripts/bench.py", "--json", "--repeats", 1, "--work", self.work / "bench", "--only", row)
        return ", ".join(f"{name} {value:.2f}" for name, value in figures.items())


ITEMS = ("flex_attention", "four_bits", "hand_over", "quickstart", "rl", "benchmark")


def run_apart(item: str, cpu: bool) -> bool:
    """In a process of its own, since an error in CUDA spoils all that follows it."""
    started, command = time.monotonic(), [sys.executable, __file__, "--here", item, *["--cpu"] * cpu]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=SECONDS)
        passed = done.returncode == 0
        said = done.stdout.strip().rpartition("\n")[2] if passed else "see its output above"
    except subprocess.TimeoutExpired:
        passed, said = False, "it ran out of time"
    print(f"{'ok' if passed else 'FAILED':7}{item:16}{time.monotonic() - started:4.0f} s  {said}", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--only", nargs="+", choices=ITEMS, default=ITEMS)
    parser.add_argument("--here", choices=ITEMS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        with tempfile.TemporaryDirectory() as work:
            print(getattr(Checklist(options.cpu, Path(work)), options.here)())
        return
    if not options.cpu:
        import torch

        from agentr.model.gpu import idle_gpu

        require(torch.cuda.is_available(), idle_gpu() or "There is no GPU. Pass --cpu for the small form.")
    results = [run_apart(item, options.cpu) for item in options.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
