"""Whole runs through the Python API, and the benchmark's rows."""

import io
import json
import subprocess
import sys
from contextlib import redirect_stdout

import agentr
from agentr.cli.main import main
from gpu_checks.shared import ROOT, Rig, require

_SHAPE = "smollm2-135m"
_VAULT = f"{ROOT}/envs/vault.py:Vault"


def self_train(rig: Rig, backend: str = "transformers") -> str:
    """A random model, which cannot write an action, learns to open vaults, and trains on its own revisions."""
    changes = {
        "backend": backend,
        "env": _VAULT,
        "envs.vault.places": 2,
        "out": str(rig.work / f"self-train-{backend}"),
        "iters": 1,
        "tasks": rig.sized(16, tiny=6),
        "sampling.max_tokens": 12,
        "warm_start": {"demonstrations": 32, "epochs": rig.sized(12, tiny=30), "batch_rows": 8},
        "warm_start.learning_rate": rig.sized(1e-3, tiny=6e-3),
        "search": {"simulations": 3, "width": 4, "rollouts": 4, "depth": 5},
        "train": {"epochs": 1, "batch_rows": 64, "learning_rate": 2e-4},
        "eval": {"tasks": 8, "temperature": 1.0, "recovery": False, "from_failure": False, "validation_tasks": 4},
    }
    first, last = agentr.self_train(**rig.settings(_SHAPE, changes))["iterations"]
    figures = f"scores {first['score']:.2f} after the warm start and {last['score']:.2f} after {last['rows']} rows"
    figures += f", with {last['revision']} revisions"
    require(last["solved_tasks"] and last["revision"], figures)
    return figures


def rl(rig: Rig, backend: str = "transformers", algorithm: str = "grpo") -> str:
    """The engine and the trainer share the card. Every step checks that they are the same policy."""
    out = rig.work / f"rl-{backend}-{algorithm}"
    changes = {
        "backend": backend,
        "out": str(out),
        "sampling.max_tokens": 16,
        "rl.algorithm": algorithm,
        "warm_start.epochs": 40,
        "train.learning_rate": rig.sized(1e-3, tiny=1e-2),
        "rl": {"steps": rig.sized(5, tiny=2), "groups": 4, "group_size": rig.sized(64, tiny=16)},
        "eval.tasks": 8,
    }
    result = agentr.rl(ROOT / "configs/rl-bandit-cpu.toml", **rig.settings(_SHAPE, changes))
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    gaps = [line["logprob_gap"] for line in lines if "logprob_gap" in line]
    require(gaps, "No step made an update.")
    require(result["after"]["invalid_share"] < 0.5, "The policy cannot play.")
    return f"{len(gaps)} updates, with a gap in log-probability of at most {max(gaps):.4f}"


def hand_over(rig: Rig, gib: int, backend: str = "transformers") -> str:
    """`agentr check` searches with Qwen3-8B, trains the longest rows and samples through the adapter, under a cap."""
    changes = {"backend": backend, "env": _VAULT, "tasks": 1, "sampling.max_tokens": 8}
    changes |= {"search.simulations": 1, "search.depth": 1, "search.rollouts": 1}
    options = [f"--set={key}={value}" for key, value in rig.settings("qwen3-8b", changes).items()]
    rig.cap_memory(gib)
    with redirect_stdout(io.StringIO()) as printed:
        main(["check", "--json", *options], standalone_mode=False)
    found = json.loads(printed.getvalue())
    passed = [line for line in found["passed"] if line.startswith(("training", "adapter"))]
    problems = [each for each in found["problems"] if each["check"] != "replies"]  # a random model writes no action
    require(len(passed) == 2 and not problems, f"Problems: {problems}")
    return "; ".join(passed)


def benchmark(rig: Rig, rows: tuple[str, ...]) -> str:
    """Run rows of scripts/bench.py. They take real sizes, so a CPU runs one that needs no model instead."""
    command = [sys.executable, ROOT / "scripts/bench.py", "--json", "--repeats", "1", "--work", rig.work / "bench"]
    command += ["--model", rig.model(_SHAPE), "--only", *rig.sized(rows, tiny=["samples_per_second"])]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    figures = json.loads(done.stdout.splitlines()[-1])
    require(all(figures.values()), f"A row has no figure: {figures}")
    return ", ".join(f"{name} {value:,.2f}" for name, value in figures.items())
