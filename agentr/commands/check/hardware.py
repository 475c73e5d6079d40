"""Can the GPU be used, and can the model's weights fit? Both are known before any weight is downloaded."""

import torch

from agentr.commands.check.findings import Findings
from agentr.config import Settings
from agentr.model.families import auto_class
from agentr.model.gpu import idle_gpu
from agentr.model.loading import choose_device, choose_dtype
from agentr.model.memory import free_bytes
from agentr.model.source import load_config
from agentr.training.trainable import training_dtype

_FULL_BYTES = 16  # a weight, its gradient and two moments, in float32
_FOUR_BIT_BYTES = 0.52  # with the scales
_FSDP = "split it over several GPUs with accelerate launch --use_fsdp, and check with --no-train"


def check_hardware(settings: Settings, findings: Findings, *, trains: bool) -> None:
    """The sizes are floors, without caches or activations, so whatever is refused here could not have run."""
    engine, train = settings.engine, settings.train
    if engine.device.startswith(("auto", "cuda")) and (reason := idle_gpu()):
        findings.problem("GPU", reason, "To run on the CPU all the same: --set engine.device=cpu")
        return
    device = choose_device(engine)
    free, (weights, embedded) = free_bytes(device), _count_weights(settings)

    def require(size: float, room: float, work: str, remedy: str) -> None:
        if size > room:
            problem = f"{work} needs over {size / 2**30:,.1f} GB, and has {room / 2**30:,.1f} GB on {device}."
            findings.problem("memory", problem, remedy)

    if not settings.server and "quantization" not in engine.vllm:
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


def _count_weights(settings: Settings) -> tuple[int, int]:
    """All of them, and those of the embeddings, which are never quantised."""
    config = load_config(settings.require_model(), settings.engine)
    with torch.device("meta"):
        model = auto_class(config).from_config(config, trust_remote_code=settings.engine.trust_remote_code)
    ends = {each.weight for each in (model.get_input_embeddings(), model.get_output_embeddings())}
    return sum(each.numel() for each in model.parameters()), sum(each.numel() for each in ends)
