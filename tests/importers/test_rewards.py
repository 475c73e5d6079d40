"""Where an imported episode's reward comes from, and which files of a folder are read."""

import gzip
import json

import pyarrow
import pytest

from tests.importers.logged import calling, imported, said, saved


def episode(task, text="ok", **more):
    return {"task_id": task, "messages": [said("user", f"q{task}"), said("assistant", text)], **more}


def outcomes(result):
    return [each.outcome for each in result.episodes]


@pytest.fixture
def log(tmp_path):
    return saved(tmp_path / "log.jsonl", *(episode(task, reward=0, info={"Stars": task}) for task in (5, 1, 3)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"5": 1, "1": false}'),
        ("a.json", '{"resolved_ids": ["5"], "unresolved_ids": ["1"], "total_instances": 3}'),
        ("a.json", '{"5": {"resolved": true}, "1": {"resolved": false}}'),
        ("a.jsonl", '{"task_id": 5, "reward": 1}\n{"id": "1", "success": false}'),
        ("a.csv", "\ufeffTask ID;Reward\r\n 5 ;1,0\r\n1.0;0\r\nTotal;1\r\n"),
    ],
)
def test_a_file_gives_each_task_its_reward(tmp_path, log, name, text):
    (tmp_path / name).write_text(text)
    assert outcomes(imported(log, tmp_path, "--reward", tmp_path / name)) == [1, 0, None]


def test_a_number_or_a_fields_name_replaces_the_logs_reward(tmp_path, log):
    assert outcomes(imported(log, tmp_path, "--reward", 0.8)) == [0.8] * 3
    assert outcomes(imported(log, tmp_path, "--reward", "info.stars", "--reward-range", 1, 5)) == [1, 0, 0.5]


def test_a_reward_that_cannot_be_meant_is_refused_before_any_write(tmp_path, log):
    for given, words in (
        (2, "outside 0 to 1"),
        ("stras", "No episode has a score or a field named 'stras'"),
        ("absent.csv", "Cannot read absent.csv"),
        (saved(tmp_path / "a.json", {"x": 1}), "none of the log's tasks, such as '5'"),
        (saved(tmp_path / "b.json", {"5": "good"}), "Give a number"),
        (saved(tmp_path / "c.json", {"5": 1}, {"5": 0}), "two rewards"),
    ):
        result = imported(log, tmp_path, "--reward", given)
        assert result.exit_code == 2 and words in result.stderr and not result.run.exists()


def test_a_key_is_masked_in_messages_fields_task_ids_and_a_file_of_rewards(tmp_path, monkeypatch):
    key = "sk-0123456789abcdefghij"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    call = calling("login")
    call["tool_calls"][0]["function"]["arguments"] = json.dumps({"with": key})
    row = {"task_id": f"use {key}", "note": key, "api_key": "another", "messages": [said("user", key), call]}
    result = imported(
        saved(tmp_path / "log.jsonl", row), tmp_path, "--reward", saved(tmp_path / "a.json", {f"use {key}": 1})
    )
    stored = "".join(path.read_text() for path in result.run.rglob("*.json*"))
    assert len(result.rows) == 1 and key not in stored + result.stdout and "another" not in stored


def test_short_values_are_kept_to_group_episodes_by(tmp_path):
    log = saved(
        tmp_path / "log.jsonl",
        episode(1, answer="GOLD", metadata={"level": 2}, team="a", reason="Late.", long="x" * 99),
    )
    (stored,) = imported(log, tmp_path).episodes
    assert (stored.fields, stored.reason) == ({"level": "2", "team": "a"}, "Late.")


def test_rewards_are_never_scaled_by_the_logs_highest(tmp_path):
    outlier = saved(tmp_path / "a.jsonl", *(episode(n, reward=1) for n in range(20)), episode(99, reward=5))
    assert "line 21: the reward 5 is outside" in imported(outlier, tmp_path).stderr
    poor = saved(tmp_path / "b.jsonl", *(episode(n, reward=4 + n) for n in range(5)))
    result = imported(poor, tmp_path, "--reward-range", 0, 100)
    assert (result.exit_code, result.rows) == (1, []) and "--alpha" in result.stderr


def test_alpha_is_not_advised_where_it_would_not_help(tmp_path):
    unread = calling("a")
    unread["tool_calls"][0]["function"]["arguments"] = "{"
    rows = {"reward": 1, "messages": [said("user", "Go."), unread]}, episode(2, reward=0)
    refusal = imported(saved(tmp_path / "log.jsonl", *rows), tmp_path).stderr
    assert "call that cannot be read" in refusal and "--alpha" not in refusal


def test_a_folder_gives_every_log_whether_rotated_packed_or_named_like_a_split(tmp_path):
    packers = {".gz": gzip.compress, ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True)}
    names = ["log.jsonl", "log.jsonl.1", "log.jsonl.2.gz", "log.jsonl-20260102.zst", "dev-server.jsonl", "test/a.log"]
    for name in names:
        path = saved(tmp_path / "logs" / name, episode(name, reward=1))
        path.write_bytes(packers.get(path.suffix, bytes)(path.read_bytes()))
    saved(tmp_path / "logs/config.json", {"model": "m"})
    (tmp_path / "logs/debug.log").write_text("[INFO] started")
    result = imported(tmp_path / "logs", tmp_path)
    assert {row["task"] for row in result.rows} == set(names)
    assert result.json["changed"] == {"skipped: file that is in no known format of logs": 2}
    assert imported(tmp_path / "logs/log.jsonl.2.gz", tmp_path).json["good"] == 1
