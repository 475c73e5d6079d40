"""Switch each CPU kernel off in turn, and time the stage that it serves.

.venv/bin/python scripts/benchmarks/kernel_savings.py STAGE [--dtype auto] [--rounds 3] [--only KERNEL ...]

A kernel stays only if it saves at least 15% of a stage that it serves. The float32 product is the exception, since
`engine.int8` runs on it. These savings are for SmolLM2-135M-Instruct on 2 virtual cores of an AMD EPYC (Zen 5), in
bfloat16 unless marked. Each side's fastest round counts. A repeat can move a figure by several points.

    attention that reads keys where they lie, against dense blocks   search 35%, training 42%
    its path for few rows, against its path for many                 evaluation 16%, search 3% (float32: 1%)
    its path for many rows, against its path for few                 long prefill 22%, prefill 11%, training 4%
    packed weights, against nn.Linear                                search 26% (float32: 60%)
    their own product in float32, against oneDNN's                   search 10%
    the lean layer of Llama, Mistral, Qwen2 and Qwen3                training 16% (float32: 10%), search 7%

Norm, SwiGLU and LoRA layers that are fused one by one save at most 8%, so other families run transformers' own.
"""

import argparse
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from typing import Any
from unittest.mock import patch

import numpy as np

from agentr.config import Engine, ModelSpec, Train
from agentr.cpu import install, packed
from agentr.cpu.kernels import attention
from agentr.envs.builtin.textcraft.env import TextCraft
from agentr.model.blocks import BlockAttention, BlockLayout
from agentr.model.source import load_tokenizer
from agentr.samplers.local.cache import PrefixCache
from agentr.samplers.local.drawing import Job
from agentr.samplers.local.sampler import load_engine
from agentr.training.examples import Example, Tokens
from agentr.training.objectives import Sft
from agentr.training.trainable import load_trainable
from agentr.training.trainer import Trainer

REPLY, OBSERVATION = 12, 20  # tokens
WORDS = range(1000, 9000)
# The tasks of each stage, and the replies that are drawn after each path, turn by turn.
SAMPLING = {"search": (2, (4, 4, 1)), "evaluation": (12, (1,) * 8), "prefill": (12, (1,)), "long-prefill": (12, (1,))}
SWITCHES: dict[str, Callable[[], AbstractContextManager[Any]]] = {
    "nothing": nullcontext,
    "attention": partial(patch.multiple, install, SpanAttention=BlockAttention, SpanLayout=BlockLayout),
    "few-rows": partial(patch.object, attention, "_MANY_ROWS", 0),
    "many-rows": partial(patch.object, attention, "_MANY_ROWS", 10**6),
    "lean": partial(patch.multiple, install, fits_kernels=lambda _: False, can_train_lean=lambda _: False),
    "packing": partial(patch.object, install, "pack_weights"),
    "panels": partial(patch.object, packed, "Panels", lambda weight, bias, _: packed.onednn_product(weight, bias)),
}


def textcraft_prompts(spec: ModelSpec, count: int) -> list[list[int]]:
    tokenizer, env = load_tokenizer(spec.require_model(), spec.engine), TextCraft(depth=[1, 2])
    return [tokenizer.encode(f"{env.instructions}\n{env.reset(task, 0)}") for task in env.tasks("train")[:count]]


def sampling(spec: ModelSpec, stage: str) -> Callable[[], None]:
    """Replies have a fixed length, so that every side does the same work."""
    tasks, fans = SAMPLING[stage]
    prompts, engine = textcraft_prompts(spec, tasks), load_engine(spec.require_model(), spec.engine, None)
    if stage == "long-prefill":
        prompts = [list(chain(*prompts[:6])), list(chain(*prompts[6:]))]
    tokens = 1 if stage.endswith("prefill") else REPLY

    def run() -> None:
        engine.cache = PrefixCache(engine.cache.capacity)
        rng, paths = random.Random(0), prompts
        for fan in fans:
            jobs = [Job(path, tokens, (1.0, 1.0, 0), rng.getrandbits(30), lambda _: False) for path in paths * fan]
            engine.waiting.extend(jobs)
            while engine.busy:
                engine.step()
            paths = [job.prompt + job.ids + rng.choices(WORDS, k=OBSERVATION) for job in jobs]

    return run


def training(spec: ModelSpec, stage: str) -> Callable[[], None]:
    """One step on 16 rows of one task. Each adds two turns to an earlier row."""
    rng, paths = random.Random(0), textcraft_prompts(spec, 1)
    start, turn = len(paths[0]), REPLY + OBSERVATION
    for _ in range(16):
        paths.append(rng.choice(paths) + rng.choices(WORDS, k=2 * turn))
    rows = []
    for ids in paths[1:]:
        replies = [place for place in range(start, len(ids)) if (place - start) % turn < REPLY]
        rows.append(Example((Tokens(np.array(ids, dtype=np.int32), np.array(replies)),)))
    trainer = Trainer(load_trainable(spec, None, 0), Train(gradient_checkpointing=False))

    def run() -> None:
        trainer.backward(rows, Sft())
        trainer.update(1e-5)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=[*SAMPLING, "training"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="the sides take turns, and each one's fastest counts")
    parser.add_argument("--only", nargs="+", choices=SWITCHES, default=list(SWITCHES), metavar="KERNEL")
    options = parser.parse_args()
    spec = ModelSpec(model=options.model, engine=Engine(device="cpu", dtype=options.dtype))
    prepare = sampling if options.stage in SAMPLING else training
    runs, seconds = {}, {}
    for name in dict.fromkeys(["nothing", *options.only]):
        with SWITCHES[name]():
            runs[name], seconds[name] = prepare(spec, options.stage), []
    for _ in range(options.rounds):
        for name, run in runs.items():
            with SWITCHES[name]():
                started = time.perf_counter()
                run()
                seconds[name].append(round(time.perf_counter() - started, 2))
    for name, times in seconds.items():
        print(f"{options.stage} without {name:10} {1 - min(seconds['nothing']) / min(times):4.0%} saved  {times}")


if __name__ == "__main__":
    main()
