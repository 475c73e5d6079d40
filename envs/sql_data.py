"""Writes the SQL agent's tasks and demonstrations from the folder SPIDER_DATA: python envs/sql_data.py

Spider is by Yu et al. (2018), under CC BY-SA 4.0. Each line of its dev.jsonl has `db_id`, `question` and `query`.
"""

import argparse
import hashlib
import json
import re
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

from sql_agent import Database, Session, data_folder, opening

FIELDS = ("db_id", "question", "query")
SPLITS = ["train"] * 12 + ["validation"] * 3 + ["test"] * 5


def digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()


def query_key(row: dict) -> str:
    """Rewordings share a gold query, apart from its letter case, spaces, quotes and semicolon."""
    return digest(row["db_id"], re.sub(r"""[\s;'"]""", "", row["query"].lower()))


def read_questions(path: Path) -> list[dict]:
    rows = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        if not isinstance(row, dict) or not all(isinstance(row.get(field), str) for field in FIELDS):
            raise ValueError(f"{path}, line {number}: it needs text under {', '.join(FIELDS)}.")
        rows.append(row)
    return rows


def flaw(row: dict) -> str:
    """Say why a question cannot be scored, if it cannot."""
    with closing(Database(row["db_id"])) as database:
        try:
            result = database.rows(row["query"])
        except sqlite3.Error:
            return "the gold query fails"
    if not any(value for values in result for value in values):
        return "the gold result is empty, NULL or 0, which many wrong queries match"
    return ""


def make_tasks(rows: list[dict], left_out: Counter) -> list[dict]:
    """A task's id and split depend on its own text alone. Tasks that share a gold query stay side by side."""
    tasks = {}
    for row in sorted(rows, key=query_key):
        key = query_key(row)
        id = f"{row['db_id']}-{digest(key, row['question'])[:10]}"
        if reason := "it is a repeat" if id in tasks else flaw(row):
            left_out[reason] += 1
        else:
            tasks[id] = row | {"id": id, "split": SPLITS[int(key, 16) % len(SPLITS)]}
    return list(tasks.values())


def demonstration(task: dict) -> dict:
    messages = opening(task)
    with closing(Database(task["db_id"])) as database:
        session = Session(database)
        for command in ("tables", f"run {task['query'].strip().removesuffix(';')}", "submit"):
            messages += [{"role": "assistant", "content": command}, {"role": "user", "content": session.do(command)}]
    return {"messages": messages[:-1]}


def main(out: Path, demonstrations: int) -> None:
    if demonstrations < 0:
        raise ValueError("--demonstrations must be 0 or more.")
    left_out = Counter()
    tasks = make_tasks(read_questions(data_folder() / "dev.jsonl"), left_out)
    for reason, count in left_out.items():
        print(f"Left out {count}: {reason}.")
    if not tasks:
        raise ValueError("No question is left to make a task of.")
    training = [task for task in tasks if task["split"] == "train"]
    shown = [demonstration(task) for task in training[:demonstrations]]
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in (("tasks", tasks), ("demonstrations", shown)):
        (out / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (out / "not-shown.txt").write_text("".join(f"{task['id']}\n" for task in training[demonstrations:]))
    splits = ", ".join(f"{sum(task['split'] == split for task in tasks)} {split}" for split in dict.fromkeys(SPLITS))
    print(f"Wrote {splits} tasks and {len(shown)} demonstrations to {out}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/spider-data"), help="by default %(default)s")
    parser.add_argument("--demonstrations", type=int, default=200, help="of training tasks; by default %(default)s")
    try:
        main(**vars(parser.parse_args()))
    except (OSError, ValueError, sqlite3.Error) as error:
        sys.exit(str(error))
