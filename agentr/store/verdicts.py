"""The actor's verdicts on one tree's nodes, kept so that no node is judged twice."""

import logging
from pathlib import Path
from typing import Annotated

from pydantic import Field

from agentr.chat.verdicts import Label, Verdict
from agentr.store.damage import Damaged
from agentr.store.messages import Stored
from agentr.store.migrations import write_stored

log = logging.getLogger(__name__)


class _Verdict(Stored):
    label: Label
    reason: str


class _Verdicts(Stored):
    judge: str  # a digest of who was asked, how, and about which tree
    verdicts: dict[Annotated[str, Field(pattern=r"^[0-9]{1,18}$")], _Verdict]  # by node id


def read_verdicts(path: Path) -> tuple[str, dict[int, Verdict]]:
    """Return the judge's digest, and its verdicts by node id."""
    stored = _Verdicts.load(path, "Delete it and splice again.")
    return stored.judge, {int(node): Verdict(each.label, each.reason) for node, each in stored.verdicts.items()}


def load_verdicts(path: Path, judge: str) -> dict[int, Verdict]:
    """Return the verdicts that this judge need not give again. A damaged file is removed."""
    if not path.exists():
        return {}
    try:
        stored_judge, verdicts = read_verdicts(path)
    except Damaged:
        log.warning("%s is damaged, so its tree is judged again.", path)
        path.unlink()
        return {}
    if stored_judge != judge:
        return {}
    return verdicts


def save_verdicts(path: Path, judge: str, verdicts: dict[int, Verdict]) -> None:
    by_node = {str(node): verdict._asdict() for node, verdict in sorted(verdicts.items())}
    write_stored(path, {"judge": judge, "verdicts": by_node})
