"""Names of mistakes, and findings in logs."""

import json

import pytest

from agentr.chat.messages import Call
from agentr.chat.turns import Turn
from agentr.diagnosis.actions import Keywords
from agentr.diagnosis.findings import never_solved
from agentr.diagnosis.kinds import error_kind, mistake_kind
from tests.support import ROOT, agentr

TAU = ROOT.parent / "shared/data/tau-bench/gpt-4o-airline.json"


def call(tool, result="ok", **arguments):
    return Turn("", f"{tool} {arguments}", result, calls=(Call(tool, arguments),))


def command(text):
    return Turn(f"Action: {text}", text, "ok")


def answer(text, done=True):
    return Turn(text, f"<answer>{text}</answer>", "", done=done)


@pytest.mark.parametrize(
    ("failed", "better", "name"),
    [
        (call("pay", to="a", sum=7), [[call("pay", to="a", sum=9)]], "pay: wrong sum"),
        (
            answer("run SELECT a FROM t", done=False),
            [[answer("run SELECT a FROM t WHERE b NOT IN ( SELECT b FROM u WHERE c = 1 OR d = 2 )", done=False)]],
            "run: wrong text (in FROM)",
        ),
        (call("pay", to="b", sum=7), [[call("pay", to="a", sum=7)]], "pay: wrong to"),
        (call("pay", sum=700), [[call("pay", sum=7)]], "pay: wrong sum (unit)"),
        (call("pay", sum=7), [[call("pay", sum=7, unit="EUR")]], "pay: leaves out unit"),
        (call("move", a=1, b=2), [[call("move", a=2, b=1)]], "move: swaps a and b"),
        (call("pay", sum=1, id=5), [[call("pay", sum=2, id=6)], [call("pay", sum=2, id=7)]], "pay: wrong sum"),
        (call("book", legs=[{"day": 1}, {"day": 2}]), [[call("book", legs=[{"day": 1}])]], "book: wrong legs.day"),
        (
            call("run", q="SELECT a FROM t WHERE b = 1"),
            [[call("run", q="select t.a from t")]],
            "run: wrong q (in WHERE)",
        ),
        (call("send", to=1), [[call("check"), call("send", to=1)]], "skips check"),
        (call("pay", sum=1), [[call("look", "Error: no"), call("pay", sum=2)]], "pay: wrong sum"),
        (answer("7"), [[call("count"), answer("8")]], "answers too early"),
        (answer("7"), [[answer("8")]], "wrong answer"),
        (answer("ship box=7 fast=no", False), [[answer("ship box=7 fast=yes", False)]], "ship: wrong fast"),
        (
            answer('{"tool": "go", "args": {"x": 1}}', False),
            [[answer('{"tool": "go", "args": {"x": 2}}', False)]],
            "go: wrong x",
        ),
        (command("take egg 1 from sink 1"), [[command("take egg 1 from desk 1")]], "take ... from ?: wrong word"),
        (Turn("Hm", None, "No action.", valid=False), [[command("go")]], "replies with no action"),
    ],
)
def test_a_mistake_is_named_by_what_differs(failed, better, name):
    keywords = Keywords([(1, [command("take egg 1 from sink 1")]), (2, [command("take pen 2 from bed 1")])])
    assert mistake_kind([failed], better, keywords) == name


def test_a_needless_or_misplaced_step_has_one_name_whatever_was_due():
    keywords = Keywords(
        [(1, [answer("find 7", False)])], [call("pay"), call("ship"), answer("find 7"), answer("recall 7")]
    )
    for due in (call("pay"), call("ship")):
        assert mistake_kind([call("pay", again=1), due], [[due]], keywords) == "an extra pay"
        assert mistake_kind([call("wipe")], [[due]], keywords) == "uses wipe, which no success does"
    assert mistake_kind([call("ship"), call("pay")], [[call("pay"), call("ship")]], keywords) == "ship before pay"
    assert mistake_kind([answer("find 7")], [[answer("recall 7")]], keywords) == "find instead of recall"


def test_an_error_is_named_without_its_values():
    turns = [call("get", f"Error: user {name} not found: tried 'x{name}'", id=name) for name in ("ann", "b_17")]
    assert set(map(error_kind, turns)) == {"get fails: user not found"}


def logged(task, reward, *calls):
    messages = [{"role": "user", "content": f"Do {task}, {len(calls)} {reward}."}]
    for number, (name, arguments, result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": str(number), "type": "function", "function": function}]}
        )
        messages.append({"role": "tool", "tool_call_id": str(number), "content": result})
    row = {"task_id": task, "messages": [*messages, {"role": "assistant", "content": "That is done."}]}
    return row if reward is None else row | {"reward": reward}


def diagnosed(tmp_path, rows, *options):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    agentr("import", tmp_path / "log.jsonl", "--out", tmp_path / "run")
    return agentr("diagnose", tmp_path / "run", "--json", *options).json


SLIP = ("pay", {"sum": "x"}, "Error: not a number")


def test_logs_are_grouped_by_where_they_part_from_successes(tmp_path):
    rows = [logged("lone", 0, ("ship", {}, "Error: out of stock, 0 left"))]
    for task in range(3):
        rows.append(logged(task, 1, ("get_a", {}, "ok"), SLIP, ("pay", {"sum": task}, "ok")))
        rows.append(logged(task, 0, ("get_b", {}, "ok"), SLIP, ("pay", {"sum": task + 5}, "ok")))
    rows += [logged(task, 0, SLIP, ("pay", {"sum": task}, "ok"), ("cancel", {}, "ok")) for task in range(2)]
    result = diagnosed(tmp_path, rows, "--by", "task")
    assert [(group["name"], group["reward_lost"]) for group in result["groups"]] == [
        ("pay: wrong sum", 3), ("calls cancel where no success does", 2), ("ship fails: out of stock", 1),
    ]  # fmt: skip
    assert [each["step"] for each in result["findings"]] == [3, 3, 3, 3, 3, 1]
    assert not any(each["confirmed"] for each in result["findings"]) and result["requests"] == 0
    assert result["by"]["scores"][0]["value"] == "lone"


def test_logs_without_rewards_give_their_unmended_errors(tmp_path):
    result = diagnosed(tmp_path, [logged(1, None, SLIP), logged(2, None, SLIP, ("pay", {"sum": 1}, "ok"))])
    assert [(group["name"], group["tasks"]) for group in result["groups"]] == [("pay fails: not a number", ["1"])]


@pytest.mark.skipif(not TAU.exists(), reason="tau-bench's logs are not here")
def test_tau_bench(tmp_path):
    agentr("import", TAU, "--out", tmp_path)
    result = agentr("diagnose", tmp_path, "--json").json
    assert (result["episodes"], result["failed"]) == (200, 116)
    assert "calls cancel_reservation where no success does" in [group["name"] for group in result["groups"][:4]]


def test_a_task_that_is_never_solved_is_named_by_the_error_that_it_ended_in():
    failed, again = call("run", "Error: no such column: age"), call("submit", "Error: no query has run.")
    assert never_solved([failed, again, answer("No.")]) == "never solved, after errors: run fails: no such column"
    assert never_solved([failed, call("run"), answer("7")]) == "never solved"
