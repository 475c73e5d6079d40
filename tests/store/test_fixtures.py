"""Every run that a release stored opens, reports, splices, trains and exports, wherever it now lies."""

import json
import shutil

import pytest

from agentr.commands.runs import settings_of
from agentr.store.record import read_record
from agentr.store.run import Run
from agentr.store.samples import read_preferences, read_samples
from agentr.store.trees import load_tree
from tests.support import ROOT, agentr, rows_of, sets

FIXTURES = ROOT / "tests/fixtures"
PROJECT = "project-format-2"
SEARCHED = [
    "run-format-1",
    "textcraft-format-1",
    "tools-native-format-1",
    "tools-text-format-1",
    "run-format-2",
    f"{PROJECT}/self-train",
    f"{PROJECT}/own-agent",
]
WITH_ROWS = [*SEARCHED, f"{PROJECT}/logs"]
RL = ["rl-format-1", f"{PROJECT}/rl"]
WITH_ADAPTERS = ["run-format-1", "run-format-2", f"{PROJECT}/self-train", *RL]


@pytest.fixture
def run(name, tmp_path, monkeypatch):
    """A copy of the fixture. The working folder is the one that holds it."""
    top = name.partition("/")[0]
    shutil.copytree(FIXTURES / top, tmp_path / top)
    monkeypatch.chdir((tmp_path / name).parent)
    return Run(tmp_path / name)


@pytest.fixture
def model(run, tiny_model):
    """The model that the fixtures name and do not hold."""
    for name in ("tiny", "tiny-model"):
        shutil.copytree(tiny_model, run.folder.with_name(name))
    return run.folder.with_name("tiny-model")


def succeeds(*arguments):
    result = agentr(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return result.json


def newest_rows(run):
    return rows_of(run.iterations()[-1].samples)


def test_no_fixture_is_left_out():
    found = {path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("config.json")}
    assert found == {*WITH_ROWS, *RL}


@pytest.mark.parametrize("name", [*WITH_ROWS, *RL])
def test_it_opens_and_reports(run):
    assert read_record(run).settings.seed == 0
    assert len(run.read_metrics()) == len(rows_of(run.metrics))
    trees = 0
    for iteration in run.iterations():
        for path in iteration.tree_paths():
            trees += 1
            assert len(load_tree(path).nodes) == len(json.loads(path.read_text())["nodes"])
        for path, read in ((iteration.samples, read_samples), (iteration.preferences, read_preferences)):
            if path.exists():
                assert [row.id for row in read(path)] == [row["id"] for row in rows_of(path)]
    reported = succeeds("report", run.folder)
    assert reported["trees"] == trees
    assert not [note for note in reported["notes"] if "damaged" in note or "older" in note]


@pytest.mark.parametrize("name", SEARCHED)
def test_it_splices(run, tmp_path):
    spliced = succeeds("splice", run.folder, "--judge", "value", "--out", tmp_path / "copy")
    assert spliced["trees"] == len(run.iterations()[-1].tree_paths()) and not spliced["failed_tasks"]
    assert spliced["revision"] > 0 and spliced["good"] > 0


@pytest.mark.parametrize("name", WITH_ROWS)
def test_it_trains(run, model, tmp_path):
    quick = sets(train__rank=1, train__epochs=1)
    trained = succeeds("train", run.folder, "--model", model, "--out", tmp_path / "copy", *quick)
    assert trained["rows"] > 0 and trained["trained_tokens"] > 0
    assert (Run(tmp_path / "copy").iterations()[-1].adapter / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("name", WITH_ROWS)
def test_it_exports_its_rows(run, tmp_path):
    number = run.iterations()[-1].number
    exported = succeeds("export", run.folder, "--iteration", number, "--format", "openai", "--to", tmp_path / "data")
    assert exported["rows"] == len(newest_rows(run)) > 0


@pytest.mark.parametrize("name", WITH_ADAPTERS)
def test_it_exports_its_adapter(run, model, tmp_path):
    last, weights = run.iterations()[-1], "adapter_model.safetensors"
    succeeds("export", run.folder, "--iteration", last.number, "--format", "adapter", "--to", tmp_path / "out")
    assert (tmp_path / "out" / weights).read_bytes() == (last.adapter / weights).read_bytes()


@pytest.mark.parametrize("name", [f"{PROJECT}/self-train"])
def test_a_finished_self_training_run_resumes_without_a_request(run, model, scripted):
    resumed = succeeds("self-train", "--config", "self-train.toml")
    assert [row["iteration"] for row in resumed["iterations"]] == [0, 1, 2] and scripted.requests == []


@pytest.mark.parametrize("name", [f"{PROJECT}/rl"])
def test_an_rl_run_trains_on_from_its_state(run, model):
    result = agentr("rl", "--config", "rl.toml", "--steps", 2, "--json")
    assert "goes on after step 1" in result.stderr and result.json["steps"] == 2


@pytest.mark.parametrize("name", [f"{PROJECT}/own-agent"])
def test_the_released_limit_of_a_reply_does_not_count_as_chosen(run):
    stored = json.loads(run.config.read_text())
    stored["settings"]["sampling"]["max_tokens"] = 256
    run.config.write_text(json.dumps(stored))
    assert settings_of(run, None, {}).sampling.max_tokens is None
    assert settings_of(run, None, {"sampling.max_tokens": 256}).sampling.max_tokens == 256
