from dataclasses import replace

import pytest

from agentr.errors import NothingToTrain, UsageError
from agentr.store.samples import read_preferences, read_samples
from tests.export.runs import append, exported, load, make_run, roof


def test_filters(run, out):
    make_run(run.folder, 2, env="cave", iteration=2)
    append(run.iteration(1).samples, [replace(roof("weak")[2], replay="off", good_reward=0.6)])
    assert exported(run, out)["rows"] == 11
    assert exported(run, out, iterations=(2,))["rows"] == 4
    assert exported(run, out, envs=("cave",))["filtered"] == {"--env": 7}
    assert exported(run, out, kinds=("good",))["kinds"] == {"good": 5}
    assert exported(run, out, replay=("off",))["kinds"] == {"good": 5, "revision": 1}
    assert exported(run, out, min_reward=0.7)["filtered"] == {"--min-reward": 1}
    with pytest.raises(NothingToTrain, match="--kind: 11"):
        exported(run, out, kinds=("verdict",))


def test_merged_runs_count_their_duplicates(run, tmp_path, out):
    result = exported([run, make_run(tmp_path / "other", 5)], out)
    assert (result["rows"], result["dropped"]) == (10, {"duplicate": 6})
    assert len(set(load(out, split="train")["id"])) == 10


def test_validation_holds_out_the_same_whole_tasks_in_every_format(tmp_path):
    run = make_run(tmp_path / "run", 10)
    make_run(run.folder, 10, iteration=2)
    held = []
    for name in ("messages", "preference"):
        exported(run, tmp_path / name, name, validation=0.2)
        train, validation = (set(load(tmp_path / name, split=split)["task"]) for split in ("train", "validation"))
        assert (len(train), len(validation), train & validation) == (8, 2, set())
        held.append(validation)
    assert held[0] == held[1]


def test_one_task_cannot_be_split(tmp_path, out):
    with pytest.raises(UsageError, match="one task"):
        exported(make_run(tmp_path / "run", 1), out, validation=0.5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rows_read_back_however_the_file_was_saved(tmp_path, encoding):
    stored = make_run(tmp_path, 1).iteration(1)
    for path in (stored.samples, stored.preferences):
        path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").replace('"user"', '"User"').encode(encoding))
    assert [*read_samples(stored.samples), *read_preferences(stored.preferences)] == list(roof("t0")[1:])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}", "", "not valid JSON"),
        (',"loss":false', "", "loss is missing"),
        ('"loss":true', '"loss":"false"', "valid boolean"),
        ('"revision"', '"other"', "bad kind"),
        ('"seed":7', f'"seed":{2**63}', "64 bits"),
        ('"format":2', '"format":3', "Upgrade"),
    ],
)
def test_a_bad_row_names_its_file_and_line(tmp_path, old, new, message):
    path = make_run(tmp_path, 1).iteration(1).samples
    first, second = path.read_text().splitlines()
    path.write_text(f"{first}\n\n{second.replace(old, new)}")
    with pytest.raises(UsageError, match=f"samples.jsonl, line 3.*{message}"):
        list(read_samples(path))


def test_runs_with_different_template_arguments_do_not_share_one(run, out, tmp_path):
    other = make_run(tmp_path / "other", env="attic", settings={"sampling.template.enable_thinking": False})
    with pytest.raises(UsageError, match=r"differ in sampling\.template"):
        exported([run, other], out, "turns")
    assert exported([run, other], out, "turns", overrides={"sampling.template.enable_thinking": False})["rows"]
