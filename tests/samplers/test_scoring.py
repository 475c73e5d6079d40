"""How a model is sampled where it is scored or judges, and nobody chose a temperature."""

import asyncio
from datetime import date

import pytest
from transformers import GenerationConfig

from agentr.chat.messages import Message
from agentr.config import load_settings
from agentr.samplers.base import Generated, Request
from agentr.samplers.tokens import TokenSampler
from tests import tiny
from tests.commands.support import searching
from tests.families import models
from tests.support import VAULT, agentr, sets

OWN, GREEDY = (0.6, 0.95, 20), (0.0, 1.0, 0)


class Recording(TokenSampler):
    async def generate(self, prompt, request, max_tokens):
        self.used = (request.temperature, request.top_p, request.top_k)
        return Generated([min(self.text.stop_ids)])


@pytest.mark.parametrize(
    ("template", "arguments", "scored", "expected"),
    [
        ("qwen3", {}, True, OWN),
        ("qwen3_thinking_2507", {}, True, OWN),
        ("qwen3", {}, False, GREEDY),
        ("qwen3", {"enable_thinking": False}, True, GREEDY),
        ("qwen3_instruct_2507_v2", {}, True, GREEDY),
        ("qwen2_5", {}, True, GREEDY),
    ],
)
def test_only_a_model_that_will_reason_takes_its_generation_config(tmp_path, template, arguments, scored, expected):
    tiny.model(max_position_embeddings=4096).config.save_pretrained(tmp_path)
    models.tokenizer_for(models.template_text(template), "<|im_end|>").save_pretrained(tmp_path)
    GenerationConfig(do_sample=True, temperature=0.6, top_p=0.95, top_k=20).save_pretrained(tmp_path)
    spec = load_settings(overrides={"model": str(tmp_path), "sampling.template": arguments}).actor
    sampler = Recording(spec, date(2026, 1, 1))
    asyncio.run(sampler.sample(Request([Message("user", "Go")], 1, 8, 0.0, scored=scored)))
    assert sampler.used == expected


def test_evaluation_and_the_judge_leave_it_to_the_model_unless_the_user_set_a_temperature(tmp_path, scripted):
    def asked(*command):
        scripted.requests.clear()
        agentr(*command)
        return {(request.temperature, request.scored) for request in scripted.requests}

    evaluation = ("eval", "--env", VAULT, "--model", "m", "--tasks", 2)
    assert asked(*evaluation) == {(0, True)}
    assert asked(*evaluation, *sets(eval__temperature=0)) == {(0, False)}
    assert asked(*searching(tmp_path, tasks=4)) == {(1, False)}
    assert asked("splice", tmp_path, "--judge", "actor") == {(0, True)}
