"""Can the GPU be used, and can the model's weights fit? Both are known before any weight is downloaded."""

from agentr.commands.check.findings import Findings
from agentr.config import ModelSpec
from agentr.model.gpu import idle_gpu
from agentr.model.loading import choose_device, choose_dtype
from agentr.model.memory import free_bytes
from agentr.model.sizes import TRAINED_BYTES, empty_model, weight_bytes
from agentr.training.plan import may_quantise
from agentr.training.trainable import training_dtype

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
    model = empty_model(spec, training_dtype(engine))

    def require(size: float, room: float, work: str, remedy: str) -> None:
        if size > room:
            problem = f"{work} needs over {size / 2**30:,.1f} GB, and has {room / 2**30:,.1f} GB on {device}."
            findings.problem("memory", problem, remedy)

    if not spec.server and "quantization" not in engine.vllm:
        gpus = engine.vllm.get("tensor_parallel_size", 1)
        remedy = "Use a smaller model, several GPUs with engine.vllm.tensor_parallel_size, or --backend vllm-server."
        size = model.num_parameters() * choose_dtype(engine, device).itemsize
        require(size, free * (gpus if isinstance(gpus, int) else 1), "Sampling", remedy)
    if not trains:
        return
    if train.rank == "full":
        size = model.num_parameters() * TRAINED_BYTES
        require(size, free, "Training all weights", f"Give train.rank a number, or {_FSDP}.")
    elif train.load_in_4bit or may_quantise(spec, device):
        require(weight_bytes(model, in_4bit=True), free, "Training in 4 bits", "Use a smaller model, or a larger GPU.")
    else:
        require(weight_bytes(model), free, "Training", f"--set train.load_in_4bit=true, or {_FSDP}.")
