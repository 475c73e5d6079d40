"""RL on the real engine: each step must sample from the step before."""

from tests.real_vllm import test_self_train
from tests.real_vllm.serve import vllm_serve
from tests.support import agentr, rows_of, sets


class LeftDoor(test_self_train.Doors):
    """Its demonstrations open either door, and only the left one is rewarded."""

    def step(self, action):
        return "Open.", 1.0 if action == "left" else 0.1 * (action == "right"), True


def rl(model, run, *backend):
    given = sets(warm_start__demonstrations=8, warm_start__epochs=15, train__learning_rate=3e-3, engine__cache_gb=1)
    given += sets(warm_start__batch_rows=4)
    given += sets(sampling__max_tokens=8, sampling__context=256, sampling__temperature=0.8)
    given += sets(rl__groups=2, rl__group_size=12, rl__learning_rate=1e-3, rl__validate_every=0)
    given += sets(rl__warmup_steps=0)  # it has five steps to learn in
    given += sets(eval__tasks=2, eval__max_turns=1, eval__recovery="false", eval__from_failure="false")
    flags = ("--env", f"{__file__}:LeftDoor", "--model", model, "--out", run, "--json")
    result = agentr("rl", "--steps", 5, *flags, *given, *backend)
    assert result.exit_code == 0, result.stderr  # so no step's gap passed rl.max_logprob_gap
    steps = [line for line in rows_of(run / "metrics.jsonl") if line["stage"] == "rl"]
    print([(round(step["outcome"], 2), round(step["logprob_gap"], 4)) for step in steps])
    assert max(step["outcome"] for step in steps[2:]) > max(0.9, steps[0]["outcome"])


def test_reward_rises_in_process(small_model, tmp_path):
    rl(small_model, tmp_path, "--backend", "vllm")


def test_reward_rises_on_a_server(small_model, tmp_path):
    with vllm_serve(small_model, "--logprobs-mode", "processed_logprobs", context=256) as url:
        rl(small_model, tmp_path, "--backend", "vllm-server", "--server", url)
