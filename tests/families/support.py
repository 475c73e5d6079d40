"""Training an adapter for a family, and scoring what a sampler drew from it."""

import asyncio
from collections import Counter
from datetime import date

import torch
import transformers
from peft import PeftModel

from agentr.chat.messages import Conversation, Message
from agentr.config import load_settings
from agentr.model.source import load_text
from agentr.samplers.base import Request
from agentr.training.examples import tokenise
from agentr.training.factory import open_trainer
from agentr.training.fitting import fit

DAY = date(2026, 1, 31)
OPENING = (Message("system", "Be brief."), Message("user", "A hall."))
REQUEST = Request(OPENING, 1, 8, logprobs=True)


def settings_for(model, **more):
    values = {
        "model": model,
        "engine.dtype": "float32",
        "train.rank": 8,
        "train.learning_rate": 3e-3,
        "train.warmup": 0,
    }
    return load_settings(overrides=values | {key.replace("__", "."): value for key, value in more.items()})


def train(settings, folder):
    """Two steps on one row. Returns the loss of each."""
    row, losses = Conversation((*OPENING, Message("assistant", "Action: go up", True))), []
    examples = list(tokenise([row], load_text(settings, DAY).template, 4096, Counter()))
    with open_trainer(settings, None, 0) as trainer:
        asyncio.run(fit(trainer, examples, 2, 0, lambda done, steps, loss: losses.append(loss)))
        trainer.save(folder)
    return losses


def plain_model(model, adapter=None):
    """As a user would load it, with transformers and PEFT alone."""
    (name,) = transformers.AutoConfig.from_pretrained(model).architectures
    network = getattr(transformers, name).from_pretrained(model, dtype=torch.float32)
    return (PeftModel.from_pretrained(network, adapter) if adapter else network).eval()


@torch.no_grad()
def gap(network, completion):
    """The mean distance of the sampler's log-probabilities from the network's, for the same ids."""
    prompt, ids = list(completion.prompt_ids), list(completion.token_ids)
    logits = network(input_ids=torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.log_softmax(-1)[range(len(ids)), ids] - torch.tensor(completion.logprobs)).abs().mean().item()


def sampled(sampler, adapter, request=REQUEST):
    async def run():
        try:
            await sampler.use(adapter)
            return await sampler.sample(request)
        finally:
            await sampler.close()

    return asyncio.run(run())
