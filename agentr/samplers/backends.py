"""From `--backend` to a sampler. Each backend is imported only when it is chosen."""

from datetime import date
from importlib.util import find_spec
from typing import Protocol, runtime_checkable

from agentr.config import ModelSpec
from agentr.errors import UsageError
from agentr.samplers.base import Sampler


@runtime_checkable
class Served(Sampler, Protocol):
    """A sampler whose servers can be tried before the work that needs them."""

    async def check(self, *, adapters: bool) -> None:
        """Raise `BackendError` unless every server serves the model and, with `adapters`, can load one."""


def check_backend(spec: ModelSpec, *, adapters: bool) -> None:
    """Refuse, before any work, a backend that cannot do the job. `adapters`: it must sample from LoRA adapters."""
    spec.require_model()
    backend, remote = spec.backend, spec.backend in ("vllm-server", "openai")
    if remote and not spec.server:
        raise UsageError(f"--backend {backend} needs --server http://HOST:PORT/v1.")
    if spec.server and not remote:
        raise UsageError("--server needs --backend vllm-server (token ids and adapters) or openai (any chat server).")
    if backend == "openai" and adapters:
        raise UsageError(
            "--backend openai cannot sample from an adapter, so it only searches, splices and evaluates. "
            "Use vllm-server, vllm or transformers."
        )
    if backend == "vllm-server" and adapters and spec.train.rank == "full":
        raise UsageError(
            'A running server cannot load the weights that train.rank = "full" trains. Use --backend vllm or '
            "transformers, or a LoRA rank."
        )
    if spec.engine.int8 and (remote or runs_vllm_engine(spec)):
        raise UsageError("engine.int8 needs --backend transformers, on a CPU.")
    if backend == "vllm" and find_spec("vllm") is None:
        raise UsageError('vLLM is not installed. In the checkout, run pip install ".[vllm]"; or use --backend auto.')


def _vllm_has_gpu(spec: ModelSpec) -> bool:
    if find_spec("vllm") is None or not spec.engine.device.startswith(("auto", "cuda")):
        return False
    import torch

    return torch.cuda.device_count() > 0


def runs_vllm_engine(spec: ModelSpec) -> bool:
    return spec.backend == "vllm" or (spec.backend == "auto" and _vllm_has_gpu(spec))


def make_sampler(spec: ModelSpec, today: date) -> Sampler:
    backend = spec.backend
    if backend == "openai":
        from agentr.samplers.openai import OpenAISampler

        return OpenAISampler(spec)
    if backend == "vllm-server":
        from agentr.samplers.vllm.server import VllmServerSampler

        return VllmServerSampler(spec, today)
    if runs_vllm_engine(spec):
        from agentr.samplers.vllm.engine import VllmSampler

        return VllmSampler(spec, today)
    from agentr.samplers.local.sampler import TransformersSampler

    return TransformersSampler(spec, today)
