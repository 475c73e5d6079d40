"""No stale or damaged result passes as current, and a refusal changes nothing."""

import json
import shutil
import sys

import pytest

from agentr.config import load_settings
from agentr.errors import ContextOverflow
from tests.commands.support import searching, stored
from tests.commands.test_evaluate import files_of
from tests.support import ROOT, VAULT, agentr, choosing, rows_of, sets, vault_player
from tests.worlds import Lamp

TRAINING = sets(train__epochs=1, train__rank=2, eval__tasks=2)
ASKING = sets(splice__judge="actor")  # so that there are verdicts to go stale
PAID = """
from pathlib import Path
from tests.worlds import Lamp

class Paid(Lamp):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * float((Path(__file__).parent / "pay.txt").read_text()) * 1.0, rest[0]
"""


def build(run, *more, model="m", env=VAULT):
    return agentr(*searching(run, tasks=2, env=env), "--model", model, *TRAINING, *ASKING, *more)


def refused(tmp_path, *arguments):
    before = files_of(tmp_path)
    result = agentr(*arguments)
    assert result.exit_code == 2, result.stderr
    assert files_of(tmp_path) == before
    return result.stderr


@pytest.fixture
def run(tmp_path, scripted, tiny_model):
    build(tmp_path / "run", model=tiny_model)
    agentr("splice", tmp_path / "run")
    return tmp_path / "run"


def test_a_copy_follows_trees_that_were_built_again(run, tmp_path, scripted, tiny_model):
    copy = tmp_path / "copy"
    agentr("splice", run, "--out", copy)
    old = stored(copy)
    shutil.rmtree(run)
    scripted.policy = lambda request: vault_player(type(request)(request.messages, request.seed + 1, 1))
    build(run, model=tiny_model)
    for target in (run, copy):
        assert agentr("splice", run, "--out", target).exit_code == 0
    assert stored(copy) == stored(run) != old
    shutil.rmtree(run)
    build(run, "--seed", 1, model=tiny_model)
    assert "seed = 0, not 1" in refused(tmp_path, "splice", run, "--out", copy)


def test_a_tree_that_changes_at_the_same_size_is_spliced_again(run):
    path = min(run.glob("iter-01/trees/*"))
    path.write_text(path.read_text().replace("Open the vault", "Shut the vault"))
    assert "older than its trees" in agentr("audit", run).stderr


def test_an_adapter_is_not_passed_off_as_trained_on_other_rows(run, tmp_path):
    copy = tmp_path / "copy"
    assert agentr("train", run, "--out", copy).exit_code == agentr("train", run, "--out", copy).exit_code == 0
    agentr("splice", run, "--judge", "end")
    assert "has changed since" in refused(tmp_path, "train", run, "--out", copy)
    samples = copy / "iter-01/samples.jsonl"
    samples.write_bytes(b"\xef\xbb\xbf" + samples.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert agentr("train", copy).exit_code == 0
    samples.write_bytes(samples.read_bytes().replace(b"Open the vault", b"Shut the vault"))
    assert "--out NEW_RUN" in refused(tmp_path, "train", copy)


def test_another_model_trains_in_a_new_folder_without_the_first_ones_choices(run, tmp_path, tiny_model):
    config = json.loads((run / "config.json").read_text())
    config["settings"]["sampling"]["tools"] = "text"
    (run / "config.json").write_text(json.dumps(config))
    other, new = shutil.copytree(tiny_model, tmp_path / "other"), tmp_path / "new"
    assert "another --out" in refused(tmp_path, "train", run, "--model", other)
    assert "search.width" in refused(tmp_path, "train", run, "--out", new, *sets(search__width=9)) and not new.exists()
    assert "Cannot load" in agentr("train", run, "--model", tmp_path, "--out", new).stderr
    assert agentr("train", run, "--model", other, "--out", new).exit_code == 0
    settings = json.loads((new / "config.json").read_text())["settings"]
    assert (settings["model"], settings["sampling"]["tools"]) == (str(other), "auto")
    agentr("export", new, "--format", "openai", "--to", tmp_path / "data")
    assert "trees searched by" in (tmp_path / "data/README.md").read_text()
    assert agentr("splice", run, "--model", "judge", "--out", tmp_path / "judged", "--json").json["judge_calls"] > 0


@pytest.mark.parametrize("edited", ["paid.py", "pay.txt"])
def test_a_changed_reward_is_noticed_before_trees_or_rows_are_used_again(edited, tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # or the import itself would change the folder
    (tmp_path / "paid.py").write_text(PAID)
    (tmp_path / "pay.txt").write_text("1.0")
    run, env, scripted.policy = tmp_path / "run", f"{tmp_path}/paid.py:Paid", choosing("take", "strike", "look")
    build(run, env=env)
    agentr("splice", run, "--judge", "end")
    (tmp_path / "paid.py").write_text(PAID + "# a comment\n")
    assert "still hold" in build(run, env=env).stderr
    (tmp_path / edited).write_text((tmp_path / edited).read_text().replace("1.0", "0.25"))
    for command in ([*searching(run, tasks=2, env=env), *TRAINING], ["splice", run, "--judge", "end"]):
        assert "had the reward 1, and now has 0.25" in refused(tmp_path, *command)
    assert "reward" in refused(tmp_path, "splice", run, "--out", tmp_path / "copy")


@pytest.mark.parametrize(("old", "new"), [("return 1", "return 0.5"), ("is dark", "is not lit")])
def test_a_changed_agent_program_is_noticed(old, new, tmp_path, scripted):
    program, run = tmp_path / "program.py", tmp_path / "run"
    shutil.copy(ROOT / "tests/commands/soak_agent.py", program)
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "split": "train"}\n{"id": "b", "split": "test"}')
    options = sets(envs__agent__tasks=tmp_path / "tasks.jsonl", envs__agent__command=f"{sys.executable} -S {program}")
    scripted.policy = choosing("take", "strike")
    assert build(run, *options, *sets(search__simulations=1), env="agent").json["solved_tasks"] == 1
    program.write_text(program.read_text().replace(old, new))
    assert "agent changed since" in refused(tmp_path, "splice", run, "--judge", "end")


def test_samples_cut_at_a_line_end_are_named_and_made_again(run, tmp_path):
    expected, path = stored(run), run / "iter-01/samples.jsonl"
    path.write_bytes(path.read_bytes().splitlines(keepends=True)[0])
    for command in (("train", run), ("export", run, "--to", tmp_path / "data")):
        assert f"{path} is damaged: it holds 1 rows" in refused(tmp_path, *command)
    assert "is damaged" in agentr("report", run, "--json").json["notes"][0]
    assert "is damaged" in agentr("splice", run).stderr and stored(run) == expected


def test_a_truncated_verdict_file_is_made_again(run):
    path = min(run.glob("iter-01/verdicts/*"))
    whole = path.read_bytes()
    path.write_bytes(whole[:30])
    assert f"{path} is damaged" in agentr("splice", run).stderr and path.read_bytes() == whole


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-64] + bytes(64)])
def test_a_damaged_adapter_is_named_and_trained_again(damage, run, tmp_path):
    agentr("train", run)
    path = run / "iter-01/adapter/adapter_model.safetensors"
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    for command in (("eval", "--adapter", run), ("export", run, "--format", "adapter", "--to", tmp_path / "out")):
        assert "is damaged" in refused(tmp_path, *command)
    assert "is damaged" in agentr("report", run, "--json").json["notes"][0]
    assert "is damaged" in agentr("train", run).stderr and path.read_bytes() == whole


