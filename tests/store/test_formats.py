"""A stored file that was edited by hand gives one error that names the file and a remedy, or is made again."""

import json
import shutil

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from agentr.config import load_settings
from agentr.store.record import Record, read_record, write_record
from agentr.store.results import read_eval_result, read_splice_result, read_train_result
from agentr.store.run import Run
from tests.support import ROOT, agentr, rows_of

FIXTURES = ROOT / "tests/fixtures"
GONE = object()


@pytest.fixture
def run(tmp_path, scripted):
    return Run(shutil.copytree(FIXTURES / "run-format-1", tmp_path / "run"))


@pytest.fixture
def rl_run(tmp_path, tiny_model):
    run = Run(shutil.copytree(FIXTURES / "rl-format-1", tmp_path / "run"))
    run.config.write_text(run.config.read_text().replace('"tiny"', json.dumps(tiny_model)))
    return run


def changed(values, changes):
    return {key: value for key, value in (values | changes).items() if value is not GONE}


def edit(path, **changes):
    path.write_text(json.dumps(changed(json.loads(path.read_text()), changes)))


def edit_line(path, stage, **changes):
    lines = [changed(line, changes) if line["stage"] == stage else line for line in rows_of(path)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def resume(run):
    return agentr("self-train", "--config", FIXTURES / "run-format-1.toml", "--out", run.folder, "--json")


def resume_rl(run, model, steps):
    given = ("--config", FIXTURES / "rl-format-1.toml", "--model", model, "--out", run.folder)
    return agentr("rl", *given, "--steps", steps)


def assert_refused(result, *words):
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert result.exit_code == 2 and all(str(word) in line for word in words), line


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"credits": None}, "credits"),
        ({"inputs": []}, "inputs"),
        ({"date": "yesterday"}, "date"),
        ({"imported": "no"}, "imported"),
        ({"settings": GONE}, "settings is missing"),
        ({"settings": {"search": {"width": 0}}}, "search.width"),
        ({"settings": {"envs": json.loads('{"a":' * 900 + "1" + "}" * 900)}}, "levels deep"),
    ],
)
def test_a_damaged_record_is_named(run, changes, named):
    edit(run.config, **changes)
    for command in ("splice", "train", "report"):
        assert_refused(agentr(command, run.folder), run.config, named, "restore the file")


def test_a_settings_key_with_a_dot_comes_back_as_it_was(tmp_path):
    settings = load_settings(base={"envs": {"shop": {"prices": {"v1.5": 2}}}})
    write_record(Run(tmp_path), Record(settings))
    assert read_record(Run(tmp_path)).settings == settings


@pytest.mark.parametrize("changes", [{"revision": GONE}, {"dropped": None}, {"settings": {"beta": "x"}}, {"good": "2"}])
def test_a_damaged_splice_result_is_refused_once_trained_on_and_else_made_again(run, changes):
    iteration = run.iteration(1)
    edit(iteration.splice_report, **changes)
    assert_refused(agentr("splice", run.folder), iteration.splice_report, *changes, "--out NEW_RUN")
    shutil.rmtree(iteration.adapter)
    result = agentr("splice", run.folder, "--json")
    assert "spliced again" in result.stderr and result.json["revision"] == 4


def test_an_export_names_a_wrong_value_in_the_splice_result(run, tmp_path):
    edit(run.iteration(1).splice_report, replay={"lamp": None})
    assert_refused(agentr("export", run.folder, "--to", tmp_path / "data"), "splice.json", "replay.lamp", "Restore")


@pytest.mark.parametrize("changes", [{"sources": {}}, {"loss": None}, {"steps": GONE}, None])
def test_a_damaged_or_missing_training_result_is_named(run, changes):
    path = run.iteration(1).train_report
    edit(path, **changes) if changes else path.unlink()
    assert_refused(agentr("train", run.folder), path, *(changes or ()), "to train again")


