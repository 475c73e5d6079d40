import json
from contextlib import ExitStack

import pytest

from agentr.store.run import Run
from tests.commands.players import Player
from tests.commands.support import launched, searching, spliced, stored
from tests.support import VAULT, agentr, in_background, rows_of, sets


def test_shards_at_work_together_give_the_samples_of_one_process(tmp_path):
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    with in_background(Player()) as server, ExitStack() as stack:
        expected = agentr(*searching(whole, server), "--concurrency", 1).json
        server.counts.clear()
        jobs = [stack.enter_context(launched(*searching(shared, server), "--shard", f"{n}/3")) for n in (1, 2, 3)]
        results = [json.loads(job.communicate()[0]) for job in jobs]
        assert [result["trees"] for result in results] == [3, 2, 3]
        assert server.counts["answered"] == expected["model_calls"]
        [line] = rows_of(shared / "metrics.jsonl")
        assert (line["trees"], line["nodes"], line["missing_tasks"]) == (8, expected["nodes"], 0)
        assert spliced(shared) == spliced(whole) and not (shared / "iter-01/growing").exists()


def test_a_missing_shard_is_pointed_out_and_no_shard_is_remembered(tmp_path, scripted):
    assert agentr(*searching(tmp_path), "--shard", "0/2").json["missing_tasks"] == 4
    assert json.loads((tmp_path / "config.json").read_text())["settings"]["cluster"]["shard"] is None
    assert "did not finish" in agentr("splice", tmp_path).stderr
    assert agentr(*searching(tmp_path)).json["trees"] == 8 and len(spliced(tmp_path)) == 10


def test_self_train_goes_on_from_the_shards(tmp_path, scripted, tiny_model):
    given = [*searching(tmp_path, tasks=2)[1:], "--model", tiny_model]
    searched = [agentr("build-trees", *given, "--shard", f"{n}/2").json["model_calls"] for n in (0, 1)]
    result = agentr("self-train", *given, "--iters", 1, *sets(train__epochs=1, train__rank=2, eval__tasks=1))
    assert result.json["iterations"][1]["trees"] == 2
    assert sum(request.temperature > 0 for request in scripted.requests) == sum(searched)


def test_more_shards_than_tasks(tmp_path, scripted):
    assert [agentr(*searching(tmp_path, tasks=2), "--shard", f"{n}/3").json["trees"] for n in (2, 1, 0)] == [0, 1, 1]


def test_a_shard_keeps_out_all_but_its_fellows(tmp_path, scripted):
    agentr(*searching(tmp_path, tasks=2), "--shard", "2/3")  # stores the settings, and no tree
    given = searching(tmp_path, tasks=2)
    with Run(tmp_path).locked_for_shard(0, 3):
        for more in ([], ["--shard", "0/3"], ["--shard", "3/3"], ["--shard", "1/2"]):
            result = agentr(*given, *more)
            assert result.exit_code == 1 and "Shard 0/3 is" in result.stderr
        result = agentr(*given, "--shard", "1/3", "--seed", 5)
        assert result.exit_code == 2 and "seed" in result.stderr and not stored(tmp_path)
        assert agentr(*given, "--shard", "1/3", "--concurrency", 5).exit_code == 0
    with Run(tmp_path).locked():
        assert "Another command" in agentr(*given, "--shard", "0/3").stderr


def test_shards_share_one_warm_start(tmp_path, scripted, tiny_model):
    given = [*searching(tmp_path, tasks=2), "--model", tiny_model, *sets(warm_start__demonstrations=1, train__rank=2)]
    assert ["Training on" in agentr(*given, "--shard", f"{n}/2").stderr for n in (0, 1)] == [True, False]
    assert set(scripted.adapters) == {tmp_path / "iter-00/adapter"}


@pytest.mark.parametrize("shard", ["3/2", "0/0", "-1/2", "1", "a/b", "1/2/3", "", "1.0/2"])
def test_a_bad_shard_is_refused(shard, tmp_path):
    result = agentr(*searching(tmp_path / "run"), "--shard", shard)
    assert result.exit_code == 2 and "I/N" in result.stderr and not (tmp_path / "run").exists()


def test_self_train_cannot_be_a_shard(tmp_path):
    result = agentr("self-train", "--env", VAULT, "--model", "m", "--out", tmp_path, *sets(cluster__shard="0/2"))
    assert result.exit_code == 2 and "--ray" in result.stderr
