"""Every command against its floor, in processor time with its children.

The model is scripted and instant, and the settings are the defaults, but for 12 turns and, on the small inputs, one
simulation. Each floor is a process of floors.py, which also writes what the command wrote.

- start-up: `import click` for `--help`, and bare Python for `import agentr`.
- `check`, with no model: the environment or the agent, alone, opens each task once.
- `eval`, `diagnose`, `build-trees`: it plays plain episodes alone, one step for each reply of the model. Whatever the
  command replays to return to a state, or to test a reward, counts against the command.
- `splice`: parsing the trees, and one step for each reply in the revisions.
- `import`, `export`, `show --failures`: parsing the input. `show`: parsing one row.
- `show --model`: parsing its rows, and encoding and decoding their text with `tokenizers`, with no chat template.
- `report`: parsing the episodes and rows, and compressing them at zlib's quickest level.
- `train`, `rl`: the real model's matrix products, as model_commands.py counts them.

cd scripts && python -m benchmarks.commands [--sizes small large] [--groups start builtin logs ...] [--keep DIR]
"""

import argparse
import json
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agentr.envs.builtin.textcraft.env import TextCraft
from benchmarks import walker
from benchmarks.model_commands import model_rows
from benchmarks.processes import Row, floor, timed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = ("small", "large")
TURNS = 12
# On the large inputs: the tasks that are evaluated, those that are diagnosed and those that are searched.
TASKS = {"builtin": (1600, 400, 200), "function": (400, 60, 20), "command": (40, 8, 2), "mcp": (400, 40, 10)}
SMALL_TASKS = (4, 4, 1)
COPIES = {"small": 1, "large": 20}  # of each of TextCraft's goals
EPISODES = {"small": 40, "large": 4000}
GROUPS = ("start", *TASKS, "logs", "model")
SHOWN_ROWS = {"small": 20, "large": 200}


def data_files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.suffix in (".json", ".jsonl", ".parquet")]


def start_rows() -> Iterator[Row]:
    pairs = {"cli": (("-m", "agentr", "--help"), "import click"), "api": (("-c", "import agentr"), "pass")}
    for way, (ours, least) in pairs.items():
        seconds = [min(timed(*arguments)[0] for _ in range(3)) for arguments in (ours, ("-c", least))]
        yield Row("start-up", "start", "small", way, *seconds)


def write_settings(group: str, size: str, folder: Path, tasks: int) -> Path:
    listed, program = folder / "tasks.jsonl", [sys.executable, walker.__file__]
    rows = (
        {"id": f"{split}-{number}", "split": split, "prompt": f"{walker.PROMPT} This is {split} walk {number}."}
        for split in ("train", "test")
        for number in range(tasks)
    )
    listed.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    tools = {"command": [*program, "mcp"], "reward": f"{walker.__file__}:reward", "stateless": True}
    env, name, options = {
        "builtin": ("benchmarks.crafter:Endless", "endless", {"depth": [1, 2], "copies": COPIES[size]}),
        "function": ("agent", "agent", {"function": f"{walker.__file__}:play", "tasks": str(listed)}),
        "command": ("agent", "agent", {"command": program, "tasks": str(listed)}),
        "mcp": ("mcp", "mcp", tools | {"tasks": str(listed)}),
    }[group]
    settings = {"env": env, "search.depth": TURNS, "eval.max_turns": TURNS}
    if size == "small":
        settings["search.simulations"] = 1
    settings |= {f"envs.{name}.{key}": value for key, value in options.items()}
    path = folder / "settings.toml"
    path.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    return path


def playing_rows(group: str, size: str, folder: Path) -> Iterator[Row]:
    """Time the commands that play. Their floor takes one step for each reply of the model."""
    evaluated, diagnosed, searched = TASKS[group] if size == "large" else SMALL_TASKS
    config, count = write_settings(group, size, folder, evaluated), folder / "count"
    player = {"player": group, "turns": TURNS if group == "builtin" else walker.STEPS + 1}
    goals = TextCraft(depth=[1, 2]).tasks

    def both_ways(command: str, function: str, flags: list[object], keywords: dict[str, Any]) -> dict[str, float]:
        """`{way}` in a folder's name stands for cli or api."""
        calls = {"cli": [command, *map(str, flags)], "api": [function, json.dumps(keywords, default=str)]}
        return {
            way: timed("-m", "benchmarks.scripted", count, way, *(word.replace("{way}", way) for word in words))[0]
            for way, words in calls.items()
        }

    checked = timed("-m", "agentr", "check", "--config", config)[0]
    tasks = len(goals("train") + goals("test")) * COPIES[size] if group == "builtin" else 2 * evaluated
    yield Row("check", group, size, "cli", checked, floor(player=group, turns=1, steps=tasks))
    for command, function, tasks, setting in (
        ("eval", "evaluate", evaluated, "eval.tasks"),
        ("diagnose", "diagnose", diagnosed, "eval.tasks"),
        ("build-trees", "build_trees", searched, "tasks"),
    ):
        out = folder / f"{command}-{{way}}"
        flags = ["--config", config, "--model", "scripted", "--tasks", tasks, "--out", out]
        seconds = both_ways(
            command, function, flags, {"config": config, "model": "scripted", setting: tasks, "out": out}
        )
        least = floor(**player, steps=int(count.read_text()), writes=data_files(folder / f"{command}-api"))
        yield from (Row(command, group, size, way, own, least) for way, own in seconds.items())
    seconds = both_ways("splice", "splice", [out, "--config", config], {"run": out, "config": config})
    iteration = folder / "build-trees-api/iter-01"
    written = [iteration / "samples.jsonl", iteration / "preferences.jsonl"]
    rows = map(json.loads, written[0].read_text().splitlines())
    replayed = (message for row in rows if row["kind"] != "good" for message in row["messages"])
    steps = sum(message["role"] == "assistant" for message in replayed)
    least = floor(**player, steps=steps, reads=data_files(iteration / "trees"), writes=written)
    yield from (Row("splice", group, size, way, own, least) for way, own in seconds.items())


