"""Tool results that were cut short. Each ends in a note of how much is missing, from which a replay cuts it alike."""

import re
from collections.abc import Iterable
from dataclasses import replace

from agentr.chat.turns import Turn

_NOTE = re.compile(r" \[(\d+) more characters were cut\]")
_LAST_NOTE = re.compile(rf"{_NOTE.pattern}\Z")
_SHORTEST = 1000  # characters; if a shorter result does not fit, the conversation is at fault


def cut(result: str, length: int) -> str:
    """Keep a result's first `length` characters. The note counts what an earlier cut took too."""
    kept, missing = _parts(result)
    if len(kept) <= length:
        return result
    return f"{kept[:length]} [{missing + len(kept) - length} more characters were cut]"


def is_cut(result: str) -> bool:
    return _parts(result)[1] > 0


def halved(turn: Turn) -> Turn | None:
    """Cut a turn's results to half the length of the longest. None if all are short."""
    results = results_of(turn)
    length = half_length(results)
    if length is None:
        return None
    return _with_results(turn, [cut(result, length) for result in results])


def half_length(results: Iterable[str]) -> int | None:
    """Return half the length of the longest result, or None if that one is too short to be worth a cut."""
    longest = max((len(_parts(result)[0]) for result in results), default=0)
    return longest // 2 if longest > _SHORTEST else None


def cut_like(turn: Turn, stored: str | None) -> Turn:
    """Cut a replayed turn's results where they are cut in `stored`, its observation in the first play."""
    if stored is None or not _NOTE.search(stored):
        return turn
    results = []
    for result in results_of(turn):
        note = _NOTE.search(stored, 0, len(result) + 50)
        if note and not stored.startswith(result):
            after = result[note.start() + int(note[1]) :]  # what the environment added to a result that was cut for it
            if after and stored.startswith(after, note.end()):
                result = result[: note.start()] + note[0] + after
            else:
                result = cut(result, note.start())
        results.append(result)
        stored = stored[len(result) + 1 :]
    return _with_results(turn, results)


def results_of(turn: Turn) -> tuple[str, ...]:
    return turn.results or (turn.observation,)


def _with_results(turn: Turn, results: list[str]) -> Turn:
    return replace(turn, observation="\n".join(results), results=tuple(results) if turn.results else ())


def _parts(result: str) -> tuple[str, int]:
    """Split a result into its text, and the number of characters that were cut from it."""
    note = _LAST_NOTE.search(result, max(0, len(result) - 50))
    return (result[: note.start()], int(note[1])) if note else (result, 0)
