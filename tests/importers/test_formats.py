"""Each format of logs: the invented samples, those from the makers' SDKs, and real files where they are at hand."""

import json
import re
import shutil
import zipfile

import pytest

from agentr.importers.formats import NAMES
from tests.importers.logged import LOGS, TRACES, calling, imported, losses, said, saved, trained
from tests.support import ROOT, agentr

REAL = ROOT.parent / "shared/data/logs"
REFUSED = ("--errors", "^Edit refused")
WON = ("--reward", 1)


def sample(name):
    return json.loads((LOGS / name).read_text())


@pytest.mark.parametrize(
    ("name", "options", "format", "outcomes", "loss", "calls", "tools", "unseen"),
    [
        ("swe-agent.traj", REFUSED, "swe-agent", [None], [1, 0, 1, 1], 4, 0, "n/a"),
        ("errors-in-user-turns.jsonl", REFUSED, "conversations", [1], [0, 1, 1], 0, 0, "task_id"),
        ("mini-swe-agent.traj.json", (), "mini-swe-agent", [None], [0, 1, 1, 1], 4, 0, "PATCH-TEXT"),
        ("tau2-results.json", (), "tau2-bench", [1, 0], [0, 1, 1, 1, 1], 3, 0, "PRIVATE"),
        ("harbor-trial", (), "atif", [1], [0, 1, 1], 2, 1, "prompt_tokens"),
        ("inspect-log.json", (), "inspect", [1, 0], [0, 1, 1], 2, 1, "see scorer"),
        ("inspect-zstd.eval", (), "inspect", [1, 0], [0, 1, 1], 2, 1, "see scorer"),
        ("langfuse-langchain.json", (), "langfuse", [1], [0, 1, 1], 2, 1, "additional_kwargs"),
        ("langfuse-genai-parts.json", (), "langfuse", [1], [0, 1, 1], 2, 1, "parts"),
        ("claude-code-session.jsonl", (), "claude-code", [None], [0, 1, 1, 1], 4, 0, "HOOK-NOISE"),
        ("openhands-events.json", (), "openhands", [None], [0, 1, 1], 2, 0, "UI-LABEL"),
    ],
)
def test_each_sample_is_recognised_and_its_failed_step_gets_no_loss(
    tmp_path, name, options, format, outcomes, loss, calls, tools, unseen
):
    result = imported(LOGS / name, tmp_path, *options)
    assert (result.exit_code, result.json["format"]) == (0, format)
    assert [episode.outcome for episode in result.episodes] == outcomes and unseen not in result.text
    if outcomes == [None]:
        assert not result.rows and "--reward 1" in agentr("import", LOGS / name, "--out", result.run, *options).stdout
        result = imported(LOGS / name, tmp_path, *options, *WON)
    (row,) = result.rows
    assert (losses(row), len(row.get("tools", []))) == (loss, tools)
    assert sum(len(message.get("tool_calls", [])) for message in row["messages"]) == calls


def test_tasks_policies_and_errors_come_from_where_each_format_keeps_them(tmp_path):
    def first(name):
        return imported(LOGS / name, tmp_path).episodes[0]

    assert first("mini-swe-agent.traj.json").task.id == "pantry__pantry-31"
    assert first("harbor-trial").task.id == first("harbor-trial/agent/trajectory.json").task.id == "count-seeds"
    assert first("tau2-results.json").opening.messages[0][:2] == (
        "system",
        sample("tau2-results.json")["info"]["environment_info"]["policy"],
    )
    assert first("inspect-log.json").turns[0].observation == "room names are upper case"
    assert [answer.content for answer in first("claude-code-session.jsonl").turns[1].answers] == [
        "size = 20",
        "conf.toml",
    ]


def test_verifiers_tasks_are_its_examples_and_can_be_split(tmp_path):
    result = imported(LOGS / "verifiers-results.jsonl", tmp_path)
    assert [result.json[key] for key in ("format", "tasks", "good", "pairs")] == ["verifiers", 5, 4, 0]
    assert agentr("export", result.run, "--validation", 0.25, "--to", tmp_path / "data").exit_code == 0


