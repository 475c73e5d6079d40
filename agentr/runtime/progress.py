"""Progress bars on standard error, one at a time."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
_bars: list["tqdm[Any]"] = []  # the latest that was shown


def progress(label: str, total: int | None, unit: str) -> "tqdm[Any]":
    """The bar is hidden while another is open, or if the `agentr` logger is quieter than INFO."""
    interval = 0.2 if sys.stderr.isatty() else 15
    hidden = not log.isEnabledFor(logging.INFO) or any(not bar.disable for bar in _bars)  # closing disables a bar
    bar: tqdm[Any] = tqdm(desc=label, total=total, unit=unit, mininterval=interval, disable=hidden)
    if not hidden:
        _bars[:] = [bar]
    return bar
