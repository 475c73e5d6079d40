"""What a release stored must open whole in every later one."""

import json
import shutil
from dataclasses import replace

import pytest

from agentr.model.loading import attach_adapter
from agentr.store.record import read_record
from agentr.store.run import Run
from agentr.store.samples import read_samples
from agentr.store.trees import load_tree, save_tree
from agentr.store.verdicts import load_verdicts
from tests import tiny
from tests.support import ROOT, agentr, rows_of


@pytest.fixture
def run(tmp_path):
    return Run(shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run"))


def samples_of(folder):
    """Whatever format they were stored in, with the id that they were stored under."""
    path = Run(folder).iteration(1).samples
    assert [sample.id for sample in read_samples(path)] == [row["id"] for row in rows_of(path)]
    return [replace(sample, format=0) for sample in read_samples(path)]


def test_format_1_opens_whole(run, tmp_path):
    iteration = run.iteration(1)
    assert read_record(run).settings.search.simulations == 2
    for path in iteration.tree_paths():
        save_tree(load_tree(path), tmp_path / "again.json")
        assert json.loads((tmp_path / "again.json").read_text())["nodes"] == json.loads(path.read_text())["nodes"]
    for path in iteration.verdicts.iterdir():
        stored = json.loads(path.read_text())
        assert len(load_verdicts(path, stored["judge"])) == len(stored["verdicts"]) > 0
    exported = agentr("export", run.folder, "--format", "openai", "--to", tmp_path / "data", "--json")
    assert exported.json["rows"] == len(rows_of(iteration.samples)) > 0
    adapted = attach_adapter(tiny.model(vocab_size=len(tiny.tokenizer())), iteration.adapter)
    assert any(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_format_1_resumes_as_finished_and_splices_to_the_same_rows(run, tmp_path, scripted):
    resumed = agentr("self-train", "--config", ROOT / "tests/fixtures/run-format-1.toml", "--out", run.folder, "--json")
    assert [row["iteration"] for row in resumed.json["iterations"]] == [0, 1]
    assert agentr("splice", run.folder, "--out", tmp_path / "copy").exit_code == 0
    assert samples_of(tmp_path / "copy") == samples_of(run.folder)
    assert scripted.requests == []


def test_a_newer_format_is_refused(run):
    run.config.write_text(json.dumps(json.loads(run.config.read_text()) | {"format": 99}))
    result = agentr("splice", run.folder)
    assert result.exit_code == 2 and "Upgrade" in result.stderr


def test_the_bundled_sample_splices_and_exports_without_a_model(tmp_path, monkeypatch):  # pitfall 2
    from datasets import load_dataset

    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda *_: pytest.fail("a model was wanted"))
    sample = shutil.copytree(ROOT / "data/sample-run", tmp_path / "sample")
    spliced = agentr("splice", sample, "--out", tmp_path / "run", "--json").json
    assert samples_of(tmp_path / "run") == samples_of(sample)
    assert agentr("export", tmp_path / "run", "--to", tmp_path / "data").exit_code == 0
    loaded = load_dataset(str(tmp_path / "data"), "revision", cache_dir=str(tmp_path / "cache"))
    assert len(loaded["train"]) == spliced["revision"] > 0
    assert sum(path.stat().st_size for path in (ROOT / "data").rglob("*")) < 1_000_000


def test_a_format_1_rl_run_reports_and_trains_on_from_its_state(tiny_model, tmp_path):
    run = Run(shutil.copytree(ROOT / "tests/fixtures/rl-format-1", tmp_path / "run"))
    run.config.write_text(run.config.read_text().replace('"tiny"', json.dumps(tiny_model)))
    assert agentr("report", run.folder).exit_code == 0
    given = ("--config", ROOT / "tests/fixtures/rl-format-1.toml", "--model", tiny_model, "--out", run.folder)
    result = agentr("rl", *given, "--steps", 2, "--json")
    assert "goes on after step 1" in result.stderr and result.json["steps"] == 2
    assert result.json["after"]["revision_from_failure_tasks"] == 1
