"""A program under each command, its failures, and the processes that it leaves."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from aiohttp import web

from agentr.envs.agent.tasks import Tasks
from agentr.errors import EnvironmentFault
from agentr.samplers.base import Completion
from tests.commands.support import family_of, launched, survivors, wait_until
from tests.envs.agent.support import PROGRAMS, SEARCH, flags_for, options_for, shopper
from tests.envs.agent.test_endpoint import CALL, play
from tests.samplers.fake_server import FakeServer, chat
from tests.support import ROOT, agentr, in_background, rows_of, sets

KINDS = pytest.mark.parametrize("kind", ["function", "command"])


def alive(pids):
    return survivors(psutil.Process(pid) for pid in pids if psutil.pid_exists(pid))


@KINDS
def test_a_program_is_searched_spliced_and_evaluated(kind, scripted, tmp_path):
    scripted.policy = shopper
    given = (*flags_for(options_for(tmp_path, "plain", kind, tasks=2)), "--model", "m", "--json")
    assert agentr("build-trees", *given, "--out", tmp_path / "run", *SEARCH).json["solved_tasks"] == 2
    assert agentr("splice", tmp_path / "run", "--json").json["revision"]
    for row in rows_of(tmp_path / "run/iter-01/samples.jsonl"):
        for reply, result in zip(row["messages"][1::2], row["messages"][2::2], strict=False):
            assert reply["tool_calls"] and not (reply["loss"] and result["content"].startswith("Error"))
        if row["kind"] == "revision":
            (reflection,) = (message for message in row["messages"] if message.get("reflection"))
            assert reflection["content"] and reflection["tool_calls"] and row["replay"] == "verified"
    assert agentr("eval", *given).json["tasks"] == 2


def test_a_run_is_refused_once_the_programs_reward_is_edited(scripted, tmp_path):
    scripted.policy, copy = shopper, tmp_path / "mine.py"
    copy.write_text(PROGRAMS.read_text())
    given = flags_for(options_for(tmp_path, "plain") | {"function": f"{copy}:plain"})
    command = ("build-trees", *given, "--model", "m", "--out", tmp_path / "run", *SEARCH)
    assert agentr(*command).exit_code == 0
    copy.write_text(f"{PROGRAMS.read_text()}\n# A harmless edit.")
    assert agentr(*command).exit_code == 0
    copy.write_text(PROGRAMS.read_text().replace('endswith("3")', 'endswith("4")'))
    assert "had the reward 1, and now has 0" in agentr(*command).stderr


def test_check_forecasts_how_often_tools_run(scripted, tiny_model, tmp_path):
    scripted.policy = shopper
    given = (*flags_for(options_for(tmp_path, "plain", tasks=3)), "--model", tiny_model, *SEARCH, *sets(iters=1))
    checked = agentr("check", *given, "--json").json
    built = agentr("build-trees", *given, "--out", tmp_path / "run", "--json").json
    assert checked["ok"] and 0.5 < checked["forecast"]["env_steps"] / built["env_steps"] < 2
    assert 0 < checked["forecast"]["tool_runs"] < checked["forecast"]["env_steps"]


def test_check_and_search_say_that_replies_were_cut_off(scripted, tiny_model, tmp_path):
    scripted.policy = lambda request: Completion("The price of", cut_short=True)
    given = (*flags_for(options_for(tmp_path, "plain")), "--model", tiny_model, *SEARCH, "--json")
    assert any("replies were cut off" in note for note in agentr("check", *given).json["notes"])
    assert "replies were cut off" in agentr("build-trees", *given, "--out", tmp_path / "run").stderr


def test_a_run_whose_every_task_fails_is_not_told_to_allow_more_failures(scripted, tmp_path):
    scripted.policy = shopper
    given = (*flags_for(options_for(tmp_path, "fails", how="good")), "--model", "m", *sets(eval__validate="false"))
    result = agentr("self-train", *given, "--out", tmp_path / "run", *sets(max_failed=1))
    assert result.exit_code == 1 and "gave no reward" in result.stderr and "Mend the cause" in result.stderr
    assert "max_failed" not in result.stderr


def test_a_program_is_compared_with_the_baselines(scripted, tiny_model, tmp_path):
    # It gives up after one error, so that even a cut at the end leaves the program's loop enough turns to recover.
    scripted.policy = lambda request: "No idea." if "Error" in request.messages[-1].content else shopper(request)
    given = (*flags_for(options_for(tmp_path, "plain", tasks=2)), "--model", tiny_model, *SEARCH, "--json")
    small = sets(iters=1, compare__seeds=1, train__epochs=1, train__rank=2, eval__validate="false")
    result = agentr("compare", *given, *small, "--out", tmp_path / "run")
    assert result.exit_code == 0, result.stderr
    steps = {name: arm["steps"] for name, arm in result.json["arms"].items()}
    assert steps == {"start": 0, "good-only": 1, "direct-revision": 1, "dpo": 1, "agent-r": 1}
    for arm, judges in (("good-only", set()), ("direct-revision", {"end"}), ("agent-r", {"value"})):
        rows = rows_of(tmp_path / "run/seed-0" / arm / "iter-01/samples.jsonl")
        assert {row["judge"] for row in rows if row["kind"] == "revision"} == judges
    assert "planted" not in result.stderr and result.json["arms"]["start"]["recovery"] is not None


def test_the_example_trains_by_self_training_and_by_rl(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    small = sets(tasks=2, eval__tasks=2, sampling__max_tokens=4, warm_start__epochs=1, eval__validate="false")
    given = ("--config", "configs/agent-cpu.toml", "--model", tiny_model, *small, "--json")
    warmed = agentr("self-train", *given, "--iters", 0, "--out", tmp_path / "warm")
    assert warmed.exit_code == 0 and (tmp_path / "warm/iter-00/adapter").is_dir(), warmed.stderr
    online = agentr("rl", *given, "--steps", 1, "--out", tmp_path / "rl", *sets(rl__group_size=2, rl__groups=2))
    assert online.exit_code == 0 and online.json["failed_tasks"] == 0, online.stderr


@KINDS
@pytest.mark.parametrize(
    ("how", "named"),
    [("raise", "CancelledError"), ("exit", "status 3"), ("hang", "no answer in 2 s"), ("good", "gave no reward")],
)
def test_a_crash_a_hang_or_a_missing_reward_is_a_fault_with_its_stderr_tail(kind, how, named, tmp_path):
    with pytest.raises(EnvironmentFault, match=named) as raised:
        play(options_for(tmp_path, "fails", kind, how=how), "Hi.", pool={"timeout": 2 if how == "hang" else 60})
    assert "the last words" in str(raised.value)


def test_a_reward_is_scaled_by_its_range(tmp_path):
    options = options_for(tmp_path, "fails", how=5)
    assert play(options | {"reward_range": [-10, 10]}, "Hi.").outcome == 0.75
    with pytest.raises(EnvironmentFault, match="reward_range"):
        play(options, "Hi.")


@KINDS
def test_the_program_never_gets_the_actors_key_and_its_children_end(kind, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "ACTOR_KEY", "COPY_OF_IT"):
        monkeypatch.setenv(name, "sk-of-openai" if name == "OPENAI_API_KEY" else "sk-of-the-actor")
    episode = play(options_for(tmp_path, "spawns", kind), CALL, "3", engine={"api_key_env": "ACTOR_KEY"})
    (note,) = rows_of(tmp_path / "notes.jsonl")
    assert episode.outcome == 1 and "sk-of" not in json.dumps(note) and not alive(note["pids"])
    assert note["variables"]["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")


@KINDS
def test_a_killed_search_leaves_no_process_and_the_same_command_finishes_it(kind, tmp_path):
    run, hold, held = tmp_path / "run", [True], []

    async def answer():
        past_first_turn = any(message["role"] == "assistant" for message in server.bodies[-1]["messages"])
        while hold[0] and past_first_turn and list(run.glob("iter-01/trees/[!.]*.json")):
            held.append(True)  # the second task's program is waiting for this reply
            await asyncio.sleep(0.02)
        return web.json_response(chat(CALL))

    with in_background(FakeServer(answer)) as server:
        served = ("--model", "m", "--backend", "openai", "--server", server.url, *sets(concurrency=1))
        given = ("build-trees", *flags_for(options_for(tmp_path, "spawns", kind, tasks=2)), *served, "--out", run)
        given = (*given, "--json", *sets(search__simulations=1, search__width=1, search__rollouts=1))
        with launched(*given) as process:
            wait_until(lambda: held, process)
            family = family_of(process)
            assert "sleep" in {member.name() for member in family}
            os.kill(process.pid, signal.SIGKILL)
            wait_until(lambda: not survivors(family))
        hold[0] = False
        assert agentr(*given).exit_code == 0
    assert len(list(run.glob("iter-01/trees/*.json"))) == 2
    assert not alive(pid for note in rows_of(tmp_path / "notes.jsonl") for pid in note["pids"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"command": "python x.py"}, "either command"),
        ({"function": "missing.py:run"}, "no file"),
        ({"function": f"{PROGRAMS}:absent"}, "no function named absent"),
        ({"function": f"{PROGRAMS}:price"}, "must take (task, base_url, api_key, seed)"),
        ({"others.user": "localhost"}, "others.user needs a base URL"),
        ({"tasks": "missing.jsonl"}, "Cannot read missing.jsonl: no such file. Set envs.agent.tasks"),
    ],
)
def test_a_bad_setting_is_named_before_any_model_is_asked(change, named, scripted, tmp_path):
    given = flags_for(options_for(tmp_path, "plain") | change)
    result = agentr("build-trees", *given, "--model", "m", "--out", tmp_path / "run")
    assert result.exit_code == 2 and named in result.stderr and not scripted.requests


def test_tasks_without_a_split_give_up_about_a_fifth_whatever_their_order(tmp_path):
    lines = [json.dumps({"ID": number}) for number in range(1000)]
    (tmp_path / "one").write_text("\n".join(lines))
    (tmp_path / "other").write_text("\ufeff" + "\r\n\r\n".join(reversed(lines)))
    one, other = Tasks(tmp_path / "one"), Tasks(tmp_path / "other")
    assert 160 < len(one.of("test")) < 240 and len(one.of("train")) + len(one.of("test")) == 1000
    assert set(one.of("test")) == set(other.of("test"))
