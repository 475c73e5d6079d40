"""Can the GPU be used, and can the model's weights fit? Both are known before any weight is downloaded."""

import torch

from agentr.commands.check.findings import Findings
from agentr.config import ModelSpec
from agentr.model.families import auto_class
from agentr.model.gpu import idle_gpu
from agentr.model.loading import choose_device, choose_dtype
from agentr.model.memory import free_bytes
from agentr.model.source import load_config
from agentr.training.trainable import training_dtype

_FULL_BYTES = 16  # a weight, its gradient and two moments, in float32
_FOUR_BIT_BYTES = 0.52  # with the scales
_FSDP = "split it over several GPUs with accelerate launch --use_fsdp, and check with --no-train"


def check_hardware(spec: ModelSpec, findings: Findings, *, trains: bool) -> None:
    """Check that the weights fit. Caches and activations are left out, so whatever is refused could not have run."""
    engine, train = spec.engine, spec.train
    why_idle = engine.device.startswith(("auto", "cuda")) and idle_gpu()
    if why_idle:
        findings.problem("GPU", why_idle, "To run on the CPU all the same: --set engine.device=cpu")
        return
    device = choose_device(engine)
    free = free_bytes(device)
    weights, embedded = _count_weights(spec)

    def require(size: float, room: float, work: str, remedy: str) -> None:
        if size > room:
            problem = f"{work} needs over {size / 2**30:,.1f} GB, and has {room / 2**30:,.1f} GB on {device}."
            findings.problem("memory", problem, remedy)

    if not spec.server and "quantization" not in engine.vllm:
        gpus = engine.vllm.get("tensor_parallel_size", 1)
        remedy = "Use a smaller model, several GPUs with engine.vllm.tensor_parallel_size, or --backend vllm-server."
        size = weights * choose_dtype(engine, device).itemsize
        require(size, free * (gpus if isinstance(gpus, int) else 1), "Sampling", remedy)
    if not trains:
        return
    width = training_dtype(engine).itemsize
    if train.rank == "full":
        require(weights * _FULL_BYTES, free, "Training all weights", f"Give train.rank a number, or {_FSDP}.")
    elif train.load_in_4bit:
        quantised = embedded * width + (weights - embedded) * _FOUR_BIT_BYTES
        require(quantised, free, "Training in 4 bits", "Use a smaller model, or a larger GPU.")
    else:
        require(weights * width, free, "Training", f"--set train.load_in_4bit=true, or {_FSDP}.")


def _count_weights(spec: ModelSpec) -> tuple[int, int]:
    """Count all of them, and those of the embeddings, which are never quantised."""
    config = load_config(spec.require_model(), spec.engine)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=spec.engine.trust_remote_code)
    ends = {each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings())}
    return sum(each.numel() for each in model.parameters()), sum(each.numel() for each in ends)
