"""What is particular to NVIDIA's GPUs: their attention kernels, and one that CUDA cannot start."""

import logging
import os
import subprocess
from functools import cache

import torch
from torch.nn.attention import SDPBackend

log = logging.getLogger(__name__)
# On recent cards torch prefers cuDNN, which plans anew for each shape, and so for nearly every step of sampling.
ATTENTION_FOR_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def idle_gpu() -> str | None:
    """Say why the machine's NVIDIA GPU is not used, with the remedy. None if it is used, hidden or absent."""
    if torch.cuda.is_available() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    name, _, driver = listed.partition("\n")[0].rpartition(", ")
    if not name:
        return None
    if torch.version.cuda is None:
        return f"This build of torch has no CUDA, so the {name} is idle. Install a build that has."
    return (
        f"CUDA {torch.version.cuda} cannot start on the {name} with driver {driver}. CUDA 13 needs driver 580 or "
        "newer: update the driver, and check CUDA_VISIBLE_DEVICES."
    )


@cache
def warn_of_idle_gpu() -> None:
    reason = idle_gpu()
    if reason:
        log.warning("The model runs on the CPU. %s", reason)