def test_verifiers_graph_gives_each_branch_and_trains_only_what_was_sampled(tmp_path):
    messages = [(None, said("user", "Go."), 0), (0, said("assistant", "Example."), 0), (1, said("user", "Now."), 0)]
    messages += [
        (2, said("assistant", "Own."), 1),
        (None, said("user", "Sum up."), 0),
        (4, said("assistant", "Sum."), 1),
    ]
    nodes = [{"parent": parent, "message": message, "sampled": bool(own)} for parent, message, own in messages]
    trace = {"task": {"key": "k"}, "nodes": nodes, "rewards": {"a": {"score": 1, "weight": 0.75}, "b": None}}
    result = imported(saved(tmp_path / "traces.jsonl", {"task": {}, "traces": [trace]}), tmp_path)
    assert [(row["task"], row["good_reward"], trained(row)) for row in result.rows] == [
        ("k", 0.75, ["Own."]),
        ("k", 0.75, ["Sum."]),
    ]


@pytest.mark.parametrize("path", sorted(TRACES.iterdir()), ids=lambda path: path.stem)
def test_a_trace_from_its_makers_sdk_is_one_episode_whose_failed_span_masks_the_call(tmp_path, path):
    backwards = saved(tmp_path / "backwards.jsonl", *map(json.loads, path.read_text().splitlines()[::-1]))
    for source in (path, backwards):
        (row,) = imported(source, tmp_path).rows
        assert (row["task"], losses(row), len(row.get("tools", []))) == (
            "rye",
            [0, 1, 1],
            int("genai" not in path.name),
        )
        texts = [
            "You help at a bakery.",
            "Is rye bread left?",
            "",
            "Try another name.",
            "",
            "3",
            "Three loaves are left.",
        ]
        assert [message["content"] for message in row["messages"]] == texts


def test_a_span_that_lost_attributes_is_read_from_its_whole_input(tmp_path):
    text = (TRACES / "openinference.jsonl").read_text()
    (tmp_path / "cut.jsonl").write_text(text.replace("llm.input_messages.0.", "dropped."))
    assert (
        imported(tmp_path / "cut.jsonl", tmp_path).rows == imported(TRACES / "openinference.jsonl", tmp_path).rows != []
    )


def test_langfuses_flat_export_gives_what_the_nested_one_does(tmp_path):
    log = sample("langfuse-langchain.json")
    saved(tmp_path / "export/observations.jsonl", *log["observations"])
    saved(tmp_path / "export/scores.json", {"data": [log["trace"]["scores"][0] | {"traceId": "trace-1"}]})
    assert (
        imported(tmp_path / "export", tmp_path).rows == imported(LOGS / "langfuse-langchain.json", tmp_path).rows != []
    )


def test_a_score_that_may_mean_the_opposite_is_only_offered(tmp_path):
    log = sample("langfuse-langchain.json")
    log["trace"]["scores"][0]["name"] = "toxicity"
    figures = imported(saved(tmp_path / "log.json", log), tmp_path).json
    assert (figures["good"], figures["scores"]) == (0, ["toxicity"])


def test_swe_benchs_report_beside_the_logs_gives_their_rewards(tmp_path):
    log = sample("swe-agent.traj")
    log["history"][5]["content"] = "Your proposed edit has introduced new syntax error(s)."
    for task in ("won", "lost", "never-run"):
        saved(tmp_path / f"batch/{task}/{task}.traj", log)
    saved(tmp_path / "batch/results.json", {"resolved_ids": ["won"], "unresolved_ids": ["lost"]})
    result = imported(tmp_path / "batch", tmp_path)
    assert {each.task.id: each.outcome for each in result.episodes} == {"won": 1, "lost": 0, "never-run": None}
    assert losses(result.rows[0]) == [1, 0, 1, 1]


