"""From logged episodes to rows: what is trained, what is spliced, and what is only counted."""

import json
from itertools import pairwise

import pytest

from agentr.chat.failures import is_error
from agentr.importers.episodes import LogReader
from agentr.store.transcripts import read_transcripts
from tests import tiny
from tests.importers.dialects import ANSWER, DIALECTS, said
from tests.support import ROOT, agentr, rows_of, sets

AIRLINE = ROOT.parent / "shared/data/tau-bench"
ASK = said("user", "Buy rope.")
DONE = said("assistant", "Done.")


def call(name, result, text=None, **marks):
    """Every call has the same id, as in some real logs."""
    calls = [{"id": "c", "type": "function", "function": {"name": name, "arguments": "{}"}}]
    return [said("assistant", text, tool_calls=calls), said("tool", result, tool_call_id="c", **marks)]


def logged(reward, *middle, task=1, ask=ASK, end=(DONE,)):
    return {"task_id": task, "reward": reward, "messages": [ask, *middle, *end]}


@pytest.fixture
def bring(tmp_path):
    def import_these(*episodes, options=(), out="run"):
        (tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, episodes)))
        result = agentr("import", tmp_path / "logs.jsonl", "--out", tmp_path / out, "--json", *options)
        if result.exit_code == 0:
            figures, result.rows = result.json, rows_of(result.json["samples"]) if result.json["samples"] else []
            assert figures["episodes"] == len(episodes) == len(result.rows) + sum(figures["dropped"].values())
        return result

    return import_these


def replies(row):
    """Each reply's call or text, with its loss."""
    own = [message for message in row["messages"] if message["role"] == "assistant"]
    return [(m["tool_calls"][0]["function"]["name"] if "tool_calls" in m else m["content"], m["loss"]) for m in own]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_failed_call_gets_no_loss_and_the_recovery_does_in_every_dialect(bring, dialect):
    text = json.dumps(DIALECTS[dialect] | {"reward": 1})
    for out, result, trained in (("a", "moving", True), ("b", "Error: stuck", False)):
        imported = bring(json.loads(text.replace("moving", result)), out=out)
        *_, (_, calls_trained), last = replies(imported.rows[0])
        assert last == (ANSWER, True)
        if dialect != "logged response":  # its calls are in the prompt, which is never trained
            assert (calls_trained, imported.json["masked_steps"]) == (trained, int(not trained))


@pytest.mark.parametrize(
    ("result", "failed"),
    [
        *[(text, True) for text in ("Error: no seat", "ERROR 404", "KeyError: 'x'", "Error executing tool pay: no")],
        *[(text, True) for text in ('{"error": "no"}', '{"Status": "error"}', '{"ok": false}', '"Error: no"')],
        ("An error occurred while running the tool.", True),
        ("Traceback (most recent call last):\n  File", True),
        *[(text, False) for text in ("", "Errors: 0", "Error rate is 2%", "No error.", "log.txt\nError: disk full")],
        *[(text, False) for text in ('{"error": null}', '{"items": [{"error": "x"}]}', '{"status": "failed"}')],
    ],
)
def test_only_the_opening_or_the_top_fields_of_a_result_mark_an_error(result, failed):
    assert is_error(result) == failed


def test_a_logs_own_mark_or_the_users_pattern_marks_an_error(bring):
    block = {"type": "tool_result", "tool_use_id": "c", "content": "no", "is_error": True}
    steps = [call("a", "")[0], said("user", [block]), *call("b", "no", status="error"), *call("c", "no")]
    imported = bring(logged(1, *steps, *call("d", "DENIED")), options=("--errors", "^DENIED"))
    assert replies(imported.rows[0]) == [("a", False), ("b", False), ("c", True), ("d", False), ("Done.", True)]


def test_an_observation_can_be_an_error_but_a_persons_message_cannot(bring):
    steps = [said("assistant", "Action: fly"), said("user", "Observation: Error: no wings")]
    steps += [said("assistant", "What do you see?"), said("user", "Error: 404")]
    assert [loss for _, loss in replies(bring(logged(1, *steps)).rows[0])] == [False, True, True]


def test_a_failure_that_shares_a_prefix_is_cut_at_its_failed_call_and_spliced(bring, tmp_path):
    good = logged(1, *call("look", "rope"), *call("buy", "bought", "Buying."))
    bad = logged(0, *call("look", "rope", "Let me look."), *call("steal", "Error: caught"), *call("haggle", "no"))
    imported = bring(bad, good, options=sets(splice__reflections='["Oops."]'))
    _, revision = imported.rows
    assert replies(revision) == [("look", False), ("steal", False), ("buy", True), ("Done.", True)]
    (reflection,) = [message for message in revision["messages"] if message.get("reflection")]
    assert reflection["content"] == "Oops.\nBuying."
    assert [revision[key] for key in ("fork", "cut", "cut_found", "replay")] == [1, 2, True, "off"]
    assert len({m["tool_call_id"] for m in revision["messages"] if m["role"] == "tool"}) == 3
    (pair,) = rows_of(tmp_path / "run/iter-01/preferences.jsonl")
    assert [pair[side][0]["tool_calls"][0]["function"]["name"] for side in ("chosen", "rejected")] == ["buy", "steal"]


