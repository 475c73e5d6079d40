import re

import pytest

from agentr.config import Settings, flatten, load_settings, parse_assignments, scheduled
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


def test_every_setting_is_documented():
    documented = set(re.findall(r"^\| `([\w.]+)` \|", (ROOT / "docs/settings.md").read_text(), re.MULTILINE))
    assert {".".join(path) for path, _ in flatten(Settings().model_dump())} <= documented