def test_mini_swe_agents_text_form_is_masked_by_its_return_codes(tmp_path):
    steps = [said("assistant", "a"), said("user", "<returncode>1</returncode>"), said("assistant", "b")]
    steps += [said("user", "<returncode>0</returncode>"), said("user", "No.", extra={"interrupt_type": "FormatError"})]
    log = saved(tmp_path / "t-1.traj.json", [said("system", "-"), said("user", "Go."), *steps, said("assistant", "c")])
    (row,) = imported(log, tmp_path, *WON).rows
    assert (row["task"], trained(row)) == ("t-1", ["b", "c"])


def test_openhands_evaluation_and_its_folder_of_events_give_what_the_list_does(tmp_path):
    events = sample("openhands-events.json")
    (listed,) = imported(LOGS / "openhands-events.json", tmp_path, *WON).rows
    lines = ({"instance_id": id, "history": events, "report": {"resolved": id == "a"}} for id in "ab")
    (evaluated,) = imported(saved(tmp_path / "output.jsonl", *lines), tmp_path).rows
    for event in events:
        saved(tmp_path / f"sessions/s/events/{event['id']}.json", event)
    (stored,) = imported(tmp_path / "sessions", tmp_path, *WON).rows
    assert (evaluated["task"], stored["task"]) == ("a", "s")
    assert evaluated["messages"] == stored["messages"] == listed["messages"]


def test_the_openhands_sdks_parallel_calls_are_one_reply(tmp_path):
    def action(id):
        call = {"id": id, "name": "run", "arguments": "{}"}
        return {"kind": "ActionEvent", "thought": [], "tool_call": call, "llm_response_id": "r"}

    def result(id, code):
        seen = {"content": [{"type": "text", "text": id}], "exit_code": code}
        return {"kind": "ObservationEvent", "tool_call_id": id, "observation": seen}

    def message(role, text):
        return {"kind": "MessageEvent", "llm_message": said(role, [{"type": "text", "text": text}])}

    events = [
        message("user", "Go."),
        action("a"),
        action("b"),
        result("a", 0),
        result("b", 2),
        message("assistant", "No."),
    ]
    log = saved(tmp_path / "events.json", [event | {"id": "-", "source": "agent"} for event in events])
    (row,) = imported(log, tmp_path, *WON).rows
    assert (losses(row), len(row["messages"][1]["tool_calls"])) == ([0, 1], 2)


def test_terminus_replies_get_back_the_form_that_their_prompt_asks_for(tmp_path):
    trial = shutil.copytree(LOGS / "harbor-trial", tmp_path / "job/trial")
    shutil.copy(LOGS / "claude-code-session.jsonl", trial / "agent")  # the agent's own log is no second episode
    calls = [{"tool_call_id": "1", "function_name": "bash_command", "arguments": {"keystrokes": "ls\n"}}]
    steps = [
        {"source": "user", "message": 'Answer with "analysis", "plan" and "commands".'},
        {
            "source": "agent",
            "message": "{",
            "observation": {"results": [{"content": "Previous response had parsing errors:"}]},
        },
        {
            "source": "agent",
            "message": "Analysis: A.\nPlan: P.",
            "tool_calls": calls,
            "observation": {"results": [{"content": "x"}]},
        },
    ]
    head = {"schema_version": "ATIF-v1.7", "agent": {"name": "terminus-2"}}
    saved(
        trial / "agent/trajectory.json", head | {"steps": steps, "continued_trajectory_ref": "trajectory.cont-1.json"}
    )
    copied = [step | {"is_copied_context": True} for step in steps]
    saved(trial / "agent/trajectory.cont-1.json", head | {"steps": [*copied, steps[2] | {"message": "Plan: Q."}]})
    result = imported(tmp_path / "job", tmp_path)
    assert (result.json["episodes"], list(map(losses, result.rows))) == (1, [[0, 1], [0, 0, 1]])
    reply = {"analysis": "A.", "plan": "P.", "commands": [{"keystrokes": "ls\n"}], "task_complete": False}
    assert json.loads(*trained(result.rows[0])) == reply


