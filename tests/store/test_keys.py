"""A key goes only to the server that it is for, and a command stays outside the run."""

import json
import shlex
import shutil
import stat
import sys
from contextlib import ExitStack

import pytest

from agentr.config import load_settings
from agentr.config.keys import key_variable
from agentr.masking import HIDDEN, masked
from agentr.store.record import Record, public_settings, read_record, write_record
from agentr.store.resume import update_record
from agentr.store.run import Run
from agentr.store.secrets import remember_command
from tests.commands.support import searching
from tests.samplers.fake_server import FakeServer, chat, refuse
from tests.store.test_record import KEY
from tests.support import agentr, choosing, in_background, sets

THEIRS = "http://127.0.0.1:9/v1"  # only ever written into settings
AGENT = """
import json, os, sys, urllib.request
def ask(model):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello."}]}).encode()
    headers = {"Content-Type": "application/json", "Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
task = json.loads(os.environ["AGENTR_TASK"])
if task.get("crash"):
    sys.exit(f"usage error in {sys.argv}")
if task.get("user"):
    ask("user")
print(float(ask("actor")["choices"][0]["message"]["content"].endswith("a")))
"""


@pytest.fixture
def another_machine(monkeypatch, tmp_path):
    """Call it to move there."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))


def agent_run(folder, command, *tasks):
    (folder / "agent.py").write_text(AGENT)
    rows = [{"id": number, "split": "train", **task} for number, task in enumerate(tasks)]
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, [*rows, {"id": "held", "split": "test"}])))
    options = sets(envs__agent__command=command, envs__agent__tasks=folder / "tasks.jsonl", max_failed=0.9)
    small = sets(search__simulations=1, search__rollouts=2, search__width=2)
    return ["build-trees", "--env", "agent", "--model", "m", "--out", folder / "run", *options, *small]


def holding(secret, *folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in files if secret.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        ("https://api.openai.com/v1", True),
        ("https://EU.api.openai.com:443/v1", True),
        ("https://gateway.example/openai/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://notapi.openai.com/v1", False),
        ("https://gateway.example/other/v1", False),
        ("https://gateway.example:8443/openai/v1", False),
    ],
)
def test_openais_key_is_for_its_own_address_and_the_one_that_the_user_exported(url, gets_it, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://Gateway.example/openai/v1/")
    assert key_variable(url, None) == ("OPENAI_API_KEY" if gets_it else None)
    assert key_variable(url, "MINE") == "MINE"


def test_each_server_gets_only_the_key_that_is_named_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("JUDGE_KEY", "key-of-the-judge")
    with ExitStack() as stack:
        scripts = ([chat("a"), chat("b")] * 50, [chat("Judgement: Bad")], [chat("Hi.")])
        actor, judge, user = (stack.enter_context(in_background(FakeServer(*script))) for script in scripts)
        judging = sets(splice__judge="actor", splice__judge_model="j", judge__backend="openai", judge__server=judge.url)
        named = sets(envs__agent__others__user=user.url, judge__api_key_env="JUDGE_KEY")
        search = agent_run(tmp_path, f"{sys.executable} {tmp_path}/agent.py", {"user": True})
        assert agentr(*search, "--backend", "openai", "--server", actor.url, *judging, *named).exit_code == 0
        assert agentr("splice", tmp_path / "run").exit_code == 0
    sent = [{headers.get("Authorization") for headers in server.headers} for server in (actor, judge, user)]
    assert sent == [{None}, {"Bearer key-of-the-judge"}, {None}]


def test_a_server_that_wants_a_key_is_told_how_it_gets_one(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with in_background(FakeServer(refuse(401), chat("Action: look"))) as server:
        assert "--set engine.api_key_env=" in agentr(*searching(tmp_path / "a", server, tasks=1)).stderr
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        agentr(*searching(tmp_path / "b", server, tasks=1))
    assert [server.headers[place].get("Authorization") for place in (0, -1)] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize(
    ("variable", "address"),
    [
        ({"engine.api_key_env": "MINE"}, "server"),
        ({"judge.api_key_env": "MINE"}, "judge.server"),
        ({"teacher.api_key_env": "MINE"}, "teacher.server"),
        ({"envs.mcp.api_key_env": "MINE"}, "envs.mcp.url"),
        ({"envs.agent.others.user.api_key_env": "MINE"}, "envs.agent.others.user.server"),
        ({"envs.qa.api_key": "env:MINE"}, "envs.qa.url"),
        ({"envs.own.headers": ["env:MINE"]}, "envs.own.endpoint"),
    ],
)
def test_only_the_users_own_run_can_name_a_variable_for_a_server(variable, address, tmp_path, another_machine):
    def names_it():
        return "MINE" in read_record(run).settings.model_dump_json()

    run = Run(tmp_path / "run")
    write_record(run, Record(load_settings(overrides=variable | {address: THEIRS})))
    assert names_it()
    own = run.config.read_text()
    run.config.write_text(own.replace(":9/", ":10/"))  # as it may come back from someone else
    assert not names_it()
    run.config.write_text(own)
    another_machine()
    assert not names_it()
    update_record(run, Record(read_record(run).settings))  # a command there neither approves it nor loses it
    assert not names_it() and "MINE" in run.config.read_text()


def test_a_released_runs_default_key_is_no_choice(tmp_path):
    named = {"api_key_env": "OPENAI_API_KEY"}
    settings = {"server": [THEIRS], "engine": named, "judge": named, "teacher": named}
    (tmp_path / "config.json").write_text(json.dumps({"format": 2, "settings": settings}))
    record = read_record(Run(tmp_path))
    assert "OPENAI_API_KEY" not in record.settings.model_dump_json() and not record.withheld


@pytest.mark.parametrize(
    "command",
    [
        "/usr/bin/python agent.py --key hunter",
        "python agent.py --header 'Authorization: Bearer hunter'",
        ["python", "agent.py", "hunter"],
        "env DB_PASSWORD=hunter python agent.py",
        "DB_PASSWORD=hunter python agent.py",
        "python 'agent.py hunter",
    ],
)
@pytest.mark.parametrize("env", ["agent", "mcp"])
def test_a_run_holds_only_a_commands_program_and_hash(command, env, tmp_path, another_machine):
    run = Run(tmp_path / "run")
    write_record(run, Record(load_settings(overrides={f"envs.{env}.command": command})))
    assert not holding("hunter", run.folder) and not holding("agent.py", run.folder)
    assert read_record(Run(shutil.copytree(run.folder, tmp_path / "copy"))).settings.envs[env]["command"] == command
    (kept,) = holding("hunter", tmp_path / "state")
    assert (stat.S_IMODE(kept.stat().st_mode), stat.S_IMODE(kept.parent.stat().st_mode)) == (0o600, 0o700)
    another_machine()
    assert "command" not in read_record(run).settings.envs.get(env, {})


def test_a_message_keeps_a_commands_flags_files_and_modules():
    remember_command(f"python -m my_package --verbose missing.py --key={KEY} hunter22")
    assert (
        masked(f"my_package --verbose missing.py {KEY} hunter22")
        == f"my_package --verbose missing.py {HIDDEN} {HIDDEN}"
    )


def test_a_released_runs_command_is_used_and_never_shown(tmp_path):
    settings = {"envs": {"agent": {"command": f"python agent.py --key {KEY}"}}}
    (tmp_path / "config.json").write_text(json.dumps({"format": 2, "settings": settings}))
    record = read_record(Run(tmp_path))
    assert record.settings.envs == settings["envs"] and KEY not in json.dumps(public_settings(record.settings))


def test_a_command_is_spliced_here_and_must_be_given_again_elsewhere(tmp_path, scripted, another_machine):
    scripted.policy = choosing("a", "b")
    command, run = (
        shlex.join([sys.executable, f"{tmp_path}/agent.py", "--key", KEY, "-p", "swordfish"]),
        tmp_path / "run",
    )
    results = [
        agentr(*agent_run(tmp_path, command, {}, {}, {"crash": True})),
        agentr("splice", run),
        agentr("report", run),
    ]
    assert [result.exit_code for result in results] == [1, 0, 0] and "usage error" in results[0].stderr
    assert (
        "was made with envs.agent.command" in agentr(*agent_run(tmp_path, f"{command} -v", {}, {}, {"crash": 1})).stderr
    )
    another_machine()
    lacking = agentr("splice", run)
    assert lacking.exit_code == 2 and "does not pass on envs.agent.command" in lacking.stderr
    assert agentr("splice", run, *sets(envs__agent__command=command)).exit_code == 0
    for secret in (KEY, "swordfish"):
        assert not holding(secret, run) and not any(secret in result.stdout + result.stderr for result in results)
