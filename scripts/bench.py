"""Measure Agent-R beside its baselines. docs/results.md explains each row.

.venv/bin/python scripts/bench.py [--json] [--repeats 3] [--only ROW ...]
"""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MANY_TREES = 32
GGUF_KINDS = ("F16", "Q8_0")
ON_REQUEST = ("time_to_score_vs_release",)  # it takes six whole quickstarts
Figures = dict[str, list[float]]


def isolated(function: str, python: str = sys.executable, **arguments: Any) -> Any:
    """Call a function of `benchmarks` in a new process, so that its memory and threads are its own.

    A child's peak memory starts at its parent's, so this process must import nothing large.
    """
    print(f"{function} {arguments}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        call = json.dumps([function, arguments, str(answer)], default=str)
        subprocess.run([python, __file__, "--call", call], stdout=sys.stderr, check=True)
        print(f"  -> {answer.read_text()[:400]}", file=sys.stderr)
        return json.loads(answer.read_text())


def serve_call(call: str) -> None:
    function, arguments, answer = json.loads(call)
    module, name = function.split(".")
    arguments = {key: Path(value) if key in ("work", "folder") else value for key, value in arguments.items()}
    Path(answer).write_text(json.dumps(getattr(importlib.import_module(f"benchmarks.{module}"), name)(**arguments)))


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    return [one / other for one, other in zip(ours, theirs, strict=True)]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.work = options.work.resolve()
        self.repeats = range(options.repeats)
        self._rates: list[float] = []
        self._limits: Figures = {}

    def _need_actor(self) -> None:
        if not (self.work / "actor").exists():
            isolated("generation.prepare", work=self.work, model=self.options.model)

    def _search(self, backend: str, python: str = sys.executable, **changes: Any) -> list[float]:
        self._need_actor()
        size = {"tasks": self.options.tasks, "repeats": self.options.repeats}
        return isolated("generation.search", python, work=self.work, backend=backend, **size | changes)

    def _our_rates(self) -> list[float]:
        self._rates = self._rates or self._search("transformers")
        return self._rates

    def search_vs_sequential(self) -> Figures:
        ours = self._our_rates()
        theirs = isolated("generation.sequential", work=self.work, samples=12, repeats=self.options.repeats)
        return {"search_vs_sequential": ratios(ours, theirs), "search_rate": ours, "sequential_rate": theirs}

    def search_vs_vllm(self) -> Figures:
        python = sys.executable if find_spec("vllm") else self.options.vllm_python
        if not Path(python).exists():
            print(f"search_vs_vllm is skipped: no vLLM here or in {python}. Run scripts/test-vllm.sh.", file=sys.stderr)
            return {"search_vs_vllm": []}
        ours, theirs = self._our_rates(), self._search("vllm", python)
        many = {"tasks": MANY_TREES, "name": "many-trees"}
        ours_many, theirs_many = self._search("transformers", **many), self._search("vllm", python, **many)
        few_ratios, many_ratios = ratios(ours, theirs), ratios(ours_many, theirs_many)
        return {
            "search_vs_vllm": min(few_ratios, many_ratios, key=median),
            "search_vs_vllm_few_trees": few_ratios,
            "search_vs_vllm_many_trees": many_ratios,
            "vllm_rate": theirs,
            "vllm_rate_many_trees": theirs_many,
        }

    def search_vs_llama_cpp(self) -> Figures:
        program = shutil.which(self.options.llama_server)
        if program is None:
            print("search_vs_llama_cpp is skipped: install llama.cpp, or pass --llama-server.", file=sys.stderr)
            return {"search_vs_llama_cpp": []}
        ours, size = self._our_rates(), {"tasks": self.options.tasks, "repeats": self.options.repeats}
        half, q8 = (isolated("llama_cpp.search", work=self.work, program=program, kind=k, **size) for k in GGUF_KINDS)
        return {"search_vs_llama_cpp": ratios(ours, half), "search_vs_llama_cpp_q8": ratios(ours, q8)}

    def decode_vs_limit(self) -> Figures:
        if not self._limits:
            runs = [isolated("limits.against_limits", model=self.options.model, seed=seed) for seed in self.repeats]
            self._limits = {name: [run[name] for run in runs] for name in runs[0]}
        return self._limits

    def prefill_vs_limit(self) -> Figures:
        return self.decode_vs_limit()

    def train_vs_limit(self) -> Figures:
        if not os.environ.get("ALFWORLD_DATA"):
            print("train_vs_limit is skipped: set ALFWORLD_DATA.", file=sys.stderr)
            return {"train_vs_limit": []}
        runs = [isolated("limits.training_against_limit", model=self.options.model, seed=seed) for seed in self.repeats]
        return {name: [run[name] for run in runs] for name in runs[0]}

    def time_to_score_vs_release(self) -> Figures:
        """Run three seeds once, whatever the repeats."""
        return isolated("quickstart.against_release", work=self.work, seeds=3)

    def continuous_batching(self) -> Figures:
        self._our_rates()
        return {"continuous_batching_rate": [isolated("generation.continuous", work=self.work, samples=64)]}

    def _epochs(self, rows: str, dtype: str = "auto") -> list[list[dict[str, float]]]:
        given = {"work": self.work, "rows": rows, "dtype": dtype}
        isolated("training.epoch", trainer="ours", **given | {"rows": "unshared"})  # numba compiles once for each dtype
        return [[isolated("training.epoch", trainer=side, **given) for side in ("ours", "trl")] for _ in self.repeats]

    def train_vs_trl(self) -> Figures:
        self._need_actor()
        rows = isolated("training.choose_rows", work=self.work, tasks=self.options.train_tasks)
        runs, unshared = self._epochs("revisions"), self._epochs("unshared")
        full = runs if runs[0][0]["bits"] == 32 else self._epochs("revisions", "float32")
        return {
            "train_vs_trl_float32": [trl["seconds"] / ours["seconds"] for ours, trl in full],
            "train_dtype_bits": [runs[0][0]["bits"]],
            "train_vs_trl_unshared": [trl["seconds"] / ours["seconds"] for ours, trl in unshared],
            "train_vs_trl": [trl["seconds"] / ours["seconds"] for ours, trl in runs],
            "train_memory_vs_trl": [ours["megabytes"] / trl["megabytes"] for ours, trl in runs],
            "train_tokens_saved": [ours["row_tokens"] / ours["computed_tokens"] for ours, _ in runs],
            "train_seconds": [ours["seconds"] for ours, _ in runs],
            "trl_seconds": [trl["seconds"] for _, trl in runs],
            "train_rows_a_task": [rows["rows"] / rows["tasks"]],
            "tree_file_vs_text": [rows["tree_file_vs_text"]],
        }

    def rl_vs_trl(self) -> Figures:
        given = {"model": self.options.model, "repeats": self.options.repeats}
        ours, theirs = (isolated("rl.steps", trainer=trainer, **given) for trainer in ("ours", "trl"))
        return {
            "rl_vs_trl": ratios(ours["rates"], theirs["rates"]),
            "rl_episodes_per_second": ours["rates"],
            "trl_episodes_per_second": theirs["rates"],
            "rl_reply_tokens_vs_trl": ratios(ours["reply_tokens"], theirs["reply_tokens"]),
        }

    def engine_busy(self) -> Figures:
        return {"engine_busy": [isolated("overhead.engine_busy") for _ in self.repeats]}

    def samples_per_second(self) -> Figures:
        reports = [self._stages(16, {}, ["search"])[0] for _ in self.repeats]
        return {"samples_per_second": [report["model_calls"] / report["seconds"] for report in reports]}

    @staticmethod
    def _stages(tasks: int, search: dict[str, int], names: list[str]) -> list[dict[str, float]]:
        with tempfile.TemporaryDirectory() as folder:
            return [isolated("overhead.stage", folder=folder, name=name, tasks=tasks, search=search) for name in names]

    def agent_calls_per_second(self) -> Figures:
        runs = [isolated("agent_calls.rates", client="http", tasks=48) for _ in self.repeats]
        real = [isolated("agent_calls.rates", client="openai", tasks=16) for _ in self.repeats]
        return {
            "agent_calls_per_second": [run["calls"] for run in runs],
            "agent_new_turns_per_second": [run["turns"] for run in runs],
            "agent_calls_per_second_openai": [run["calls"] for run in real],
        }

    def worst_command_vs_floor(self) -> Figures:
        """Measure the table once, whatever the repeats."""
        return isolated("commands.figures", model=self.options.model)

    def growth(self) -> Figures:
        figures: Figures = {}
        few, stages = {"simulations": 2, "rollouts": 2, "depth": 8}, ["search", "splice"]
        sizes = {"tasks": [(80, few), (800, few)], "nodes": [(1, {"simulations": n}) for n in (12, 120)]}
        for _ in self.repeats:
            worst = 0.0
            for axis, pair in sizes.items():
                small, large = (self._stages(tasks, search, stages) for tasks, search in pair)
                to_tenfold = 10 * small[0]["nodes"] / large[0]["nodes"] if axis == "nodes" else 1
                for name, before, after in zip(stages, small, large, strict=True):
                    time = after["processor_seconds"] / before["processor_seconds"] * to_tenfold
                    figures.setdefault(f"growth_{name}_time_{axis}", []).append(time)
                    memory = after["megabytes"] / before["megabytes"]
                    figures.setdefault(f"growth_{name}_memory_{axis}", []).append(memory)
                    worst = max(worst, time)
                if axis == "tasks":
                    calls = large[1]["judge_calls"] / large[1]["nodes_judged"]
                    figures.setdefault("judge_calls_vs_nodes", []).append(calls)
            figures.setdefault("growth", []).append(worst)
        return figures


ROWS: dict[str, Callable[[Bench], Figures]] = {
    row.__name__: row
    for row in (
        Bench.decode_vs_limit,
        Bench.prefill_vs_limit,
        Bench.train_vs_limit,
        Bench.search_vs_sequential,
        Bench.search_vs_llama_cpp,
        Bench.search_vs_vllm,
        Bench.continuous_batching,
        Bench.train_vs_trl,
        Bench.rl_vs_trl,
        Bench.engine_busy,
        Bench.samples_per_second,
        Bench.agent_calls_per_second,
        Bench.worst_command_vs_floor,
        Bench.growth,
        Bench.time_to_score_vs_release,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print each row's median as one JSON object")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", nargs="+", choices=ROWS, default=[r for r in ROWS if r not in ON_REQUEST], metavar="ROW"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tasks", type=int, default=4, help="trees in each repeat of a real search")
    parser.add_argument("--train-tasks", type=int, default=1, help="tasks whose revisions make the epoch")
    parser.add_argument("--work", type=Path, help="keeps the warm-started actor; default: runs/bench/MODEL")
    parser.add_argument("--vllm-python", default=str(ROOT / ".venv-vllm/bin/python"))
    parser.add_argument("--llama-server", default="llama-server", help="the program; llama-quantize lies beside it")
    parser.add_argument("--call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        serve_call(options.call)
        return
    options.work = options.work or ROOT / "runs" / "bench" / Path(options.model).name
    bench = Bench(options)
    figures = {name: values for row in options.only for name, values in ROWS[row](bench).items()}
    lines = [
        f"{name:40} {median(values):10.2f}   {min(values):.2f} to {max(values):.2f}" if values else f"{name:40} skipped"
        for name, values in figures.items()
    ]
    print("\n".join(lines), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps({name: median(values) if values else None for name, values in figures.items()}))


if __name__ == "__main__":
    main()
