"""RUN/rl: the newest step's adapter and training state, and the best adapter on validation."""

import re
import shutil
from pathlib import Path

from agentr.files import staged
from agentr.store.run import Run

STATE = "state.safetensors"


class RlFolder:
    """Each step's adapter has a folder of its own, so that no engine can mistake it for an older one."""

    def __init__(self, run: Run) -> None:
        self.folder = run.folder / "rl"

    def step(self, number: int) -> Path:
        return self.folder / f"step-{number:06d}"

    def best(self, number: int) -> Path:
        return self.folder / f"best-{number:06d}"

    def _numbers(self, kind: str, holding: str) -> list[int]:
        names = (re.fullmatch(rf"{kind}-(\d+)", path.parent.name) for path in self.folder.glob(f"*/{holding}"))
        return sorted(int(name[1]) for name in names if name)

    def steps(self) -> list[int]:
        """Those that are done: the state is written last."""
        return self._numbers("step", STATE)

    def newest(self) -> int:
        return max(self.steps(), default=0)

    def prune(self) -> None:
        """Keep two of each, in case the newest step turns out damaged."""
        for folder in (*map(self.step, self.steps()[:-2]), *map(self.best, self._numbers("best", "*.json")[:-2])):
            discard(folder)


def discard(folder: Path) -> None:
    """Its name goes first, so that a kill never leaves half a folder under it."""
    if folder.exists():
        going = folder.with_name(f".{folder.name}.old")
        shutil.rmtree(going, ignore_errors=True)
        shutil.rmtree(folder.rename(going))


def copy_adapter(source: Path, target: Path) -> None:
    if not target.exists():
        with staged(target) as temporary:
            shutil.copytree(source, temporary, ignore=shutil.ignore_patterns(STATE))
