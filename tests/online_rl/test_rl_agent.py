"""RL on a user's own program, with a tiny real model."""

import json

import pytest

from tests import tiny
from tests.support import ROOT, agentr, rows_of, sets

pytest.importorskip("openai")


def test_reward_rises_on_an_agent_that_rewrites_its_prompt(tmp_path):
    def lines(name, rows):
        (tmp_path / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return tmp_path / name

    tasks = lines("tasks.jsonl", [{"id": f"t{n}", "split": "train" if n < 3 else "test"} for n in range(4)])
    turns = [({"role": "user", "content": text}, reply) for text in ("key", "note") for reply in ("take", "search")]
    data = lines("data.jsonl", [{"messages": [ask, {"role": "assistant", "content": reply}]} for ask, reply in turns])
    given = sets(envs__agent__function=f"{ROOT}/tests/online_rl/two_calls.py:run", envs__agent__tasks=tasks)
    given += sets(warm_start__data=data, warm_start__epochs=60, warm_start__batch_rows=4, train__learning_rate=1e-2)
    given += sets(rl__groups=2, rl__group_size=8, rl__learning_rate=3e-3, sampling__max_tokens=6)
    given += sets(engine__dtype="float32", engine__cache_gb=0.01)
    model = tiny.save(tmp_path / "model", initializer_range=0.5, hidden_size=48)
    result = agentr("rl", "--env", "agent", "--model", model, "--out", tmp_path / "run", "--steps", 5, "--json", *given)
    assert result.exit_code == 0, result.stderr
    steps = [line for line in rows_of(tmp_path / "run/metrics.jsonl") if line["stage"] == "rl"]
    assert steps[0]["outcome"] < 0.7 and steps[-1]["outcome"] > 0.8, [step["outcome"] for step in steps]
    assert max(step["logprob_gap"] for step in steps) < 1e-3 and result.json["best"]["score"] == 1
    assert all(step["turns"] == 2 and step["trained_tokens"] == round(32 * step["reply_tokens"]) for step in steps)
