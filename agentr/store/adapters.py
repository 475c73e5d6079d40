"""Whether a stored adapter is whole."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from agentr.errors import UsageError
from agentr.files import read_json
from agentr.seeds import digest
from agentr.store.digests import content_digest
from agentr.store.results import read_train_result
from agentr.store.run import Iteration, Run


def _weights(folder: Path) -> list[Path]:
    return sorted(folder.glob("*model*.safetensors"))


def weights_digest(folder: Path) -> str:
    return digest([_digest_of(path, path.stat().st_size, path.stat().st_ctime_ns) for path in _weights(folder)])


@lru_cache(maxsize=64)
def _digest_of(path: Path, size: int, changed: int) -> str:
    """Hash a file once while it is unchanged: a whole model takes seconds to read."""
    return content_digest(path)


def adapter_damage(folder: Path) -> str | None:
    """Say what is wrong with an adapter's folder. One that a run trained is also compared with its train.json."""
    if not _weights(folder):
        return f"{folder} is damaged: it holds no weights."
    for path in _weights(folder):
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError:
            return f"{path} is damaged: it is not a whole safetensors file."
    for path in folder.glob("*config.json"):
        try:
            read_json(path)
        except UsageError:
            return f"{path} is damaged: it is not valid JSON."
    iteration = Iteration(0, folder.parent, Run(folder.parent.parent))
    if folder != iteration.adapter:
        return None
    with suppress(UsageError):  # RL's train.json has no digest, and a damaged one is named by those who need it
        recorded = read_train_result(iteration).weights_digest
        if recorded and recorded != weights_digest(folder):
            return f"{folder} is damaged: its weights are not those that were trained."
    return None


def whole_adapter(folder: Path) -> Path:
    damage = adapter_damage(folder)
    if damage:
        raise UsageError(f"{damage} Restore it, or run the command that trained it, which trains it again.")
    return folder
