"""What an export wrote, and everything that it left out or changed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from agentr.importers.counts import ReadCounts


@dataclass
class Tally:
    written: Counter[tuple[str, str]] = field(default_factory=Counter)  # rows, by kind and split
    sources: Counter[str] = field(default_factory=Counter)  # conversations kept: "agent" or "general"
    envs: Counter[str] = field(default_factory=Counter)
    filtered: Counter[str] = field(default_factory=Counter)  # left out as asked, by option
    dropped: Counter[str] = field(default_factory=Counter)
    changed: Counter[str] = field(default_factory=Counter)
    general_reader: ReadCounts = field(default_factory=ReadCounts)  # over the whole source, drawn or not
    agent_train: int = 0  # the agent conversations in the train split, which eta refers to
    token_bound: int = 0  # no row has more tokens

    @property
    def rows(self) -> int:
        return self.written.total()

    def as_json(self) -> dict[str, Any]:
        kinds: Counter[str] = Counter()
        splits: Counter[str] = Counter()
        for (kind, split), rows in self.written.items():
            kinds[kind] += rows
            splits[split] += rows
        counts = {
            "kinds": kinds,
            "splits": splits,
            "sources": self.sources,
            "filtered": self.filtered,
            "dropped": self.dropped,
            "changed": self.changed,
            "general_reader": self.general_reader.by_reason,
        }
        return {"rows": self.rows} | {name: dict(+count) for name, count in counts.items()}

    def left_out(self) -> str:
        return listing(self.dropped + Counter({f"filtered by {name}": n for name, n in self.filtered.items()}))


def listing(counts: Counter[str]) -> str:
    return ", ".join(f"{name}: {count:,}" for name, count in (+counts).items())
