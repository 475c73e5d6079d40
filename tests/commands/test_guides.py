import pytest

from tests.commands.test_commands import TRAINING, forbid_models
from tests.support import ROOT, Scripted, agentr, choosing, rows_of, sets

LAMP, GUIDED = (f"{ROOT}/tests/worlds.py:{name}" for name in ("Lamp", "GuidedLamp"))
SEARCH = sets(search__simulations=1, search__rollouts=1, search__depth=3, splice__judge="value", splice__max_pairs=2)


@pytest.fixture
def models(monkeypatch):
    """The actor never lights the lamp, and the model `wise` always does."""

    def wise(request):
        taken = any(message.content.startswith("You take") for message in request.messages)
        return "Action: strike" if taken else "Action: take"

    def make_sampler(settings, today):
        return Scripted(wise if settings.model == "wise" else choosing("look", "dance"))

    monkeypatch.setattr("agentr.samplers.backends.make_sampler", make_sampler)


@pytest.mark.parametrize("source", ["expert", "teacher"])
def test_trees_without_a_good_path_give_guided_rows_that_stand_apart(source, models, tmp_path):
    run = tmp_path / "run"
    assert agentr("build-trees", "--env", GUIDED, "--model", "m", "--out", run, *SEARCH).exit_code == 0
    assert "Nothing to train on" in agentr("splice", run).stderr
    result = agentr("splice", run, "--json", *sets(guide__source=source, teacher__model="wise"))
    assert result.json["guided_revision"] == result.json["revision"] > 0
    assert {row["guide"] for row in rows_of(run / "iter-01/samples.jsonl")} == {source}
    assert f"the {source} plays on" in agentr("show", run).stdout
    assert agentr("report", run).exit_code == 0
    exported = agentr("export", run, "--to", tmp_path / "data", "--json")
    assert (result.json["guided_good"] > 0) == (source == "expert")
    assert exported.json["rows"] == result.json["revision"] + result.json["good"]
    assert "guide" in (tmp_path / "data/README.md").read_text()


def test_a_teacher_writes_the_warm_start_of_an_environment_without_demonstrations(models, tiny_model, tmp_path):
    warm = sets(warm_start__source="teacher", warm_start__demonstrations=2, teacher__model="wise")
    result = agentr("build-trees", "--env", LAMP, "--model", tiny_model, "--out", tmp_path, *SEARCH, *TRAINING, *warm)
    assert result.exit_code == 0, result.stderr
    assert [(row["guide"], row["good_reward"]) for row in rows_of(tmp_path / "iter-00/samples.jsonl")] == [
        ("teacher", 1)
    ] * 2
    assert (tmp_path / "iter-00/adapter").exists()


@pytest.mark.parametrize(
    ("env", "settings", "named"),
    [
        (LAMP, {"guide__source": "expert"}, "needs an expert() method"),
        (LAMP, {"guide__source": "teacher"}, "Set teacher.model"),
        (GUIDED, {"guide__source": "expert", "splice__replay": "off"}, "needs --replay verify"),
    ],
)
def test_a_guide_that_cannot_play_is_refused_before_any_search(env, settings, named, tiny_model, tmp_path, monkeypatch):
    forbid_models(monkeypatch)
    result = agentr("self-train", "--env", env, "--model", tiny_model, "--out", tmp_path / "run", *sets(**settings))
    assert result.exit_code == 2 and named in result.stderr and not (tmp_path / "run").exists()
