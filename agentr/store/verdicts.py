"""The actor's verdicts on one tree's nodes, kept so that no node is judged twice."""

from pathlib import Path

from agentr.chat.verdicts import Verdict
from agentr.errors import UsageError
from agentr.files import write_json
from agentr.store.versions import FORMAT, read_stored


def load_verdicts(path: Path, judge: str) -> dict[int, Verdict]:
    """Those of this judge, if any. `judge` is a digest of who was asked, how, and about which tree."""
    if not path.exists():
        return {}
    stored = read_stored(path)
    try:
        verdicts = stored["verdicts"] if stored["judge"] == judge else {}
        return {int(node): Verdict(fields["label"], fields["reason"]) for node, fields in verdicts.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Delete it, and its nodes are judged again.") from error


def save_verdicts(path: Path, judge: str, verdicts: dict[int, Verdict]) -> None:
    by_node = {str(node): verdict._asdict() for node, verdict in sorted(verdicts.items())}
    write_json(path, {"format": FORMAT, "judge": judge, "verdicts": by_node})
