"""The actor's verdicts on one tree's nodes, kept so that no node is judged twice."""

import logging
from pathlib import Path
from typing import get_args

from agentr.chat.verdicts import Label, Verdict
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.versions import FORMAT, is_damage, read_stored

log = logging.getLogger(__name__)


def load_verdicts(path: Path, judge: str) -> dict[int, Verdict]:
    """Those of this judge, if any. `judge` is a digest of who was asked, how, and about which tree."""
    if not path.exists():
        return {}
    try:
        stored = read_stored(path)
        fields = stored["verdicts"] if stored["judge"] == judge else {}
        verdicts = {int(node): Verdict(found["label"], found["reason"]) for node, found in fields.items()}
        if all(label in get_args(Label) and isinstance(reason, str) for label, reason in verdicts.values()):
            return verdicts
    except UsageError as error:
        if not is_damage(error):
            raise
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    log.warning("%s is damaged, so its tree is judged again.", path)
    path.unlink()
    return {}


def save_verdicts(path: Path, judge: str, verdicts: dict[int, Verdict]) -> None:
    by_node = {str(node): verdict._asdict() for node, verdict in sorted(verdicts.items())}
    write_json(path, {"format": FORMAT, "judge": judge, "verdicts": by_node})
