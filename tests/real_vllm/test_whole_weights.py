import asyncio

import numpy as np

from agentr.config import load_settings
from agentr.training.checkpoints import save_state
from agentr.training.examples import Example, Tokens
from agentr.training.factory import open_trainer
from agentr.training.objectives import Sft
from tests.real_vllm.models import ask
from tests.real_vllm.test_engine import sampler_for


def test_the_engine_samples_from_all_the_weights_that_were_trained(small_model, tmp_path):
    async def sample():
        async with sampler_for(small_model, enable_lora=True) as sampler:
            await sampler.use(tmp_path)
            return await sampler.sample(ask())

    with open_trainer(load_settings(overrides={"model": small_model, "train.rank": "full"}), None, 0) as trainer:
        trainer.backward([Example((Tokens(np.arange(100, 140, dtype=np.int32), np.arange(1, 40)),))], Sft())
        trainer.update(1e-2)
        trainer.save(tmp_path)
        save_state(trainer, tmp_path / "state.safetensors", "rl step 1")  # it lies beside the weights in RL
        reply = asyncio.run(sample())
        ids = np.array([*reply.prompt_ids, *reply.token_ids], dtype=np.int32)
        sampled = [Tokens(ids, np.arange(len(reply.prompt_ids), len(ids)))]
        trained, starting = (
            np.abs(trainer.score(sampled, 0.7, starting=start)[0].logprobs - reply.logprobs).mean()
            for start in (False, True)
        )
    assert trained < 0.3 and starting > 5 * trained
