"""Write a run's report."""

import logging
from pathlib import Path
from typing import Any

from agentr.errors import UsageError
from agentr.files import staged
from agentr.report.contents import gather
from agentr.report.page import render
from agentr.stages.audit import current_audit

log = logging.getLogger(__name__)
MAX_MEGABYTES = 40.0


def write_report(folder: str | Path, to: str | Path | None = None, megabytes: float = MAX_MEGABYTES) -> dict[str, Any]:
    """`megabytes` bounds the trees on the page. The run is only read, so it may still be going."""
    folder = Path(folder).expanduser()
    path = folder / "report.html" if to is None else Path(to).expanduser()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):  # nor can a slip replace a run's own file
        raise UsageError(f"--to {path} must name a file that ends in .html.")
    contents = gather(folder, current_audit, int(megabytes * 1e6))
    page = render(contents).encode(errors="replace")
    with staged(path, contested=True) as temporary:
        temporary.write_bytes(page)
    for note in contents.notes:
        log.warning("%s", note)
    shown = sum(tree.on_page for tree in contents.trees)
    return {
        "path": str(path),
        "bytes": len(page),
        "trees": shown,
        "trees_left_out": len(contents.trees) - shown,
        "episodes": contents.catalog.total("episode"),
        "rows": contents.catalog.total("row"),
        "notes": contents.notes,
    }
