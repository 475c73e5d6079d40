"""An adapter trained by Agent-R, served by the real engine. Each family starts an engine, so few run by default."""

import os

import pytest

from agentr.samplers.vllm.engine import VllmSampler
from tests.families import models
from tests.families.support import DAY, gap, plain_model, sampled, settings_for, train

USUAL = ["qwen3_5", "gemma4", "mistral3"]


@pytest.mark.parametrize("name", models.FAMILIES if os.environ.get("AGENTR_ALL_FAMILIES") else USUAL)
def test_the_engine_samples_through_the_adapter_as_the_trainer_computes_it(name, tmp_path):
    model, adapter = models.save(name, tmp_path / "model"), tmp_path / "adapter"
    train(settings_for(model), adapter)
    small = {"sampling__context": 2048, "engine__cache_gb": 0.25, "concurrency": 4, "engine__dtype": "bfloat16"}
    has_experts = "moe" in name or name == "gpt_oss"  # with LoRA on, these need a kernel that the CPU build lacks
    settings = settings_for(model, engine__vllm={"enable_lora": not has_experts}, **small)
    completion = sampled(VllmSampler(settings, DAY), adapter)
    right, wrong = gap(plain_model(model, adapter), completion), gap(plain_model(model), completion)
    print(f"log-probability gap: {right:.3f} to the adapter, {wrong:.3f} to the base model")
    assert right < 0.1 and wrong > 4 * right
