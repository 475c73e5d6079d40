"""A trainer's whole state in one safetensors file: no pickle.

A training goes on from it with the same rows in the same order. It starts over, with a warning, if the file is damaged
or if the rows or the `train` settings have changed, apart from `batch_tokens`, `packing` and `gradient_checkpointing`.
"""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from agentr.errors import NewerFormat
from agentr.files import staged
from agentr.training.trainer import Trainer

_FORMAT = 1


class _Version(BaseModel):
    model_config = ConfigDict(strict=True)
    format: int


class _Header(_Version):
    owner: str  # names the work that the state belongs to
    losses: list[float] = []  # of the steps behind it; RL keeps its own in metrics.jsonl


def save_state(trainer: Trainer, path: Path, owner: str, losses: Sequence[float] = ()) -> None:
    header = _Header(format=_FORMAT, owner=owner, losses=list(losses)).model_dump_json(exclude_defaults=True)
    with staged(path) as temporary:
        save_file(trainer.state(), temporary, {"agentr": header})


def load_state(trainer: Trainer, path: Path, owner: str) -> list[float]:
    """Restore the trainer and return the losses. A `ValueError` says why not, and leaves the trainer as it was."""
    try:
        with safe_open(path, "pt") as stored:
            text = (stored.metadata() or {}).get("agentr", "")
        if _Version.model_validate_json(text).format > _FORMAT:  # no ValueError, since the caller would discard it
            raise NewerFormat(f"A newer Agent-R wrote {path}. Upgrade it.")
        header = _Header.model_validate_json(text)
        if header.owner != owner:
            raise ValueError("it belongs to other rows or settings")
        trainer.restore(load_file(path))
    except ValidationError:
        raise ValueError("its header is damaged") from None
    except (SafetensorError, OSError) as error:
        raise ValueError(f"it is damaged: {error}") from error
    return header.losses
