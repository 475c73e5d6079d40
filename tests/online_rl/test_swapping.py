"""A sampler takes a new adapter without loading the model again, and then is what a new one would be."""

import asyncio
import itertools
from datetime import date

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from agentr.chat.messages import Message
from agentr.config import load_settings
from agentr.samplers.base import Request
from agentr.samplers.local.sampler import TransformersSampler
from tests import tiny

ASKED = Request([Message("user", "take the key")], 0, 8, logprobs=True)


def adapter(model, folder, seed, size=1.0, **options):
    torch.manual_seed(seed)
    lora = LoraConfig(**{"r": 4, "lora_alpha": 3, "target_modules": "all-linear"} | options, init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora)
    for name, weight in adapted.named_parameters():
        weight.data.mul_(size if "lora_B" in name else 1)
    adapted.save_pretrained(folder / str(seed))
    return folder / str(seed)


def in_turn(model, adapters, dtype="float32"):
    """What one sampler says under each adapter, and whether it kept its model for it."""

    async def run():
        settings = load_settings(overrides={"model": model, "engine": {"dtype": dtype, "cache_gb": 0.01}})
        sampler, said, models = TransformersSampler(settings, date.today()), [], []
        for each in adapters:
            await sampler.use(each)
            completion = await sampler.sample(ASKED)
            said.append((completion.token_ids, completion.logprobs))
            models.append(sampler.engine.model)
        await sampler.close()
        return said, [now is before for before, now in itertools.pairwise(models)]

    return asyncio.run(run())


@pytest.mark.parametrize(("kind", "dtype"), [("llama", "float32"), ("llama", "bfloat16"), ("bloom", "float32")])
def test_swapped_weights_are_exactly_those_of_a_new_load(kind, dtype, tmp_path):
    model = tiny.save(tmp_path / "model", kind)
    first, second = (adapter(model, tmp_path, seed) for seed in (1, 2))
    said, kept = in_turn(model, [None, first, second, first], dtype)
    assert kept == [True] * 3 and said[1] == said[3] != said[2]
    assert said[1:3] == [in_turn(model, [each], dtype)[0][0] for each in (first, second)]


def test_an_update_that_bfloat16_would_round_away_is_swapped_in_unmerged(tiny_model, tmp_path):
    small, other, large = (adapter(tiny_model, tmp_path, *each) for each in ((1, 0.02), (2, 0.02), (3, 1)))
    turns = [None, small, other, large, small]
    said, kept = in_turn(tiny_model, turns, "bfloat16")
    assert all(kept) and said == [in_turn(tiny_model, [each], "bfloat16")[0][0] for each in turns]
    assert len(set(said)) == 4 and in_turn(tiny_model, [small, large], "bfloat16") == ([said[1], said[3]], [True])


def test_an_adapter_of_other_layers_or_none_at_all_leaves_nothing_of_the_last(tiny_model, tmp_path):
    turns = [adapter(tiny_model, tmp_path, 1), adapter(tiny_model, tmp_path, 2, target_modules=["q_proj"]), None]
    said, kept = in_turn(tiny_model, turns)
    assert kept == [False, False] and said == [in_turn(tiny_model, [each])[0][0] for each in turns]
