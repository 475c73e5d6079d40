"""A sorted set of short keys that spills to disk, so that memory does not grow with an export."""

import sqlite3


class SortedSet:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # an unnamed temporary file, behind a page cache of about 2 MB
        self._database.execute("CREATE TABLE keys (key TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, key: str) -> bool:
        """Whether the key is new."""
        return self._database.execute("INSERT OR IGNORE INTO keys VALUES (?)", (key,)).rowcount == 1

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM keys").fetchone()[0])

    def at_rank(self, rank: int) -> str:
        return str(self._database.execute("SELECT key FROM keys ORDER BY key LIMIT 1 OFFSET ?", (rank,)).fetchone()[0])

    def close(self) -> None:
        self._database.close()