def overflowing(request):
    raise ContextOverflow("too long")


def test_tasks_of_which_no_prompt_fits_fail_and_are_tried_again(tmp_path, scripted):
    served = ("--backend", "openai", "--server", "http://127.0.0.1:1/v1")  # the scripted sampler stands in for it
    scripted.policy = overflowing
    result = build(tmp_path, *served)
    assert (result.exit_code, result.json["trees"], result.json["failed_tasks"]) == (1, 0, 2)
    assert "overflowed the context" in result.stderr and "sampling.context" not in result.stderr
    evaluated = agentr("eval", "--env", VAULT, "--model", "m", "--tasks", 2, "--json")
    assert (evaluated.exit_code, evaluated.json["score"]) == (1, None) and "sampling.context" in evaluated.stderr
    scripted.policy = vault_player
    assert build(tmp_path, *served).json["trees"] == 2

    scripted.policy = overflowing
    judged = agentr("splice", tmp_path)
    assert judged.exit_code == 1 and "overflowed the context" in judged.stderr and "unparsed" not in judged.stderr
    scripted.policy = vault_player
    assert "unparsed" not in agentr("splice", tmp_path, "--json").json["verdicts"]


def test_a_moved_project_finds_its_files(tmp_path, scripted, tiny_model, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(VAULT.rpartition(":")[0], project)
    (project / "tasks.txt").write_text("red key in shelf\nblue key in drawer\n")
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    (project / "chat.jsonl").write_text(json.dumps({"messages": messages}))
    given = ("--tasks", "tasks.txt", *sets(train__general_data="chat.jsonl", train__eta=0.9))
    monkeypatch.chdir(project)
    build("run", *given, model=tiny_model, env="vault.py:Vault")
    monkeypatch.chdir(tmp_path)
    moved = project.rename(tmp_path / "moved")
    assert agentr("splice", moved / "run").exit_code == agentr("train", moved / "run").exit_code == 0
    monkeypatch.chdir(moved)
    assert build("run", *given, model=tiny_model, env="vault.py:Vault").exit_code == 0

    (moved / "code").mkdir()
    (moved / "vault.py").rename(moved / "code/vault.py")
    assert "--env" in refused(tmp_path, "splice", "run")
    assert agentr("splice", "run", "--env", "code/vault.py:Vault").exit_code == 0


def test_task_ids_are_read_as_people_type_them(tmp_path, scripted, monkeypatch):
    monkeypatch.setattr(Lamp, "tasks", lambda self, split: [f"caf\u00e9 {split}", f"the\u0301 {split}"])
    (tmp_path / "tasks.csv").write_text("task,score\ncafe\u0301 train,1\nTH\u00c9 train,2\nTotal,3\n")
    result = build(tmp_path / "run", "--tasks", tmp_path / "tasks.csv", env="tests.worlds:Lamp")
    assert result.json["trees"] == 2 and "row of totals (1)" in result.stderr


def test_a_file_name_that_is_not_utf8_is_no_crash(tmp_path, scripted, monkeypatch):
    assert build(tmp_path / "caf\udce9").json["trees"] == 2
    assert len(rows_of(tmp_path / "caf\udce9/metrics.jsonl")) == 1
    monkeypatch.setattr(Lamp, "tasks", lambda self, split: [f"caf\udce9 {split}"])
    result = build(tmp_path / "run", env="tests.worlds:Lamp")
    assert result.exit_code == 2 and "rename that file" in result.stderr


def test_an_outside_judge_does_not_get_the_actors_template_arguments():
    settings = load_settings(overrides={"splice.judge_model": "j", "sampling.template.enable_thinking": False})
    assert settings.judge_spec.sampling.template == {}