def test_claude_codes_undone_replies_and_sub_agents_are_left_out_and_a_compaction_opens_a_row(tmp_path):
    def line(id, parent, role, text, **more):
        return {"uuid": id, "parentUuid": parent, "sessionId": "s", "type": role, "message": said(role, text), **more}

    lines = [line("1", None, "user", "Go."), line("2", "1", "assistant", "UNDONE"), line("3", "1", "assistant", "Own.")]
    lines += [line("4", None, "user", "SUB", isSidechain=True), line("5", "4", "assistant", "SUB", isSidechain=True)]
    lines += [
        line("6", None, "system", "", logicalParentUuid="3"),
        line("7", "6", "user", "Summary."),
        line("8", "7", "assistant", "On."),
    ]
    result = imported(saved(tmp_path / "s.jsonl", *lines), tmp_path, *WON)
    assert [[message["content"] for message in row["messages"]] for row in result.rows] == [
        ["Go.", "Own."],
        ["Summary.", "On."],
    ]
    assert result.json["changed"] == {"left out: reply of a sub-agent, or one that was undone": 2}


def test_inspects_scorers_that_disagree_must_be_named(tmp_path):
    log = sample("inspect-log.json")
    log["samples"][0]["scores"]["style"] = {"value": {"tone": "I"}}
    path = saved(tmp_path / "log.json", log)
    assert imported(path, tmp_path).json["scores"] == ["match", "style.tone"]
    assert [each.outcome for each in imported(path, tmp_path, "--reward", "Match").episodes] == [1, 0]


def test_a_log_in_one_object_may_be_longer_than_a_row(tmp_path, monkeypatch):
    log = sample("tau2-results.json")
    log["simulations"] *= 10
    monkeypatch.setattr("agentr.importers.rows._CHUNK", 500)
    monkeypatch.setattr("agentr.importers.rows.MAX_ROW_CHARACTERS", 5000)
    assert imported(saved(tmp_path / "log.json", log), tmp_path).json["episodes"] == 20


def test_an_evaluations_folder_is_imported_without_training_the_steps_that_were_given(tmp_path):
    messages = [
        said("user", "Go."),
        said("assistant", "Action: a"),
        said("user", "ok"),
        said("assistant", "Action: b"),
        said("user", "won"),
    ]
    head = {"format": 2, "env": "e", "task": "t", "start": "planted", "given": 1, "outcome": 1.0, "ending": "done"}
    turns = [{"action": "a"}, {"action": "b"}]
    saved(tmp_path / "eval/transcripts.jsonl", head | {"messages": messages, "seed": 3, "opening": 1, "turns": turns})
    result = imported(tmp_path / "eval", tmp_path)
    assert (result.json["format"], trained(result.rows[0]), result.rows[0]["env"]) == (
        "agentr-eval",
        ["Action: b"],
        "e",
    )


def test_a_log_of_no_known_format_or_a_broken_one_gets_a_message(tmp_path):
    unknown = imported(saved(tmp_path / "a.json", {"hello": 1}), tmp_path)
    assert unknown.exit_code == 2 and all(name in unknown.stderr for name in NAMES) and "'hello'" in unknown.stderr
    assert "Choose from agentr-eval" in imported(tmp_path / "a.json", tmp_path, "--format", "x").stderr
    assert (
        "line 1: not a whole atif log (it has no 'steps')"
        in imported(tmp_path / "a.json", tmp_path, "--format", "ATIF").stderr
    )
    (tmp_path / "cut.eval").write_bytes((LOGS / "inspect-zstd.eval").read_bytes()[:-40])
    assert "not a whole .eval" in imported(tmp_path / "cut.eval", tmp_path).stderr


def test_a_conversation_with_columns_of_another_format_stays_one(tmp_path):
    row = {"id": 1, "source": "web", "kind": "chat", "type": "x", "sessionId": "s", "reward": 1}
    log = saved(tmp_path / "log.jsonl", row | {"messages": [said("user", "Go."), calling("a")]})
    assert [imported(log, tmp_path).json[key] for key in ("format", "good")] == ["conversations", 1]