GOOD = logged(1, said("assistant", "Which?"), said("user", "Hemp."), *call("buy", "bought"))


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (logged(0, *call("steal", "no"), task=2), "no success"),
        (logged(0, *call("steal", "no"), ask=said("user", "Rope, please.")), "opens unlike"),
        (logged(0, said("assistant", "Which?"), said("user", "Silk."), *call("steal", "no")), "did not write"),
        (
            logged(0, said("assistant", "What kind?"), said("user", "Hemp."), *call("steal", "no")),
            "did not visibly fail",
        ),
        (logged(0), "did not visibly fail"),
        (logged(0, *call("delete", "Gone for good."), *call("steal", "Error: caught")), "did not visibly fail"),
        ({"messages": [ASK, DONE]}, "no reward"),
        (logged("n/a"), "not a number"),
        ({"success": False}, "without messages"),
        (GOOD, "duplicate"),
    ],
)
def test_nothing_is_invented_where_no_choice_of_the_agent_parts_two_episodes(bring, failure, reason):
    figures = bring(GOOD, failure).json
    (dropped,) = figures["dropped"]
    assert (figures["good"], figures["revision"]) == (1, 0) and reason in dropped


def test_rewards_keep_to_their_stated_range_and_a_logs_word_on_success_counts_first(bring):
    stars = [logged(reward, task=task) for task, reward in enumerate((4, 3, 2, 0))]
    said_so = [logged(1, task="won") | {"success": True}, logged(5, task="lost") | {"Resolved": "false"}]
    refused = bring(*stars)
    assert refused.exit_code == 2 and "line 1" in refused.stderr and "--reward-range" in refused.stderr
    imported = bring(*stars, *said_so, options=("--reward-range", 0, 5))
    assert {row["task"]: row["good_reward"] for row in imported.rows} == {"0": 0.8, "1": 0.6, "won": 1.0}
    assert bring(*stars, options=("--reward-range", 0, 5, "--alpha", 0.7), out="strict").json["good"] == 1
    assert "no success" in bring(*stars, options=("--reward-range", 0, 100), out="low").stderr


def test_logs_that_give_nothing_are_refused_before_any_write(bring, tmp_path):
    for episodes, options, status, words in (
        ([{"reward": 0}], (), 1, "no episode to import"),
        ([GOOD, {"reward": 1, "text": "hello"}], (), 2, "line 2"),
        ([GOOD], ("--errors", "("), 2, "not a regular expression"),
    ):
        result = bring(*episodes, options=options)
        assert result.exit_code == status and words in result.stderr
        assert [path.name for path in tmp_path.iterdir()] == ["logs.jsonl"]


def test_every_episode_is_stored_as_it_was_read_even_if_none_gives_a_row(bring, tmp_path):
    steps = [*call("steal", "no", is_error=True), said("user", "Hurry."), said("assistant", "Hm.", weight=0), ASK]
    unrewarded, lost = logged(None, *steps), logged(0, *call("look", "rope"), end=call("submit", "")[:1])
    assert bring(unrewarded).json["unrewarded"] == 1 and not (tmp_path / "run/iter-01/samples.jsonl").exists()
    assert bring(unrewarded | {"reward": 1}).json["good"] == 1  # the same folder takes the reward
    refused = bring(unrewarded, lost, out="lost")
    assert refused.exit_code == 1 and "no success to train on" in refused.stderr
    read = list(LogReader().episodes(str(tmp_path / "logs.jsonl")))
    stored = list(read_transcripts(tmp_path / "lost/iter-01/transcripts.jsonl"))
    assert [(each.opening.messages, each.turns) for each in stored] == [(e.opening.messages, e.turns) for e in read]
    assert [(each.seed, each.outcome) for each in stored] == [(None, None), (None, 0)]
    assert [(turn.valid, turn.masked) for turn in stored[0].turns] == [(False, False), (True, True), (True, False)]


def test_logs_without_a_reward_are_shown_and_reported(bring, tmp_path):
    run = bring(logged(None, *call("steal", "Error: caught"))).json["run"]
    assert "Error: caught" in agentr("show", run).stdout
    assert "torn" not in agentr("report", run).stderr
    assert "no reward or success field" in (tmp_path / "run/report.html").read_text()


def test_the_run_is_shown_reported_trained_and_exported(bring, tmp_path):
    episodes = (logged(1, *call("steal", "Error: no"), *call("buy", "bought")), logged(0, task=2))
    run, model = bring(*episodes).json["run"], tiny.save(tmp_path / "tiny")
    assert bring(*episodes).exit_code == 0 and "other work" in bring(GOOD).stderr
    (row,) = agentr("show", run, "--model", model, "--json").json["rows"]
    trained = "".join(span["text"] for span in row["spans"] if span["loss"])
    assert "buy" in trained and "steal" not in trained
    assert agentr("train", run, "--model", model, "--json", *sets(train__epochs=1)).json["rows"] == 1
    assert agentr("export", run, "--to", tmp_path / "data", "--json").json["rows"] == 1
    assert "logged episodes imported" in (tmp_path / "data/README.md").read_text()
    assert agentr("show", run, "--json").json["kind"] == "good"
    agentr("report", run)
    assert "failure of a task that has no success" in (tmp_path / "run/report.html").read_text()


@pytest.mark.skipif(not AIRLINE.is_dir(), reason="tau-bench's logs are not here")
def test_tau_benchs_successes_are_exported_without_loss_on_their_errors(tmp_path):
    figures = agentr("import", AIRLINE, "--out", tmp_path / "run", "--json").json
    names = ("episodes", "good", "revision", "masked_steps", "masked_episodes", "pairs")
    assert [figures[name] for name in names] == [200, 84, 0, 13, 9, 88]
    agentr("export", tmp_path / "run", "--format", "openai", "--to", tmp_path / "out")
    rows = [row["messages"] for row in rows_of(tmp_path / "out/train.jsonl")]
    calls = [pair for messages in rows for pair in pairwise(messages) if pair[0].get("tool_calls")]
    errors = [reply["weight"] for reply, result in calls if result["content"].startswith("Error")]
    assert len(rows) == 84 and errors == [0] * 13
    assert sum(reply["weight"] for reply, _ in calls) == len(calls) - 13
