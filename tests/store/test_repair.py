"""Damage, full disks, failing tasks, hangs and signals: a clear message, and the same command repairs it."""

import errno
import json
import os
import shutil
import signal

import pytest

from agentr.errors import BackendError, DiskFull
from agentr.files import staged
from tests.commands import support
from tests.commands.players import Player
from tests.commands.support import family_of, launched, spliced, stored, survivors, wait_until
from tests.commands.worlds import Oddly
from tests.support import VAULT, agentr, choosing, in_background, rows_of, sets, vault_player

DAMAGE = {
    "torn": lambda data: data[: len(data) // 2 | 1].rstrip(b"}\n"),
    "zeroed": lambda data: bytes(len(data)),
    "binary": lambda data: b"\xff\x80" * 9,
    "another shape": lambda data: b'{"format": 1}\n',
    "no format": lambda data: b"[]",
}


def searching(*arguments, **options):
    return [*support.searching(*arguments, **options), *sets(splice__judge="actor")]  # which stores verdicts


@pytest.fixture
def run(tmp_path, scripted):
    agentr(*searching(tmp_path / "run", tasks=3))
    spliced(tmp_path / "run")
    return tmp_path / "run"


def spoil(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    return path


@pytest.mark.parametrize("damage", [*DAMAGE.values(), lambda data: b""], ids=[*DAMAGE, "empty"])
def test_a_damaged_tree_is_grown_again(damage, run):
    expected, path = stored(run), spoil(min(run.glob("iter-01/trees/*")), damage)
    refused = agentr("splice", run, "--judge", "end")
    assert refused.exit_code == 2 and path.name in refused.stderr and "build-trees" in refused.stderr
    result = agentr(*searching(run, tasks=3))
    assert result.exit_code == 0 and f"{path} is damaged" in result.stderr and spliced(run) == expected


def test_a_copy_of_a_damaged_tree_is_repaired_with_its_source(run, tmp_path):
    spoil(min(run.glob("iter-01/trees/*")), DAMAGE["torn"])
    assert agentr("splice", run, "--out", tmp_path / "copy").exit_code == 2
    agentr(*searching(run, tasks=3))
    assert agentr("splice", run, "--out", tmp_path / "copy").exit_code == 0 and stored(tmp_path / "copy") == stored(run)


def test_a_tree_under_the_name_of_another_is_damage(run):
    expected, (first, second, _) = stored(run), sorted(run.glob("iter-01/trees/*"))
    shutil.copy(first, second)
    assert "damaged" in agentr(*searching(run, tasks=3)).stderr and stored(run) == expected


def test_a_tree_that_was_trained_on_or_is_newer_is_left_alone(run):
    path = spoil(min(run.glob("iter-01/trees/*")), lambda data: json.dumps(json.loads(data) | {"format": 99}).encode())
    assert "Upgrade" in agentr(*searching(run, tasks=3)).stderr
    spoil(path, DAMAGE["torn"])
    (run / "iter-01/adapter").mkdir()
    result = agentr(*searching(run, tasks=3))
    assert result.exit_code == 2 and "Restore the file" in result.stderr and path.exists()


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
@pytest.mark.parametrize("name", ["samples.jsonl", "preferences.jsonl", "splice.json", "verdicts/*"])
def test_damaged_samples_and_verdicts_are_made_again(name, damage, run):
    expected, path = stored(run), spoil(min(run.glob(f"iter-01/{name}")), damage)
    if name.startswith("verdicts"):
        (run / "iter-01/splice.json").unlink()  # as after a kill in mid-splice
    result = agentr("splice", run)
    assert result.exit_code == 0 and f"{path} is damaged" in result.stderr and stored(run) == expected
    assert "is damaged" not in agentr("splice", run).stderr
    assert name.startswith("verdicts") or path.with_name(f".{name}.damaged").exists()


def test_samples_that_lost_whole_rows_are_pointed_out(run):
    spoil(run / "iter-01/samples.jsonl", lambda data: data.splitlines(keepends=True)[0])
    assert "holds 1 rows, though" in agentr("splice", run).stderr


def test_a_damaged_evaluation_is_made_again(tmp_path, scripted):
    given = ("self-train", "--iters", 0, "--env", VAULT, "--model", "m", "--out", tmp_path, "--json")
    expected = agentr(*given).json
    for name in ("torn", "another shape"):
        spoil(tmp_path / "iter-00/eval.json", DAMAGE[name])
        result = agentr(*given)
        assert result.json == expected and "eval.json is damaged" in result.stderr


def test_torn_lines_and_half_written_files_are_cleared(run):
    spoil(run / "metrics.jsonl", lambda data: data[:20] + b"\n7\n" + data.splitlines(keepends=True)[1])
    (run / "errors.jsonl").write_text('{"format": 1, "iter')
    (run / "iter-01/trees/.a.json.0badf00d.partial").write_text("{")
    messages = agentr(*searching(run, tasks=3)).stderr
    assert "metrics.jsonl (2)" in messages and "errors.jsonl (1)" in messages and not list(run.rglob("*.partial"))
    assert {line["stage"]: line["trees"] for line in rows_of(run / "metrics.jsonl")} == {"search": 3, "splice": 3}


def test_the_disk_may_fill_at_any_write(run, tmp_path, monkeypatch):
    expected, sync, room = stored(run), os.fsync, 0

    def filling(descriptor):
        nonlocal room
        if (room := room - 1) < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", filling)
    for command in (searching(tmp_path / "tight", tasks=3), ["splice", tmp_path / "tight"]):
        for writes in range(50):
            room = writes
            if (result := agentr(*command)).exit_code == 0:
                break
            assert result.exit_code == 1 and "No space left on device" in result.stderr.splitlines()[-1]
            assert "Free some space" in result.stderr and not list(tmp_path.rglob("*.partial"))
        assert 2 < writes < 49
    assert stored(tmp_path / "tight") == expected


def test_a_full_disk_is_recognised_in_a_librarys_own_error(tmp_path):
    with pytest.raises(DiskFull, match="adapter"), staged(tmp_path / "adapter"):
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")


def test_a_task_id_is_never_a_path(tmp_path, scripted):
    run, scripted.policy = tmp_path / "a/b/run", choosing("take", "strike", "look")
    assert (
        agentr(*searching(run, tasks=10, env="tests.commands.worlds:Oddly"), *sets(checkpoint_seconds=0)).exit_code == 0
    )
    spliced(run)
    assert {json.loads(path.read_text())["task"] for path in run.glob("iter-01/trees/*")} == set(Oddly.ids)
    assert all(path.is_relative_to(run) for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("concurrency", [1, 256])
def test_too_many_failed_tasks_stop_a_stage_early(concurrency, tmp_path, scripted):
    given = searching(tmp_path, tasks=200, env="tests.commands.worlds:Broken")
    result = agentr(*given, "--concurrency", concurrency, *sets(max_failed=0.06, search__width=1))
    assert result.exit_code == 1 and "raise max_failed" in result.stderr and "fell over" in result.stderr
    assert result.json["trees"] == 0 and 13 == result.json["failed_tasks"] == len(rows_of(tmp_path / "errors.jsonl"))


def stop_after(scripted, calls):
    def player(request):
        if len(scripted.requests) > calls:
            raise BackendError("The engine died.")
        return vault_player(request)

    scripted.policy = player
    scripted.requests.clear()


@pytest.mark.parametrize(
    ("change", "warning"), [([], "checkpoint"), (sets(search__width=3), "other settings")], ids=["damaged", "stale"]
)
def test_a_checkpoint_that_cannot_be_trusted_starts_over(change, warning, tmp_path, scripted):
    calls = agentr(*searching(tmp_path / "whole", tasks=1), *change).json["model_calls"]
    stop_after(scripted, calls * 2 // 3)
    assert agentr(*searching(tmp_path / "run", tasks=1)).exit_code == 1
    [checkpoint] = tmp_path.glob("run/iter-01/growing/*/*.json")
    if not change:
        spoil(checkpoint, DAMAGE["torn"])
    stop_after(scripted, calls)
    assert warning in agentr(*searching(tmp_path / "run", tasks=1), *change).stderr
    assert stored(tmp_path / "run") == stored(tmp_path / "whole") and not (tmp_path / "run/iter-01/growing").exists()


@pytest.mark.parametrize(
    ("env", "how"),
    [
        ("HangingInThread", "in_a_child"),
        *(("Hanging", how) for how in ("sleeping", "deaf", "in_a_thread", "on_the_loop")),
    ],
)
def test_a_hung_environment_fails_its_task_and_the_command_ends(env, how, tmp_path):
    options = sets(**{f"envs__{env}__how": how, f"envs__{env}__pids": tmp_path}, pool__timeout=0.5)
    with in_background(Player()) as server:
        given = searching(tmp_path / "run", server, tasks=4, env=f"tests.commands.worlds:{env}")
        with launched(*given, *options, "--concurrency", 1) as process:
            result, messages = process.communicate(timeout=60)  # a child would keep the pipes open
    assert process.returncode == 1 and "gave no answer in 0.5 s" in messages and "Traceback" not in messages, messages
    assert (json.loads(result)["trees"], json.loads(result)["failed_tasks"]) == (3, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_child_of_a_busy_environment(number, tmp_path):
    options = sets(envs__hanginginthread__how="in_a_child", envs__hanginginthread__pids=tmp_path)
    with in_background(Player()) as server:
        given = searching(tmp_path / "run", server, tasks=4, env="tests.commands.worlds:HangingInThread")
        with launched(*given, *options, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
            wait_until(lambda: any(path.name.isdigit() for path in tmp_path.iterdir()), process)
            family = family_of(process)
            process.send_signal(number)
            assert process.wait(60) == 130 and family and not survivors(family)
