"""The checks, in the order in which they start."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gpu_checks.generation import adapters, generation
from gpu_checks.loops import benchmark, hand_over, rl, self_train
from gpu_checks.shared import Rig
from gpu_checks.training import all_weights, flex_attention, packed_training, peak_memory, row_too_long, training_speed

SMOLLM, QWEN, GEMMA, LINEAR = "smollm2-135m", "qwen3-8b-cut", "gemma3-1b", "qwen3.5-cut"


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Rig], str]
    gib: int  # of the card's memory, with its process's CUDA context
    alone: bool = False  # it is timed, or its engine takes a share of the whole card
    needs: tuple[str, ...] = ()  # optional packages
    gpu_only: bool = False  # it has no tiny form


CHECKS = [
    Check("memory", partial(peak_memory, gib=22), 23),
    Check("hand_over", partial(hand_over, gib=22), 23),
    Check("self_train", self_train, 6),
    Check("rl", rl, 4),
    Check("rl_ppo", partial(rl, algorithm="ppo"), 4),
    Check("training_gemma", partial(packed_training, shape=GEMMA, dtype="bfloat16"), 10),
    Check("training_qwen", partial(packed_training, shape=QWEN, dtype="bfloat16"), 12),
    Check("training_smollm", partial(packed_training, shape=SMOLLM, dtype="bfloat16"), 7),
    Check("training_float32", partial(packed_training, shape=SMOLLM, dtype="float32"), 10),
    Check("training_linear", partial(packed_training, shape=LINEAR, dtype="bfloat16", packs=False), 20),
    Check("generation_linear", partial(generation, shape=LINEAR), 18),
    Check("all_weights", all_weights, 8),
    Check("row_too_long", row_too_long, 7, gpu_only=True),
    Check("flex_gemma", partial(flex_attention, shape=GEMMA), 4),
    Check("four_bits", partial(peak_memory, gib=14, in_4bit=True), 16, needs=("bitsandbytes",)),
    Check("flex_qwen", partial(flex_attention, shape=QWEN), 8),
    Check("generation_gemma", partial(generation, shape=GEMMA), 8),
    Check("generation_qwen", partial(generation, shape=QWEN), 12),
    Check("generation_smollm", partial(generation, shape=SMOLLM), 4),
    Check("adapters", adapters, 5),
    Check("training_speed", training_speed, 32, alone=True),
    Check("benchmark", partial(benchmark, rows=("decode_vs_limit", "search_vs_sequential")), 6, alone=True),
    Check("vllm_adapters", partial(adapters, backend="vllm"), 8, alone=True, needs=("vllm",)),
    Check("vllm_self_train", partial(self_train, backend="vllm"), 8, alone=True, needs=("vllm",)),
    Check("vllm_rl", partial(rl, backend="vllm"), 8, alone=True, needs=("vllm",)),
    Check("benchmark_vllm", partial(benchmark, rows=("search_vs_vllm",)), 8, alone=True, needs=("vllm",)),
    Check("benchmark_trl", partial(benchmark, rows=("rl_vs_trl",)), 8, alone=True, needs=("trl", "datasets")),
]