def write_log(path: Path, episodes: int) -> None:
    """Write a support agent's log, shaped like tau-bench's: 26 messages and 17 kB to an episode, four to a task."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 9))) for _ in range(3000)]
    lines = [" ".join(rng.choices(words, k=12)) for _ in range(5000)]

    def text(length: int) -> str:
        return "\n".join(rng.choices(lines, k=length))

    policy = text(75)
    with path.open("w") as stream:
        for number in range(episodes):
            asked = {"role": "user", "content": f"Change booking {number // 4}."}
            messages: list[dict[str, Any]] = [{"role": "system", "content": policy}, asked]
            for step in range(6):
                function = {"name": f"tool_{rng.randrange(9)}", "arguments": json.dumps({"id": rng.choice(words)})}
                result = "Error: not found" if rng.random() < 0.05 else json.dumps({"found": text(10).splitlines()})
                messages += [
                    {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{step}", "function": function}]},
                    {"role": "tool", "tool_call_id": f"c{step}", "content": result},
                    {"role": "assistant", "content": text(5)},
                    {"role": "user", "content": text(2)},
                ]
            row = {"task_id": number // 4, "reward": float(rng.random() < 0.4), "messages": messages}
            stream.write(f"{json.dumps(row)}\n")


def log_rows(size: str, folder: Path, model: str) -> Iterator[Row]:
    """Time the commands that only read and write files. They have no Python API."""
    from huggingface_hub import hf_hub_download

    log, run, data = folder / "log.jsonl", folder / "run", folder / "data"
    samples, transcripts = run / "iter-01/samples.jsonl", run / "iter-01/transcripts.jsonl"
    tokenizer = Path(model, "tokenizer.json") if Path(model).is_dir() else hf_hub_download(model, "tokenizer.json")
    most = SHOWN_ROWS[size]
    shown = {"reads": [samples], "rows": most, "tokenizer": tokenizer}
    write_log(log, EPISODES[size])
    for name, arguments, work in (
        ("import", [log, "--out", run], lambda: {"reads": [log], "writes": data_files(run)}),
        ("show", [run], lambda: {"reads": [samples], "rows": 1}),
        ("show --failures", [run], lambda: {"reads": [transcripts]}),
        (
            "show --model",
            [model, samples, "--limit", most],
            lambda: shown,
        ),
        ("report", [run], lambda: {"compresses": [transcripts, samples]}),
        ("export", [run, "--to", data], lambda: {"reads": [samples], "writes": data_files(data)}),
    ):
        seconds = timed("-m", "agentr", *name.split(), *arguments)[0]
        yield Row(name, "logs", size, "cli", seconds, floor(**work()))


def table(
    model: str = MODEL, sizes: tuple[str, ...] = SIZES, groups: tuple[str, ...] = GROUPS, keep: Path | None = None
) -> list[Row]:
    """Print each row as it is measured, and return them all."""
    timed("-m", "compileall", "-q", Path(__file__).parent, Path(__file__).parents[2] / "agentr")
    rows = []
    for group, size in ((group, size) for group in groups for size in sizes if (group, size) != ("start", "large")):
        with TemporaryDirectory() as scratch:
            folder = (keep or Path(scratch)) / f"{group}-{size}"
            folder.mkdir(parents=True)
            if group == "start":
                measured = start_rows()
            elif group in TASKS:
                measured = playing_rows(group, size, folder)
            else:
                measured = {"logs": log_rows, "model": model_rows}[group](size, folder, model)
            for row in measured:
                print(row, file=sys.stderr, flush=True)
                rows.append(row)
    return rows


def figures(model: str) -> dict[str, list[float]]:
    rows = table(model)
    worst = max(row.ratio for row in rows if row.size == "large")
    return {"worst_command_vs_floor": [worst]} | {row.name: [row.ratio] for row in rows}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--keep", metavar="DIR", type=Path, help="where to leave the inputs and the runs")
    table(**vars(parser.parse_args()))
