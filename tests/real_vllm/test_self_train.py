"""The whole loop on the real engine, with a task that two layers can learn."""

from statistics import fmean

import pytest

from agentr import loop
from tests.real_vllm.models import ask, assert_sampled_from, gap
from tests.real_vllm.serve import vllm_serve
from tests.support import agentr, sets


class Doors:
    """The prize is behind either door, so that a warm-started actor is sometimes right."""

    instructions = "Open a door."
    blocking = False

    def tasks(self, split):
        return [f"{split} {number}" for number in range(8)]

    def reset(self, task, seed):
        self.prize = ("left", "right")[int(task[-1]) % 2]
        return "Two doors."

    def step(self, action):
        return ("Gold.", 1.0, True) if action == self.prize else ("Empty.", 0.0, False)

    def demonstration(self):
        return [self.prize]


@pytest.fixture
def probes(monkeypatch):
    """After each iteration's search, a few more replies from the same engine, with their log-probabilities."""
    replies, search = {}, loop.search

    async def search_then_probe(actor, pools, tasks, settings, iteration, executor):
        report = await search(actor, pools, tasks, settings, iteration, executor)
        replies[iteration.number] = [await actor.policy.sampler.sample(ask(seed=seed)) for seed in range(5)]
        return report

    monkeypatch.setattr(loop, "search", search_then_probe)
    return replies


def self_train(model, run, probes, *backend):
    given = sets(warm_start__demonstrations=8, warm_start__epochs=15, train__learning_rate=3e-3, train__epochs=8)
    given += sets(warm_start__batch_rows=4, train__batch_rows=64)
    given += sets(search__simulations=1, search__rollouts=1, search__depth=2, sampling__max_tokens=8)
    given += sets(sampling__context=256, splice__judge_max_tokens=4, engine__cache_gb=1)
    given += sets(search__adaptive="false", splice__judge="actor")  # the engine also serves the judge
    given += sets(eval__tasks=2, eval__max_turns=1, eval__recovery="false")
    flags = ("--env", f"{__file__}:Doors", "--model", model, "--tasks", 6, "--out", run, "--json")
    result = agentr("self-train", "--iters", 2, *flags, *given, *backend)
    assert result.exit_code == 0, result.stderr
    assert [row["iteration"] for row in result.json["iterations"]] == [0, 1, 2]
    assert result.json["iterations"][1]["revision"] > 0
    warm, first = run / "iter-00/adapter", run / "iter-01/adapter"
    assert_sampled_from(model, warm, probes[1][0], rather_than=None)
    # These two adapters are close, so one short reply says too little.
    right, stale = (fmean(gap(model, adapter, reply) for reply in probes[2]) for adapter in (first, warm))
    print(f"log-probability gap: {right:.3f} to iteration 1's weights, {stale:.3f} to the warm start's")
    assert right < 0.2 and stale > 3 * right


def test_iteration_2_samples_from_iteration_1s_weights_in_process(small_model, tmp_path, probes):
    self_train(small_model, tmp_path, probes, "--backend", "vllm")


def test_iteration_2_samples_from_iteration_1s_weights_on_a_server(small_model, tmp_path, probes):
    with vllm_serve(small_model, "--logprobs-mode", "processed_logprobs", context=256) as url:
        self_train(small_model, tmp_path, probes, "--backend", "vllm-server", "--server", url)
