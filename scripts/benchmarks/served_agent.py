"""Score an exported model as it would ship: llama-server serves it, and the program calls that, without Agent-R.

cd scripts && python -m benchmarks.served_agent MODEL TASKS [--split test] -- python ../envs/returns_agent.py

SmolLM2-135M-Instruct with a random adapter of rank 16 was exported both ways, on a CPU. One prompt was then answered
greedily for 16 tokens, and compared with PEFT's reply, which differs from the base model's.

These were the results:

- vLLM 0.32.0's CPU server, with `--lora-modules`: the adapter's first six tokens. In bfloat16, its replies with and
  without the adapter both drift from PEFT's in float32.
- `llama-server` from conda-forge, on a 16-bit GGUF of `merged`: the same reply.
- Ollama 0.24.0, from that GGUF and from `merged`: the same reply with `repeat_penalty 1`; from `merged` without it,
  another.
- `convert_hf_to_gguf.py`: not run: the GGUF was written by `write_gguf` in `scripts/benchmarks/llama_cpp.py`.
- vLLM on `merged`, tool calls, quantising, any GPU: not run.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.llama_cpp import serving, write_gguf


def reward_of(command: list[str], task: dict[str, object], url: str) -> float:
    given = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "none", "AGENTR_TASK": json.dumps(task), "AGENTR_SEED": "0"}
    output = subprocess.run(command, env=os.environ | given, stdout=subprocess.PIPE, text=True, check=True).stdout
    last = json.loads(output.strip().rpartition("\n")[2])
    return float(last["reward"] if isinstance(last, dict) else last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="the folder that agentr export --format merged wrote")
    parser.add_argument("tasks", type=Path)
    parser.add_argument("command", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--llama-server", default="llama-server")
    options = parser.parse_args()
    lines = options.tasks.read_text().splitlines()
    tasks = [task for task in map(json.loads, filter(None, lines)) if task.get("split") == options.split]
    if not tasks:
        parser.error(f"no task of {options.tasks} has the split {options.split}")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(options.model, weights := Path(folder) / "model.gguf")
        with serving(options.llama_server, weights, ["--jinja", "--parallel", "1"]) as url:
            rewards = [reward_of(options.command, task, url) for task in tasks]
    print(json.dumps({"tasks": len(rewards), "score": sum(rewards) / len(rewards)}))


if __name__ == "__main__":
    main()
