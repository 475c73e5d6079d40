"""A trainer's whole state in one safetensors file: no pickle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from agentr.files import staged
from agentr.training.trainer import Trainer

_FORMAT = 1


def save_state(trainer: Trainer, path: Path, owner: str, notes: Mapping[str, Any]) -> None:
    """`owner` names the work that the state belongs to."""
    header = orjson.dumps({"format": _FORMAT, "owner": owner, **notes}).decode()
    with staged(path) as temporary:
        temporary.write_bytes(save(trainer.state(), {"agentr": header}))


def load_state(trainer: Trainer, path: Path, owner: str) -> dict[str, Any]:
    """Restore the trainer and return the notes. A `ValueError` says why not, and leaves the trainer as it was."""
    try:
        with safe_open(path, "pt") as stored:
            notes: dict[str, Any] = orjson.loads((stored.metadata() or {})["agentr"])
        if notes["format"] > _FORMAT:
            raise ValueError("a newer Agent-R wrote it")
        if notes["owner"] != owner:
            raise ValueError("it belongs to other rows or settings")
        trainer.restore(load_file(path))
    except (SafetensorError, OSError, KeyError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    return notes
