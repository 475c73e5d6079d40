"""An agent on the plain `openai` client, which knows nothing of Agent-R. It answers a question with a SQLite query.

SPIDER_DATA names a folder with `database/NAME.sqlite`. sql_data.py writes the tasks. Train it with:
agentr self-train --config configs/spider-cpu.toml
"""

import json
import os
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from openai import OpenAI

MAX_TURNS = 6
QUERY_SECONDS = 2.0  # of CPU time, so that a busy machine changes no reward
MAX_ROWS = 100_000
MAX_VALUE_BYTES = 10_000
MAX_RESULT_CHARACTERS = 20_000_000
SHOWN_ROWS, SHOWN_CHARACTERS = 3, 120
INSTRUCTIONS = """Answer with a SQLite query. End each reply with one command:
tables
run QUERY
submit (the last query that ran)"""
COMMAND = re.compile(r"^[ \t]*(tables|run|submit)\b(.*)", re.MULTILINE | re.DOTALL | re.IGNORECASE)
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


def data_folder() -> Path:
    if not (folder := os.environ.get("SPIDER_DATA")):
        raise FileNotFoundError("Set SPIDER_DATA to a folder with dev.jsonl and database/NAME.sqlite.")
    return Path(folder).expanduser().resolve()


class Database:
    def __init__(self, name: str) -> None:
        path = data_folder() / "database" / f"{name}.sqlite"
        if not path.is_file():
            raise FileNotFoundError(f"There is no database {path}. Check SPIDER_DATA.")
        self.connection = sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)
        self.connection.text_factory = lambda data: data.decode(errors="replace")
        columns: dict[str, list[str]] = {}
        for table, column in self.connection.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        ):
            columns.setdefault(table, []).append(column)
        self.tables = "\n".join(f"{table}({', '.join(names)})" for table, names in columns.items())
        # A read-only connection could still write other files, by ATTACH or VACUUM INTO.
        self.connection.set_authorizer(lambda verb, *_: sqlite3.SQLITE_OK if verb in READING else sqlite3.SQLITE_DENY)
        self.connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)

    def rows(self, query: str) -> list[tuple]:
        """Run a query that only reads. Raises `sqlite3.Error` if it is wrong, too slow or gives too much."""
        deadline = time.thread_time() + QUERY_SECONDS
        self.connection.set_progress_handler(lambda: time.thread_time() > deadline, 100_000)
        rows, size = [], 0
        try:
            cursor = self.connection.execute(query)
            for row in cursor:
                rows.append(tuple(round(value, 6) if isinstance(value, float) else value for value in row))
                size += len(repr(row))
                if len(rows) > MAX_ROWS or size > MAX_RESULT_CHARACTERS:
                    raise sqlite3.DataError("the result is too large")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_INTERRUPT:
                raise sqlite3.OperationalError("the query took too long") from None
            raise
        if cursor.description is None:
            raise sqlite3.ProgrammingError("there is no query")
        return rows

    def close(self) -> None:
        self.connection.close()


class Session:
    """The commands of one episode. `answer` holds the submitted query's rows."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.last: list[tuple] | None = None
        self.answer: list[tuple] | None = None

    def do(self, reply: str) -> str:
        if not (command := COMMAND.search(reply)):
            return "Error: no such command."
        verb, query = command[1].lower(), command[2].strip()
        if verb == "tables":
            return self.database.tables
        if query or verb == "run":
            try:
                self.last = self.database.rows(query)
            except sqlite3.Error as error:
                return f"Error: {error}"
        if self.last is None:
            return "Error: no query has run."
        if verb == "submit":
            self.answer = self.last
        return shown(self.last)


def shown(rows: list[tuple]) -> str:
    """The count comes first, so that a value that reads like an error does not mark the step as failed."""
    first = "\n".join(", ".join(map(str, row)) for row in rows[:SHOWN_ROWS])
    return f"Rows: {len(rows)}\n{first[:SHOWN_CHARACTERS]}".strip()


def matches(answer: list[tuple], gold: list[tuple], gold_query: str) -> bool:
    """Compare results. The order of rows counts only if the gold query has an ORDER BY."""
    if re.search(r"\border\s+by\b", gold_query, re.IGNORECASE):
        return answer == gold
    return Counter(answer) == Counter(gold)


def opening(task: dict) -> list[dict]:
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task["question"]}]


def run(task: dict, base_url: str | None = None, api_key: str | None = None) -> float:
    """One episode. The reward is 1 if the submitted query gives the gold query's result."""
    with closing(Database(task["db_id"])) as database, OpenAI(base_url=base_url, api_key=api_key) as client:
        session, messages = Session(database), opening(task)
        for _ in range(MAX_TURNS):
            answer = client.chat.completions.create(model="actor", messages=messages, temperature=0, max_tokens=160)
            reply = answer.choices[0].message.content or ""
            result = session.do(reply)
            if session.answer is not None:
                return float(matches(session.answer, database.rows(task["query"]), task["query"]))
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return 0.0


if __name__ == "__main__":  # the client finds OPENAI_BASE_URL and OPENAI_API_KEY by itself
    print(run(json.loads(os.environ["AGENTR_TASK"])))
