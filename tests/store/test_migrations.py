"""An older run keeps what it stored, and its new work follows today's rules."""

import json
import shutil

import pytest

from agentr.config import Settings, load_settings
from agentr.errors import UsageError
from agentr.store import migrations
from agentr.store.evaluations import actor_digest, require_room
from agentr.store.record import Record, read_record, write_record
from agentr.store.results import read_splice_result
from agentr.store.resume import checked_record, keeping_text_calls, resumed, same_file, update_record
from agentr.store.run import Run
from agentr.store.trees import load_tree
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"


def copy_of(name, tmp_path):
    return Run(shutil.copytree(FIXTURES / name, tmp_path / "run"))


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


def test_new_work_follows_new_defaults_and_says_so_once(tmp_path, caplog):
    caplog.set_level("INFO", "agentr")
    run = copy_of("run-format-1", tmp_path)
    assert read_record(run).settings.train.earlier_rows == 0
    update_record(run, Record(read_record(run).settings))  # as a splice does, which keeps the run's settings
    for _ in range(2):
        settings = resumed(load_settings(FIXTURES / "run-format-1.toml"), run)
        update_record(run, Record(settings))
    assert read_record(run).settings.train.earlier_rows == Settings().train.earlier_rows > 0
    assert sum("new work follows" in message for message in caplog.messages) == 1
    assert not settings.eval.validate  # it has trained on the tasks that would be held out


def test_only_an_older_releases_default_gives_way(tmp_path):
    run = copy_of("run-format-1", tmp_path)
    asked = resumed(load_settings(FIXTURES / "run-format-1.toml", {"train.earlier_rows": 7}), run)
    with pytest.raises(UsageError, match="earlier_rows = 0, not 7"):
        checked_record(run, Record(asked))
    write_record(run, Record(load_settings(FIXTURES / "run-format-1.toml", {"train.earlier_rows": 0})))
    with pytest.raises(UsageError, match="earlier_rows = 0"):
        checked_record(run, Record(load_settings(FIXTURES / "run-format-1.toml")))


def test_a_retired_setting_is_dropped_or_renamed(tmp_path, monkeypatch):
    run = copy_of("run-format-2", tmp_path)
    monkeypatch.setattr(migrations, "RETIRED_SETTINGS", {"splice.gone": None, "splice.gap": "beta"})
    edit(run.config, lambda stored: stored["settings"]["splice"].update(gone=1, gap=0.4))
    edit(run.iteration(1).splice_report, lambda stored: stored["settings"].update(gone=1, gap=0.4))
    assert read_record(run).settings.splice.beta == read_splice_result(run.iteration(1)).settings.beta == 0.4


def test_the_verbatim_protocol_becomes_text(tmp_path):
    run = copy_of("run-format-2", tmp_path)
    edit(run.config, lambda stored: stored["settings"]["sampling"].update(tools="verbatim"))
    path = run.iteration(1).tree_paths()[0]
    edit(path, lambda stored: stored.update(tool_protocol="verbatim"))
    assert read_record(run).settings.sampling.tools == load_tree(path).tool_protocol == "text"


@pytest.mark.parametrize(("protocol", "elsewhere"), [("text", "text"), ("native", "auto")])
def test_a_run_stays_in_the_protocol_of_its_trees(protocol, elsewhere, tmp_path):
    run = copy_of(f"tools-{protocol}-format-1", tmp_path)
    stored = read_record(run).settings
    assert keeping_text_calls(stored, run).sampling.tools == elsewhere
    searching = resumed(stored, run)
    assert searching.sampling.tools == protocol
    assert checked_record(run, Record(searching)).settings.sampling.tools == "auto"
    assert checked_record(run, Record(searching), "train").settings.sampling.tools == protocol
    other = {"text": "native", "native": "text"}[protocol]
    with pytest.raises(UsageError, match=r"sampling\.tools"):
        checked_record(run, Record(load_settings(overrides={"sampling.tools": other}, base=stored.model_dump())))


def test_an_older_evaluation_is_kept_and_refuses_nobody(tmp_path):
    out, settings = Run(tmp_path), Settings(model="m")
    path = shutil.copy(FIXTURES / "project-format-2/rl/iter-01/eval.json", tmp_path / "eval.json")
    edit(path, lambda stored: stored.update(actor=actor_digest(Settings(model="other"), None)))
    with pytest.raises(UsageError, match="another model"):
        require_room(out, settings, None)
    edit(path, lambda stored: stored.update(actor="3f64671311992377"))
    require_room(out, settings, None)
    assert [each.name for each in tmp_path.iterdir()] == ["eval-earlier.json"]


def test_paths_follow_a_moved_project_and_stay_for_a_run_that_moves_alone(tmp_path):
    def options(project, program):
        return {"tasks": f"{project}/tasks.jsonl", "command": f"python {program} --route /v1", "stop": "/"}

    old, new = tmp_path / "project", tmp_path / "deeper/my project"
    (old / "run").mkdir(parents=True)
    for name in ("agent.py", "tasks.jsonl"):
        (old / name).touch()
    write_record(Run(old / "run"), Record(Settings(envs={"agent": options(old, old / "agent.py")})))
    alone = Run(shutil.copytree(old / "run", tmp_path / "deeper/alone"))
    assert read_record(alone).settings.envs["agent"] == options(old, old / "agent.py")
    old.rename(new)
    assert read_record(Run(new / "run")).settings.envs["agent"] == options(new, f"'{new}/agent.py'")


def test_a_file_may_be_named_by_another_path_but_not_swapped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("a/model", "b/model"):
        (tmp_path / folder).mkdir(parents=True)
    assert same_file("a/model", f"{tmp_path}/a/model") and same_file(f"{tmp_path}/gone/model", "b/model")
    assert not same_file("a/model", "b/model") and not same_file("hub-owner/model", "b/model")
