"""Run folders for the report's tests. Their evaluations are made up."""

import base64
import gzip
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from agentr.config import load_settings
from agentr.store.record import Record, write_record
from agentr.store.run import Run
from tests.support import ROOT, agentr

MARKUP = (
    "</script></pre><script>window.ran = 1</script><img src=missing.png onerror='window.ran = 2'><b>bold</b> &amp; "
    "<!-- {{ 7 * 7 }} \x1b[31m\u202e"
)


def sample_run(folder):
    return Run(shutil.copytree(ROOT / "tests/fixtures/textcraft-format-1", folder))


def old_run(folder):
    return Run(shutil.copytree(ROOT / "tests/fixtures/run-format-1", folder))


def store(path, **values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": 1, **values}))


def evaluation(score, **more):
    span = [max(0, score - 0.09), min(1, score + 0.09)]
    figures = {"tasks": 100, "split": "test", "score": score, "interval": span, "envs": {}, "endings": {}}
    figures |= {"recovery": None, "recovery_interval": None, "recovery_tasks": 0}
    return figures | {"failed_tasks": 0, "failures": [], "seconds": 1.0, "episodes": [], **more}


def training(rows, **more):
    figures = {"rows": rows, "loss": 0.2, "first_loss": 1.0, "steps": 5, "epochs": 1, "packed": True, "seconds": 1.0}
    figures |= dict.fromkeys(("trained_tokens", "row_tokens", "computed_tokens"), 900)
    return figures | {"objective": "sft", "sources": {"agent": rows, "general": 0}, **more}


def full_run(folder):
    """The sample run, twice over, with every measure that an evaluation can hold."""
    run = sample_run(folder)
    shutil.copytree(run.iteration(1).folder, run.iteration(2).folder)
    for number, score in enumerate((0.3, 0.55, 0.8)):
        figures = evaluation(
            score,
            recovery=score / 2,
            recovery_interval=[score / 2 - 0.1, score / 2 + 0.1],
            revision_from_failure=score / 3 if number else None,
            revision_from_failure_interval=[0.05, 0.4] if number else None,
            invalid_share=0.4 - score / 3,
            loops=[3 - score, 2 - score, 1, 0.9, 0.2],
            reflects_after_wrong=score,
            reflects_after_right=0.02,
            tokens_per_solved=40 / score,
            measures={MARKUP: score},
            search={"score": 0.9, "interval": [0.8, 0.95], "model_calls": 12000 - number},
        )
        store(run.iteration(number).evaluation, **figures)
    dropped = {"too_long": 2, "changed: two turns of one role joined": 1}
    store(run.iteration(2).train_report, **training(37, dropped=dropped))
    return run


def rl_run(folder):
    run = Run(folder)
    write_record(run, Record(load_settings(overrides={"env": "bandit", "model": "tiny"})))
    store(run.iteration(0).evaluation, **evaluation(0.2))
    store(run.iteration(1).evaluation, **evaluation(0.7))
    store(run.iteration(1).train_report, algorithm="grpo", step=40)
    (run.folder / "rl").mkdir()
    lines = [
        {
            "iteration": step,
            "stage": "rl",
            "reward": step / 50 - 0.2,
            "outcome": step / 60,
            "entropy": 2 / step,
            "grad_norm": 1e-4 * (step % 7),
            "kl": None,
            "groups_kept": 8,
            "warnings": [f"Entropy fell to {2 / step:.3f}."] * (step > 36),
            **({"input_dependence": 1 / step} if step % 5 == 0 else {}),
        }
        for step in range(1, 41)
    ]
    lines += [{"iteration": step, "stage": "validation", **evaluation(step / 50)} for step in (10, 20, 30, 40)]
    run.metrics.write_text("".join(json.dumps({"format": 1, **line}) + "\n" for line in lines))
    return run


def comparison(folder, run="seed-0/agent-r"):
    full_run(folder / "seed-0/agent-r")
    arms = {
        name: evaluation(score, recovery=recovery, recovery_interval=[0, recovery + 0.1], rows=rows, steps=rows / 8)
        | {"seeds": [{"seed": 0, "score": score, "recovery": recovery, "rows": rows, "run": path}]}
        for name, score, recovery, rows, path in (
            ("start", 0.3, 0.05, 0, "seed-0/start"),
            ("agent-r", 0.8, 0.4, 120, run),
            ("good-only", 0.82, 0.1, 120, "seed-0/good-only"),
        )
    }
    pair = {"arm": "agent-r", "baseline": "good-only"}
    differences = [
        pair | {"measure": "score", "difference": -0.02, "interval": [-0.1, 0.06], "exceeds_noise": False},
        pair | {"measure": "recovery", "difference": 0.3, "interval": [0.2, 0.4], "exceeds_noise": True},
    ]
    plan = {"seeds": [0], "split": "test", "iters": 2, "tasks": 100}
    store(folder / "compare.json", **plan, arms=arms, differences=differences, summary=["It recovers more.", MARKUP])
    return folder


def items_of(page):
    """What a page can open, by id: each item's entry in the index, its body, its finding and its texts."""
    packed = dict(re.findall(r'<script type="application/octet-stream" id="([\w-]+)">([^<]*)<', page))
    parts = {id: json.loads(gzip.decompress(base64.b64decode(text))) for id, text in packed.items()}
    items = {}
    for entry in parts["index"]:
        chunk, id = parts[f"chunk-{entry['chunk']}"], entry["id"]
        texts = [chunk["texts"][number] for number in chunk["used"][id]]
        items[id] = entry | chunk["bodies"][id] | {"task": entry["task"], "texts": texts}
        items[id]["finding"] = chunk["findings"].get(id)
    assert len(items) == len(parts["index"])
    return items


def logged(task, reward, result):
    call = {"id": "1", "type": "function", "function": {"name": "buy", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": f"Buy lot {task}."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
        {"role": "assistant", "content": "That is all."},
    ]
    return {"task_id": task, "reward": reward, "messages": messages}


def imported(folder, *episodes):
    (folder / "log.jsonl").write_text("".join(f"{json.dumps(episode)}\n" for episode in episodes))
    with ThreadPoolExecutor() as pool:  # Playwright may hold this thread's event loop
        pool.submit(agentr, "import", folder / "log.jsonl", "--out", folder / "run").result()
    return folder / "run"