def raw_episodes(path):
    """List each real episode's replies, and the number of them that failed, straight from the file."""
    if path.suffix == ".eval":
        with zipfile.ZipFile(path) as archive:
            log = {"samples": [json.loads(archive.read(name)) for name in archive.namelist() if "samples/" in name]}
    elif path.suffix == ".jsonl":
        return [json.loads(line)["completion"] for line in path.read_text().splitlines()]
    else:
        log = json.loads(path.read_text())
    if "steps" in log:
        return [[step | {"role": "assistant"} for step in log["steps"] if step["source"] == "agent"]]
    if "observations" in log:
        replies = [each["output"] for each in log["observations"] if each["type"] == "GENERATION"]
        replies = [json.loads(each) if isinstance(each, str) else each for each in replies]
        return [[reply | reply["additional_kwargs"] for reply in replies]]
    if "simulations" in log:
        return [each["messages"][1:] for each in log["simulations"]]
    return [each.get("history") or each["messages"] for each in log.get("samples", [log])]


@pytest.mark.skipif(not REAL.is_dir(), reason="the real logs are not here")
@pytest.mark.parametrize(
    ("name", "format", "tasks", "good"),
    [
        ("atif-openhands.json", "atif", 1, 0),
        ("inspect-browser.json", "inspect", 1, 1),
        ("inspect-popularity.eval", "inspect", 10, 0),
        ("langfuse-langgraph.trace.json", "langfuse", 1, 0),
        ("mini-swe-django-11049.traj.json", "mini-swe-agent", 1, 0),
        ("swe-agent-function-calling.traj", "swe-agent", 1, 0),
        ("tau2-e2e_telecom_baseline.json", "tau2-bench", 1, 1),
        ("verifiers-wordle.results.jsonl", "verifiers", 5, 11),
    ],
)
def test_a_real_log_gives_the_replies_calls_and_failures_that_it_holds(tmp_path, name, format, tasks, good):
    result = imported(
        REAL / name, tmp_path, *(("--reward", "check_answer_reward_func") if format == "verifiers" else ())
    )
    assert [result.json[key] for key in ("format", "tasks", "good")] == [format, tasks, good]
    for episode, messages in zip(result.episodes, raw_episodes(REAL / name), strict=True):
        replies = [message for message in messages if message["role"] == "assistant"]
        assert len(episode.turns) == len(replies)
        assert sum(len(turn.calls) for turn in episode.turns) == sum(
            len(each.get("tool_calls") or []) for each in replies
        )
        failed = [
            each
            for each in messages
            if each.get("error")
            or each.get("extra", {}).get("returncode")
            or "new syntax error" in str(each.get("content"))[:60]
        ]
        assert sum(not turn.valid for turn in episode.turns) == len(failed)


@pytest.mark.parametrize(
    "name",
    ["mini-swe-agent.traj.json", "openhands-events.json", "harbor-trial/agent/trajectory.json", "inspect-log.json"],
)
def test_roles_in_capitals_and_codes_as_text_change_nothing(tmp_path, name):
    text = re.sub(
        r'("(?:role|source)": )"(\w+)"', lambda found: f'{found[1]}" {found[2].upper()}"', json.dumps(sample(name))
    )
    (tmp_path / "log.json").write_text(re.sub(r'("(?:returncode|exit_code)": )(\d)', r'\1"\2"', text))
    (changed, *_), (row, *_) = (imported(path, tmp_path, *WON).rows for path in (tmp_path / "log.json", LOGS / name))
    assert changed["messages"] == row["messages"]


def test_a_screenshot_keeps_its_session_but_no_later_reply_is_trained(tmp_path):
    picture = json.dumps([{"type": "image", "source": {"data": "PIXELS"}}])
    text = (LOGS / "claude-code-session.jsonl").read_text().replace('"content": "size = 20"', f'"content": {picture}')
    (tmp_path / "log.jsonl").write_text(text)
    result = imported(tmp_path / "log.jsonl", tmp_path, *WON)
    assert (len(result.episodes[0].turns), losses(result.rows[0])) == (4, [0, 1])
    assert "[image]" in result.text and "PIXELS" not in result.text
