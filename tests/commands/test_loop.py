"""What passes from stage to stage. The trainer is a stand-in, so no model is needed."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from agentr.store.run import Run
from agentr.store.trees import load_tree
from tests.support import VAULT, agentr, rows_of, sets, vault_player

SMALL = sets(
    search__simulations=3, search__rollouts=3, search__depth=5, splice__max_pairs=2, splice__max_good=1,
    splice__judge="end", splice__alpha=0.5, eval__tasks=1, eval__max_turns=4, eval__validate="false",
)  # fmt: skip


@pytest.fixture
def trainings(monkeypatch, scripted):
    """For each training: the adapter that it started from, and its rows."""
    seen = []

    async def train_adapter(actor, data, spec, folder, rows=None, steps=None):
        seen.append((actor.adapter, list(data.items)))
        folder.adapter.mkdir()
        save_file({"weight": np.full(1, folder.number)}, folder.adapter / "adapter_model.safetensors")

    monkeypatch.setattr("agentr.stages.train.train_adapter", train_adapter)
    return seen


def self_train(folder, *arguments):
    result = agentr("self-train", "--env", VAULT, "--model", "m", "--tasks", 3, "--out", folder, *SMALL, *arguments)
    assert result.exit_code == 0, result.stderr
    return Run(folder)


def searched(iteration):
    return {load_tree(path).task for path in iteration.tree_paths()}


@pytest.mark.parametrize(("new_tasks", "distinct"), [("false", 3), ("true", 6)])
def test_new_tasks_gives_each_iteration_the_next_tasks(new_tasks, distinct, tmp_path, trainings):
    run = self_train(tmp_path, "--iters", 2, *sets(search__new_tasks=new_tasks))
    first, second = searched(run.iteration(1)), searched(run.iteration(2))
    assert len(first) == len(second) == 3
    assert len(first | second) == distinct


def test_the_trained_model_searches_and_is_trained_next_even_after_a_resume(tmp_path, trainings, scripted, monkeypatch):
    run = self_train(tmp_path, "--iters", 1)
    used, use = [], scripted.use
    monkeypatch.setattr(scripted, "use", lambda adapter: used.append(adapter) or use(adapter))
    self_train(tmp_path, "--iters", 2)
    assert [start for start, _ in trainings] == [None, run.iteration(1).adapter]
    assert used[0] == run.iteration(1).adapter and used[-1] == run.iteration(2).adapter


def test_an_adapter_that_did_harm_is_not_trained_on(tmp_path, trainings, scripted):
    scripted.policy = lambda request: "Action: dance" if scripted.adapter else vault_player(request)
    self_train(tmp_path, "--iters", 2, *sets(eval__validate="true", eval__max_turns=8))
    assert [start for start, _ in trainings] == [None, None]


def test_a_runs_samples_are_trained_with_their_stored_mask_and_grouped_by_task(tmp_path, trainings):
    stored = rows_of(self_train(tmp_path, "--iters", 1).iteration(1).samples)
    ((_, trained),) = trainings
    assert {"revision", "good"} == {row["kind"] for row in stored}
    assert [[message.as_dict() for message in row.messages] for row in trained] == [row["messages"] for row in stored]
    assert [row.group for row in trained] == [f"{row['env']}/{row['task']}" for row in stored]


@pytest.mark.parametrize("names_the_file", [False, True])
def test_a_sample_that_lost_its_flags_is_refused_and_not_guessed_at(names_the_file, tmp_path, trainings):
    run = tmp_path / "run"
    assert agentr("build-trees", "--env", VAULT, "--model", "m", "--tasks", 3, "--out", run, *SMALL).exit_code == 0
    assert agentr("splice", run).exit_code == 0
    samples = Run(run).iteration(1).samples
    rows = rows_of(samples)
    for message in next(row for row in rows if row["kind"] == "good")["messages"]:
        del message["loss"]
    samples.write_text("".join(json.dumps(row) + "\n" for row in rows))
    source = (samples, "--model", "m", "--out", tmp_path / "new") if names_the_file else (run,)
    result = agentr("train", *source)
    assert result.exit_code == 2 and "samples.jsonl, line" in result.stderr and "loss" in result.stderr
    assert not trainings
