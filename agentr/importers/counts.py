"""What reading a source left out or mended."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class ReadCounts:
    """Each counter's keys are reasons, for a person to read. The counter says what kind of reason each is."""

    rows: Counter[str] = field(default_factory=Counter)  # left out
    files: Counter[str] = field(default_factory=Counter)  # left out
    changed: Counter[str] = field(default_factory=Counter)  # in the rows that are kept

    @property
    def skipped(self) -> Counter[str]:
        """The rows and the files that were left out, as `--json` names them."""
        return self.files + Counter({f"skipped: {reason}": count for reason, count in self.rows.items()})

    @property
    def by_reason(self) -> Counter[str]:
        return self.skipped + self.changed
