import os
import re
import runpy
import time
import tomllib
from typing import Literal, get_args, get_origin

import pytest

from agentr.config import Section, Settings, flatten, load_settings, parse_assignments, scheduled
from agentr.errors import UsageError
from tests.support import ROOT

TOML = '# A recipe\nmodel = "m"\n\n[splice]\njudge = "Value"\n'


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_every_recipe_parses(recipe):
    settings = load_settings(recipe)
    assert settings.model and settings.env


def test_the_defaults_are_the_papers():
    settings, paper = Settings(), load_settings(ROOT / "configs/paper.toml")
    for each in (settings, paper):
        assert [scheduled(each.splice.alpha, number) for number in (1, 2, 3, 4)] == [0.5, 0.7, 1.0, 1.0]
        assert (each.search.width, each.search.rollouts, each.search.depth) == (4, 8, 20)
        assert (each.splice.beta, each.train.eta, each.train.epochs) == (0.2, 0.2, [3, 1, 1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_as_people_save_it(encoding, tmp_path):
    (tmp_path / "c.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    assert load_settings(tmp_path / "c.toml") == load_settings(overrides={"model": "m", "splice.judge": "value"})


def test_overrides_win_over_the_file_and_keep_the_rest_of_its_section():
    given = parse_assignments(["search.width=2", "envs.textcraft.depth=[1, 2]", "tasks=none", "train.packing=False"])
    settings, quickstart = load_settings("quickstart", given), load_settings("quickstart")
    assert (settings.search.width, settings.search.depth) == (2, quickstart.search.depth)
    assert settings.envs == {"textcraft": {"level": "easy", "depth": [1, 2]}}
    assert settings.tasks is None and not settings.train.packing


@pytest.mark.parametrize(
    ("text", "message"),
    [("model = ", "not valid TOML"), ("a" + ".a" * 50 + " = 1", "levels deep"), ("#" * 2_000_000, "limit")],
    ids=["broken", "deep", "large"],
)
def test_bad_files_are_refused(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_settings(tmp_path / "c.toml")


def test_a_key_in_a_server_url_is_refused_without_being_shown():
    with pytest.raises(UsageError, match="api_key_env") as caught:
        load_settings(overrides={"server": "http://me:hunter2@127.0.0.1/v1"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "a" + ".a" * 400_000 + " = 1",
        "[a" + " . 'a'" * 150_000 + "]",
        'model = {"a"' + '."a"' * 200_000 + " = 1}",
        'model = """x"""" # \'\n' + "a." * 400_000 + "a = 1",
        "env = " + "[" * 400_000,
        "envs.a.b = " + "[" * 300 + "]" * 300,
    ],
    ids=["key", "table", "inline table", "after quotes", "open list", "list"],
)
def test_deep_nesting_is_refused_quickly(text, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    started = time.process_time()
    with pytest.raises(UsageError, match="32 levels deep"):
        load_settings(tmp_path / "c.toml")
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "text",
    ["a" * 900_000 + " = 1", 'a = "' + '\\"' * 400_000, "seed = " + "9" * 5000, f"seed = {2**64}", '"\\u001b[2J" = 1'],
    ids=["long key", "open string", "very long number", "long number", "escape sequence"],
)
def test_an_odd_file_gets_one_short_printable_error(text, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError) as caught:
        load_settings(tmp_path / "c.toml")
    assert len(str(caught.value)) < 400 and str(caught.value).isprintable()


def test_a_deep_key_in_an_assignment_is_refused():
    with pytest.raises(UsageError, match="32 levels deep"):
        load_settings(overrides=parse_assignments(["envs" + ".a" * 20_000 + "=1"]))


def test_dots_in_strings_comments_and_lists_are_not_nesting(tmp_path):
    dots = "a." * 50
    text = f"""[envs.mine]  # {dots}
basic = "\\"{dots}"
literal = ['\\', '{dots}']
lines = \"""
"{dots}" ""{dots}\\\"""{dots}\"""
raw = '''it's
{dots}'''
numbers = {[0.5] * 50}
"""
    (tmp_path / "c.toml").write_text(text)
    assert load_settings(tmp_path / "c.toml").envs == tomllib.loads(text)["envs"]


def test_no_break_spaces_are_spaces_except_in_strings(tmp_path):
    (tmp_path / "c.toml").write_text('sampling.stop\xa0=\xa0"a\xa0b"\n', encoding="utf-8")
    assert load_settings(tmp_path / "c.toml").sampling.stop == ["a\xa0b"]


def test_a_files_keys_may_be_in_any_case_but_an_environments_keep_theirs(tmp_path):
    (tmp_path / "c.toml").write_text('Model = "M"\n[SEARCH]\nWidth = 2\n[Envs.Mine]\nmaxSteps = 3\n')
    clean = {"model": "M", "search.width": 2, "envs.Mine.maxSteps": 3}
    assert load_settings(tmp_path / "c.toml") == load_settings(overrides=clean)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 1\nSeed = 2", "sets seed twice"),
        ('"search.width" = 2', "without quotes"),
        ("[search]\nseed = 2", "above the first"),
        ("search = 2", "such as search.adaptive"),
        ("tasks = true", "a number of tasks"),
        ('splice.reflections = ""', "one line"),
    ],
)
def test_a_slip_in_a_file_is_explained(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_settings(tmp_path / "c.toml")


def test_a_number_of_tasks_may_be_quoted(tmp_path):
    (tmp_path / "c.toml").write_text('tasks = "8"\n[eval.tasks]\na = "3"\nb = "./3"\n')
    settings = load_settings(tmp_path / "c.toml")
    assert (settings.tasks, settings.eval.tasks) == (8, {"a": 3, "b": "./3"})


def test_none_unsets_every_setting_that_has_no_default():
    defaults = Settings().model_dump()
    blank = {".".join(path) for path, value in flatten(defaults) if value in (None, [])}
    blank |= {"envs", "sampling.template", "engine.vllm", "compare.settings"}
    stored = {"server": "http://127.0.0.1:1/v1", "sampling": {"stop": "x", "template": {"a": 1}}, "track": "wandb"}
    assert load_settings(None, parse_assignments(f"{key}=none" for key in blank), base=stored) == Settings()


def test_none_unsets_one_environments_tasks():
    assert load_settings(None, parse_assignments(["tasks.a=none"]), base={"tasks": {"a": 1, "b": 2}}).tasks == {"b": 2}


@pytest.mark.parametrize("key", ["splice.replay", "splice.alpha", "train.warmup"])
def test_none_does_not_pass_for_a_default_that_does_something(key):
    with pytest.raises(UsageError, match=f"Bad setting {key}"):
        load_settings(overrides=parse_assignments([f"{key}=none"]))


def test_an_assignment_of_several_lines_loses_none():
    assert parse_assignments(["envs.a.code=1\nx = 2"]) == {"envs.a.code": "1\nx = 2"}


@pytest.mark.parametrize("path", ["", "/v1", "/v1beta/openai", "/api/paas/v4"])
def test_a_server_url_may_have_any_path(path):
    url = f"http://127.0.0.1:1{path}"
    settings = load_settings(overrides={"server": f"{url}/", "judge.server": url})
    assert settings.server == settings.judge.server == [url]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("me:hunter2@127.0.0.1/v1", "base URL"),
        ("http://me:hunter2/x@127.0.0.1/v1", "base URL"),
        ("http://127.0.0.1/v1#hunter2", "base URL"),
        ("http://127.0.0.1/v1?key=hunter2", "api_key_env"),
        ("http://127.0.0.1/v1/chat/completions", "adds the route"),
    ],
)
def test_a_url_that_is_no_base_url_is_refused_without_being_shown(url, message):
    with pytest.raises(UsageError, match=message) as caught:
        load_settings(overrides={"server": url})
    assert "hunter2" not in str(caught.value)


@pytest.fixture(scope="module")
def page_script():
    return runpy.run_path(str(ROOT / "scripts/reference_page.py"))


def test_the_reference_page_is_current_and_lists_every_setting(page_script):
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert page == page_script["page"](), "Run python scripts/reference_page.py."
    listed = set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE))
    assert {".".join(path) for path, _ in flatten(Settings().model_dump())} <= listed


