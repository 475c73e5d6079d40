"""Gather spans into episodes. They wait on disk, since a trace's spans may lie anywhere in any of a log's files.

A span with a `trace` belongs to it. A gateway's row has none: it joins the other rows of its session, or else the
row whose prompt and reply its own prompt repeats.
"""

import json
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from agentr.chat.messages import Message
from agentr.importers.conversations import env_and_task
from agentr.importers.exchanges import object_in
from agentr.importers.fields import Fields, SkippedRow, fields_of
from agentr.importers.logs import Logged, Span
from agentr.importers.rewards import named_reward, row_reward
from agentr.importers.stretches import gist, model_call

_TABLES = """
    CREATE TABLE spans (trace, place, body);
    CREATE TABLE calls (span INTEGER PRIMARY KEY, session, depth, start, follows, ends, id);
    CREATE INDEX sessions ON calls (session);
    CREATE TABLE open_ends (ends, trace);
    CREATE INDEX ends ON open_ends (ends);
"""
_BY_TRACE = """
    SELECT first, place, body FROM spans
    JOIN (SELECT trace, min(rowid) AS first FROM spans GROUP BY trace) USING (trace)
    LEFT JOIN calls ON span = spans.rowid ORDER BY first, start, depth, spans.rowid
"""
_LAST = 1 << 30  # the depth of a call whose earlier messages the server keeps


class Traces:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # in a temporary file that has no name
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def add(self, span: Span, place: str) -> None:
        body = json.dumps(span, default=str)
        row = self._db.execute("INSERT INTO spans VALUES (?, ?, ?)", (ascii(span.trace), json.dumps(place), body))
        if not span.trace:
            depth, follows, ends = _links(span)
            values = (row.lastrowid, ascii(span.parent) if span.parent else None, depth, span.start, follows, ends)
            id = hash(str(object_in(span.response).get("id")))
            self._db.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?, ?)", (*values, id))

    def episodes(self) -> Iterator[tuple[str, Logged]]:
        """Yield each trace, with the place of its first span."""
        self._join_calls()
        for _, group in groupby(self._db.execute(_BY_TRACE), key=lambda row: row[0]):
            rows = list(group)
            yield json.loads(rows[0][1]), _logged([Span(*json.loads(body)) for _, _, body in rows])

    def _join_calls(self) -> None:
        """Go from the shortest prompts to the longest, so that the order of the rows does not matter."""
        run = self._db.execute
        calls = run("SELECT span, session, follows, ends, id FROM calls ORDER BY depth, start, span")
        for span, session, follows, ends, id in calls:
            shared = run("SELECT 1 FROM calls WHERE session = ? AND span != ? LIMIT 1", (session, span)).fetchone()
            if shared:  # a session of one row is no session: some gateways make up an id for each request
                trace = f"session {session}"
            elif found := run("SELECT rowid, trace FROM open_ends WHERE ends = ? LIMIT 1", (follows,)).fetchone():
                run("DELETE FROM open_ends WHERE rowid = ?", found[:1])
                trace = found[1]
            else:
                trace = f"row {span}"
            if not shared:
                run("INSERT INTO open_ends VALUES (?, ?), (?, ?)", (ends, trace, id, trace))
            run("UPDATE spans SET trace = ? WHERE rowid = ?", (trace, span))


def _links(span: Span) -> tuple[int, int | None, int | None]:
    """Return the length of a call's prompt, a hash of the exchange that it follows, and a hash of its own."""
    task = env_and_task(fields_of(span.fields or {}, "a row"))

    def hashed(messages: Sequence[Message]) -> int:
        return hash((task, json.dumps(gist(messages), sort_keys=True)))

    if previous := object_in(span.request).get("previous_response_id"):
        return _LAST, hash(str(previous)), None
    try:
        prompt, _, reply = model_call(span, Counter())
    except SkippedRow:  # it is counted when its episode is read
        return 0, None, None
    replies = [index for index, message in enumerate(prompt) if message.role == "assistant"]
    follows = hashed(prompt[: replies[-1] + 1]) if replies else None
    return len(prompt), follows, hashed([*prompt, reply]) if reply else follows


def _logged(spans: list[Span]) -> Logged:
    """Take the task and the scores from all spans. A later span's win, and the root's win over all."""
    fields: Fields = {}
    for span in sorted(spans, key=lambda span: (span.kind != "model" and not span.parent, span.start)):
        if span.kind != "tool":  # a tool's own success is not the episode's
            fields |= fields_of(span.fields or {}, "metadata")
    env, task = env_and_task(fields)
    verdict = row_reward(fields)
    reward = verdict if isinstance(verdict, bool) else named_reward(fields)
    return Logged(spans=spans, task=task, id=spans[0].trace or spans[0].parent, env=env, reward=reward, scores=fields)
