"""An adapter as vLLM must see it: named by its content, and shown to have an effect."""

import shutil
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

from safetensors import SafetensorError, safe_open

from agentr.config import Train
from agentr.errors import BackendError, UsageError
from agentr.files import staged
from agentr.model.source import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BARE_PREFIX,
    WRAPPED_PREFIX,
    ModelText,
    adapter_config,
    holds_all_weights,
    lacks_wrapper,
    weights_file,
)
from agentr.samplers.base import Generated
from agentr.seeds import digest

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
PROBE_TOKENS = 6


@dataclass(frozen=True, slots=True)
class Adapter:
    folder: Path
    name: str  # changes with the files, since vLLM caches by name and would never notice
    rank: int  # the highest of any layer
    whole: bool = False  # it holds all the model's weights, so only a new engine can load it

    def folder_for(self, text: ModelText) -> Path:
        """Return the folder to load. An adapter whose keys lack the model's wrapper gets a renamed copy inside it."""
        if not text.wrapped:
            return self.folder
        with safe_open(self.folder / ADAPTER_WEIGHTS, "pt") as weights:
            keys = list(weights.keys())
            if not lacks_wrapper(keys):
                return self.folder
            renamed = {key.replace(BARE_PREFIX, WRAPPED_PREFIX): weights.get_tensor(key) for key in keys}
        from safetensors.torch import save_file

        copy = self.folder / self.name
        if not copy.exists():
            with staged(copy) as folder:
                folder.mkdir(exist_ok=True)
                save_file(renamed, folder / ADAPTER_WEIGHTS)
                shutil.copyfile(self.folder / ADAPTER_CONFIG, folder / ADAPTER_CONFIG)
        return copy

    def require_effect(self, base: Generated, adapted: Generated) -> None:
        """Refuse an adapter that changes nothing: vLLM skips weights whose names it does not find, in silence."""
        if adapted != base:
            return
        with safe_open(self.folder / ADAPTER_WEIGHTS, "pt") as weights:
            names = [name for name in list(weights.keys()) if "lora_B" in name or "lora_embedding_A" in name]
            if names and not any(weights.get_tensor(name).any() for name in names):
                return  # untrained, so rightly the same as the base model
        raise BackendError(
            f"vLLM loaded the adapter {self.folder}, but it changes nothing: a probe scores exactly as on the base "
            "model. Its module names probably do not match the model's. Use the model that it was trained on, or "
            "merge it (with --backend vllm: --set engine.vllm.enable_lora=false)."
        )


def read_adapter(folder: Path | None) -> Adapter | None:
    """Check an adapter's files, and name it by their content."""
    if folder is None:
        return None
    config = adapter_config(folder)
    weights = weights_file(folder)
    try:
        with safe_open(weights, "numpy"):
            content = _hash(weights)
    except (SafetensorError, OSError) as error:
        raise UsageError(f"Cannot read {weights}: {error}. Copy or train it again.") from error
    folder = folder.resolve()
    if holds_all_weights(folder):
        return Adapter(folder, f"agentr-{digest(content)}", 1, whole=True)
    pattern = config.get("rank_pattern") or {}
    if not isinstance(pattern, dict) or not all(isinstance(rank, int) for rank in pattern.values()):
        raise UsageError(f"{folder / ADAPTER_CONFIG}: rank_pattern must map module names to whole numbers.")
    # The path counts too: a server reads an evicted adapter again from where it first found that name.
    name = digest(str(folder), _hash(folder / ADAPTER_CONFIG), content)
    return Adapter(folder, f"agentr-{name}", max([config["r"], *pattern.values()]))


def lora_rank(rank: int) -> int:
    """Return the smallest `max_lora_rank` that holds `rank`."""
    if rank > LORA_RANKS[-1]:
        raise UsageError(f"vLLM serves LoRA ranks up to {LORA_RANKS[-1]}, not {rank}. Merge it into the model.")
    return next(size for size in LORA_RANKS if size >= rank)


def highest_rank(train: Train, adapter: Adapter | None) -> int:
    """Return the higher rank: that of the adapter in use, or of those that training will make."""
    ranks = (1, train.rank, adapter and adapter.rank)
    return max(rank for rank in ranks if isinstance(rank, int))


def probe_prompt(text: ModelText) -> list[int]:
    """Make a prompt that, with its reply, fills no block of the prefix cache, whose hits would change the rounding."""
    return list(text.template.tokenizer.encode("The next action is to")[:8])


def _hash(path: Path) -> str:
    with path.open("rb") as stream:
        return file_digest(stream, "sha256").hexdigest()
