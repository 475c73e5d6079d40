"""What every check uses: its models, its settings and its verdicts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from agentr.config import ModelSpec, load_settings
from gpu_checks.models import save_model

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30


class Failed(Exception):
    """A figure is out of bounds."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Failed(otherwise)


@dataclass(frozen=True)
class Rig:
    """The folder and the device that the checks share."""

    work: Path
    cpu: bool

    @property
    def device(self) -> str:
        return self.sized("cuda", tiny="cpu")

    def sized(self, real: Any, *, tiny: Any) -> Any:
        return tiny if self.cpu else real

    def cap_memory(self, gib: float) -> None:
        """Let torch allocate only this much in this process, as a smaller card would."""
        if not self.cpu:
            torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))
            torch.cuda.reset_peak_memory_stats()

    def model(self, shape: str) -> str:
        """Return the folder of a random model. The first check that asks for it makes it."""
        folder = self.work / shape
        with FileLock(self.work / f"{shape}.lock"):
            if not folder.exists():
                save_model(shape, self.work / f"{shape}.partial", self.device).rename(folder)
        return str(folder)

    def settings(self, shape: str, changes: dict[str, Any]) -> dict[str, Any]:
        # The CPU's own kernels have their own tests. Without them, a CPU runs most of the code that a GPU does.
        engine = {"engine.device": self.device, "engine.kernels": "off"}
        return {"model": self.model(shape), "backend": "transformers"} | engine | changes

    def spec(self, shape: str, changes: dict[str, Any]) -> ModelSpec:
        return load_settings(overrides=self.settings(shape, changes)).actor
