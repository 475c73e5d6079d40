"""The SQL agent of envs/, on a database of our own and on Spider where it is present."""

import importlib
import json
import sqlite3
from collections import Counter, defaultdict
from contextlib import closing

import pytest

from tests.support import ROOT, agentr, rows_of, sets

SPIDER = ROOT.parent / "shared/data/spider-dev"
QUESTIONS = [
    {"db_id": "zoo", "question": wording.format(age), "query": query.format(age)}
    for age in range(1, 21)
    for wording, query in (
        ("Who is older than {}?", "SELECT name FROM animal WHERE age > {}"),
        ("Name those over {}.", "select name  from animal where age > {};"),
    )
]


@pytest.fixture
def modules(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "envs")
    return importlib.import_module("sql_agent"), importlib.import_module("sql_data")


@pytest.fixture
def zoo(tmp_path, monkeypatch):
    folder = tmp_path / "my data?"
    (folder / "database").mkdir(parents=True)
    with closing(sqlite3.connect(folder / "database/zoo.sqlite")) as connection, connection:
        connection.execute("CREATE TABLE animal (name TEXT, age INTEGER)")
        connection.executemany("INSERT INTO animal VALUES (?, ?)", [(f"a{age}", age) for age in range(1, 21)])
    (folder / "dev.jsonl").write_text("\ufeff" + "".join(f"{json.dumps(row)}\r\n\r\n" for row in QUESTIONS))
    monkeypatch.setenv("SPIDER_DATA", str(folder))
    return folder


@pytest.fixture
def session(modules, zoo, monkeypatch):
    agent, _ = modules
    monkeypatch.setattr(agent, "QUERY_SECONDS", 0.05)
    with closing(agent.Database("zoo")) as database:
        yield agent.Session(database)


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT"


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        ("tables", "animal(name, age)"),
        ("That was wrong.\nRun SELECT name, age\nFROM animal", "Rows: 20\na1, 1\na2, 2\na3, 3"),
        ("run SELECT legs FROM animal", "Error: no such column: legs"),
        ("run", "Error: there is no query"),
        ("submit", "Error: no query has run."),
        ("submit -- nothing", "Error: there is no query"),
        ("SELECT 1", "Error: no such command."),
        (f"run {ENDLESS} count(*) FROM n", "Error: the query took too long"),
        ("run SELECT zeroblob(1000000000)", "Error: string or blob too big"),
    ],
)
def test_a_command_is_answered(session, reply, result):
    assert session.do(reply) == result and session.answer is None


def test_a_query_can_write_nothing(session, zoo):
    before = {path: path.read_bytes() for path in zoo.rglob("*.*")}
    for query in (
        "DELETE FROM animal",
        "CREATE TEMP TABLE animal (name)",
        "SELECT 1; DROP TABLE animal",
        "SELECT '\0'",
        f"ATTACH '{zoo}/other.sqlite' AS other",
        f"VACUUM INTO '{zoo}/copy.sqlite'",
        f"{ENDLESS} i FROM n",
    ):
        assert session.do(f"run {query}").startswith("Error: ")
    assert {path: path.read_bytes() for path in zoo.rglob("*.*")} == before
    assert session.do("submit SELECT count(*) FROM animal") == "Rows: 1\n20" and session.answer == [(20,)]


def test_results_match_as_bags_unless_the_gold_query_orders_them(modules):
    matches, rows = modules[0].matches, [(1,), (2,)]
    assert matches(rows[::-1], rows, "SELECT a FROM t") and not matches(rows * 2, rows, "SELECT a FROM t")
    assert matches(rows, rows, "SELECT a FROM t order  by a") and not matches(rows[::-1], rows, "SELECT a ORDER BY a")


def test_rewordings_share_a_split_and_only_training_tasks_are_shown(modules, zoo, tmp_path, capsys):
    modules[1].main(tmp_path / "out", 200)
    tasks, splits = rows_of(tmp_path / "out/tasks.jsonl"), defaultdict(set)
    for task in tasks:
        splits[task["question"].split()[-1][:-1]].add(task["split"])
    assert len(tasks) == 38 and "Left out 2: the gold result is empty" in capsys.readouterr().out
    assert {len(each) for each in splits.values()} == {1} and len(set.union(*splits.values())) == 3
    shown = [row["messages"][1]["content"] for row in rows_of(tmp_path / "out/demonstrations.jsonl")]
    assert shown == [task["question"] for task in tasks if task["split"] == "train"]
    fewer = modules[1].make_tasks(QUESTIONS[10:], Counter())
    assert fewer and all(task in tasks for task in fewer)


def test_a_bad_folder_is_named(modules, zoo, tmp_path, monkeypatch):
    (zoo / "dev.jsonl").write_text('\n{"db_id": "zoo"}')
    with pytest.raises(ValueError, match="line 2: it needs text"):
        modules[1].main(tmp_path / "out", 1)
    monkeypatch.delenv("SPIDER_DATA")
    with pytest.raises(FileNotFoundError, match="Set SPIDER_DATA"):
        modules[1].main(tmp_path / "out", 1)


@pytest.mark.parametrize("real", [False, True], ids=["own", "spider"])
def test_the_recipe_searches_splices_and_evaluates(real, modules, zoo, scripted, tmp_path, monkeypatch):
    if real and not SPIDER.is_dir():
        pytest.skip("needs Spider in ../shared/data/spider-dev")
    monkeypatch.setenv("SPIDER_DATA", str(SPIDER if real else zoo))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "envs").symlink_to(ROOT / "envs")
    modules[1].main(tmp_path / "runs/spider-data", 5)
    gold = {task["question"]: task["query"] for task in rows_of("runs/spider-data/tasks.jsonl")}
    assert len(gold) > (800 if real else 30)

    def actor(request):
        """In search, a query is right, or fails, or is wrong with no error."""
        question, *results = (message.content for message in request.messages if message.role == "user")
        if not results or results[-1].startswith("Rows"):
            return "submit" if results else "tables"
        queries = [gold[question], "SELECT nothing", "SELECT -7"]
        return f"run {queries[request.seed % 3 if request.temperature else 0]}"

    scripted.policy = actor
    given = ("--config", ROOT / "configs/spider-cpu.toml", "--model", "m", "--json")
    given += (*sets(warm_start__data="none"),)
    assert agentr("build-trees", *given, "--tasks", "4", "--out", "run").json["solved_tasks"] >= 3
    assert agentr("splice", "run", "--json").json["revision"]
    for row in rows_of("run/iter-01/samples.jsonl"):
        trained = [message["content"] for message in row["messages"] if message.get("loss")]
        assert trained and not any("SELECT nothing" in text or "SELECT -7" in text for text in trained)
    assert agentr("eval", *given, "--tasks", "4").json["score"] == 1
    scripted.policy = lambda request: "submit SELECT -7"
    assert agentr("eval", *given, "--tasks", "4").json["score"] == 0
