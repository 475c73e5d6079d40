"""Secrets reach no file and no terminal, trust is not inherited, and control characters are shown as text."""

import json

import pytest

from agentr.masking import HIDDEN
from tests.commands.support import searching
from tests.store.test_record import KEY, stored
from tests.support import agentr, choosing, sets
from tests.worlds import Lamp

ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b1m"


class Keyed(Lamp):
    def __init__(self, api_key="", url="", password=""):
        self.key, self.url, self.password = api_key, url, password

    def reset(self, task, seed):
        if task.endswith("-0"):
            raise RuntimeError(f"{self.url} refused {self.key} and {self.password}{ESCAPES}")
        return f"{super().reset(task, seed)} The note says {self.key}.{ESCAPES}"


def build(run, **options):
    given = sets(**{f"envs__keyed__{name}": value for name, value in options.items()})
    return agentr(*searching(run, tasks=4, env=f"{__file__}:Keyed"), *given)


def everything(run, *results):
    written = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file()).decode()
    return written + "".join(result.stdout + result.stderr for result in results)


def test_a_secret_that_an_environment_repeats_is_masked_everywhere(tmp_path, scripted):
    scripted.policy = choosing("take", "strike", "look")
    built = build(tmp_path, api_key=KEY, url="http://ann:p%40ssw0rd@localhost/?page=1&key=K7", password="hunter")
    assert built.json["failed_tasks"] == 1 and f"http://ann:{HIDDEN}@localhost/?page=1&key={HIDDEN}" in built.stderr
    text = everything(tmp_path, built, agentr("report", tmp_path))
    assert not any(secret in text for secret in (KEY, "p%40ssw0rd", "key=K7", "hunter"))
    assert not any(KEY in request.messages[1].content for request in scripted.requests)
    assert "does not pass on envs.keyed.api_key" in agentr("splice", tmp_path, "--judge", "end").stderr


def test_an_option_may_name_a_variable_which_later_commands_read(tmp_path, scripted, monkeypatch):
    scripted.policy = choosing("take", "strike", "look")
    unset = build(tmp_path, api_key="env:SHOP_KEY")
    assert unset.exit_code == 2 and "export SHOP_KEY" in unset.stderr
    monkeypatch.setenv("SHOP_KEY", KEY)
    built, spliced = build(tmp_path, api_key="env:SHOP_KEY"), agentr("splice", tmp_path, "--judge", "end", "--json")
    assert spliced.json["revision"] > 0 and "pass on" not in spliced.stderr
    assert KEY not in everything(tmp_path, built, spliced) and "env:SHOP_KEY" in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "value", "public"),
    [
        *((name, "short", HIDDEN) for name in ("dsn", "db_pass", "pwd", "hf_token")),
        ("database", "postgres://ann:sh@rt@db/shop", f"postgres://ann:{HIDDEN}@db/shop"),
        ("databases", ["postgres://ann:short@db/shop"], HIDDEN),
        ("headers", {"Accept": "text/html", "X-Key": "abc"}, {"Accept": "text/html", "X-Key": HIDDEN}),
        ("headers", ["Authorization: Basic abc"], HIDDEN),
        ("headers", ["name", "price"], ["name", "price"]),
        ("max_pass", 3, 3),
        ("stop_token", "</s>", "</s>"),
        ("command", "env:MY_COMMAND", "env:MY_COMMAND"),
    ],
)
def test_credentials_are_hidden_and_the_rest_is_kept(name, value, public):
    assert stored(name, value) == public


def test_trust_in_a_models_code_is_never_taken_from_a_run(tmp_path, scripted, monkeypatch):
    trust = sets(engine__trust_remote_code="true", engine__vllm__trust_remote_code="true")
    agentr(*searching(tmp_path, tasks=1), *trust)
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["engine"]["trust_remote_code"]
    engines = []
    monkeypatch.setattr(
        "agentr.samplers.backends.make_sampler", lambda given, _: engines.append(given.engine) or scripted
    )
    agentr("splice", tmp_path, "--judge", "actor", "--out", tmp_path / "a")
    agentr("splice", tmp_path, "--judge", "actor", "--out", tmp_path / "b", *trust)
    assert [(each.trust_remote_code, bool(each.vllm)) for each in engines] == [(False, False), (True, True)]


def test_control_characters_never_reach_the_terminal(scripted):
    env = ("--env", f"{__file__}:Keyed")
    for command in (("play", "--task", "train-1"), ("play", "--task", "train-0"), ("eval", "--model", "m")):
        result = agentr(*command, *env, input="")
        printed = result.stdout + result.stderr
        assert "\\x1b]0;title\\x07" in printed and not set(printed) & set("\x1b\x07\x9b")
    result = agentr("play", "--task", "train-1", "--json", *env, input="")
    assert "\x9b" not in result.stdout and result.json["observation"].endswith(ESCAPES)
