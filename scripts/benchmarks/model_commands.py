"""`train` and `rl` on the real model, for the table of commands.py.

Their floor loads the weights and does the matrix products of the frozen layers: two for each trained token, and one
more if it was also sampled. A prefix that rows share counts once. `rl` scores one task before and after, which
counts against it.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from agentr.config import Engine
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.training.trainable import training_dtype
from benchmarks import rl
from benchmarks.processes import Row, floor, timed

DEMONSTRATIONS = {"small": 4, "large": 64}
RL_STEPS = {"small": 1, "large": 8}
_CALL = "import agentr, json, sys; getattr(agentr, sys.argv[1])(*sys.argv[3:], **json.loads(sys.argv[2]))"


def _write_demonstrations(path: Path, count: int) -> None:
    game, rows = TextCraft(depth=[1, 2]), []
    for task in game.tasks("train")[:count]:
        said = [("system", game.instructions), ("user", game.reset(task, 0))]
        for action in game.demonstration():
            said += [("assistant", f"Action: {action}"), ("user", game.step(action).observation)]
        rows.append({"messages": [{"role": role, "content": content} for role, content in said[:-1]]})
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _both_ways(command: str, settings: dict[str, Any], folder: Path, *arguments: Path) -> dict[str, float]:
    flags = [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
    keywords = json.dumps(settings | {"out": str(folder / "api")})
    return {
        "cli": timed("-m", "agentr", command, *arguments, *flags, "--out", folder / "cli")[0],
        "api": timed("-c", _CALL, command, keywords, *arguments)[0],
    }


def _metrics(run: Path, stage: str) -> list[dict[str, Any]]:
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if row["stage"] == stage]


def model_rows(size: str, folder: Path, model: str) -> Iterator[Row]:
    files = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )
    weights = {"weights": list(files.glob("*.safetensors")), "dtype": str(training_dtype(Engine()))}

    _write_demonstrations(folder / "rows.jsonl", DEMONSTRATIONS[size])
    seconds = _both_ways("train", {"model": model, "train.epochs": 1}, folder / "train", folder / "rows.jsonl")
    (trained,) = _metrics(folder / "train/api", "train")
    least = floor(**weights, body=2 * trained["computed_tokens"], head=2 * trained["trained_tokens"])
    yield from (Row("train", "model", size, way, own, least) for way, own in seconds.items())

    seconds = _both_ways("rl", rl.overrides(model, RL_STEPS[size]) | {"eval.tasks": 1}, folder / "rl")
    replies = sum(step["trained_tokens"] for step in _metrics(folder / "rl/api", "rl"))
    env, tokenizer = rl.FirstTurn(), Tokenizer.from_file(str(files / "tokenizer.json"))
    prompt = fmean(len(tokenizer.encode(env.reset(task, 0))) for task in env.tasks("train")[:20])
    least = floor(**weights, body=3 * (replies + round(prompt * rl.GROUPS * RL_STEPS[size])), head=3 * replies)
    yield from (Row("rl", "model", size, way, own, least) for way, own in seconds.items())