@pytest.mark.parametrize("changes", [{"envs": None}, {"interval": [0.5]}, {"episodes": [{}]}, {"score": "high"}])
def test_an_evaluation_with_a_wrong_value_is_made_again(run, changes):
    edit(run.iteration(1).evaluation, **changes)
    result = resume(run)
    assert result.exit_code == 0 and "eval.json is damaged" in result.stderr
    assert read_eval_result(run.iteration(1)).tasks == 2


def test_results_keep_every_figure_that_was_stored(run):
    iteration = run.iteration(1)
    readers = {"splice.json": read_splice_result, "train.json": read_train_result, "eval.json": read_eval_result}
    for name, read in readers.items():
        stored = changed(json.loads((iteration.folder / name).read_text()), {"format": GONE})
        flat = {key: value for key, value in stored.items() if key not in ("settings", "envs", "episodes")}
        assert flat.items() <= read(iteration).as_json().items()


@pytest.mark.parametrize("verdicts", [None, {"x": {"label": "bad", "reason": ""}}, {"1": {"label": 3, "reason": ""}}])
def test_damaged_verdicts_are_named(run, verdicts):
    path = min(run.iteration(1).verdicts.iterdir())
    edit(path, verdicts=verdicts)
    assert_refused(agentr("audit", run.folder), path, "splice again")


@pytest.mark.parametrize("changes", [{"failed_tasks": None}, {"iteration": [1]}, {"trees": "2"}])
def test_a_wrong_value_in_the_metrics_is_named_by_its_line_and_kept(run, changes):
    edit_line(run.metrics, "search", **changes)
    before = run.metrics.read_bytes()
    assert_refused(resume(run), f"{run.metrics}, line 2", *changes, "delete it")
    assert run.metrics.read_bytes() == before


def test_a_wrong_value_in_the_errors_is_named_by_its_line(run):
    run.record_error(1, "search", "lamp", "t", ValueError("It fell."))
    edit_line(run.errors, "search", error=None)
    assert_refused(resume(run), f"{run.errors}, line 1", "delete it")


@pytest.mark.parametrize(("stage", "changes"), [("rl", {"warnings": GONE}), ("validation", {"score": None})])
def test_a_damaged_line_of_rl_history_is_named(rl_run, tiny_model, stage, changes):
    edit_line(rl_run.metrics, stage, **changes)
    assert_refused(resume_rl(rl_run, tiny_model, 1), rl_run.metrics, *changes, "Correct the line")


def test_an_rl_result_without_its_step_is_named_and_the_remedy_works(rl_run, tiny_model, scripted):
    last = rl_run.iteration(1)
    edit(last.train_report, step=GONE)
    assert_refused(resume_rl(rl_run, tiny_model, 1), last.train_report, f"Delete {last.folder}")
    shutil.rmtree(last.folder)
    assert resume_rl(rl_run, tiny_model, 1).exit_code == 0 and last.adapter.exists()


def rewrite_state(run, keep=lambda name: True, **changes):
    path = run.folder / "rl/step-000001/state.safetensors"
    with safe_open(path, "pt") as stored:
        header = changed(json.loads(stored.metadata()["agentr"]), changes)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if keep(name)}
    save_file(tensors, path, {"agentr": json.dumps(header)})
    return path


@pytest.mark.parametrize("damage", [{"format": "1"}, {"keep": lambda name: not name.endswith(":exp_avg")}])
def test_a_step_with_a_damaged_state_is_taken_again(rl_run, tiny_model, damage):
    rewrite_state(rl_run, **damage)
    result = resume_rl(rl_run, tiny_model, 2)
    assert result.exit_code == 0 and "damaged), so that step is taken again" in result.stderr


def test_the_state_of_a_newer_release_is_refused_and_kept(rl_run, tiny_model):
    path = rewrite_state(rl_run, format=99, owner=GONE)
    assert_refused(resume_rl(rl_run, tiny_model, 2), path, "Upgrade")
    assert path.exists()
