"""FSDP for the frozen base alone. The adapter is small, so each process keeps it whole."""

import warnings
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from agentr.errors import UsageError


def shard_base(model: Any, device: torch.device, processes: int) -> None:
    """Move a model from host memory to the devices, a layer at a time, and keep only this process's slice of each."""
    kinds = set(model._no_split_modules or ())
    embeddings = model.get_input_embeddings()  # they stay in the root, beside a head that may be tied to them
    layers = [each for each in model.modules() if type(each).__name__ in kinds and embeddings not in each.modules()]
    if not layers:
        raise UsageError(f"{type(model).__name__} does not name its layers, so FSDP cannot split it. Use --multi_gpu.")
    whole = {each for each in model.parameters() if each.requires_grad or each.ndim == 0}
    for each in whole:
        each.data = each.data.to(device)
    mesh = init_device_mesh(device.type, (processes,))
    # The root lets go of its weights too. If not, saving would make process 0 alone do so, and then gather alone.
    for module in (*reversed(layers), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no logits are changed in place