def test_the_reference_lists_what_environments_and_stored_files_describe(page_script):
    listed = set(re.findall(r"^\| `([^`]+)` \|", page_script["page"](), re.MULTILINE))
    assert {"envs.agent.lose_on", "envs.sokoban.view", "envs.sokoban.boxes", "reached_tasks()", "slow_start"} <= listed
    assert {"replay_failed", "never_solved", "relabelled_from", "draws", "on_call(call)"} <= listed
    assert not {"envs.agent.withheld", "abandon()", "starts_programs"} & listed


def test_no_page_is_made_while_a_setting_has_no_description(page_script):
    class Extra(Section):
        """A section."""

        size: int = 1

    with pytest.raises(ValueError, match=r"extra\.size has no description"):
        page_script["table"]("Extra", Extra, "extra.")


def test_settings_can_come_from_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"seed = 4\n")
    os.close(writing)
    try:
        assert load_settings(f"/dev/fd/{reading}").seed == 4
    finally:
        os.close(reading)


def test_every_choice_of_a_setting_can_be_given_with_set():
    tried = []
    for table, section in Settings.model_fields.items():
        for key, field in getattr(section.annotation, "model_fields", {}).items():
            for choice in get_args(field.annotation) if get_origin(field.annotation) is Literal else ():
                settings = load_settings(overrides=parse_assignments([f"{table}.{key}={choice}"]))
                assert getattr(getattr(settings, table), key) == choice
                tried.append(f"{table}.{key}={choice}")
    assert "guide.source=none" in tried
