"""Whole commands against replicas that fail and die."""

import pytest

from agentr.samplers import http
from tests.commands.players import FAULTS, Player, TokenPlayer
from tests.commands.support import SEARCH, searching, spliced, stored
from tests.support import VAULT, agentr, in_background, sets

IMPATIENT = sets(engine__timeout=0.5)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(http, "FIRST_WAIT", 0.002)


def test_a_fifth_of_requests_fail_and_a_replica_dies_but_the_data_is_the_same(tmp_path):
    calm, rough = tmp_path / "calm", tmp_path / "rough"
    with in_background(Player()) as server:
        expected = agentr(*searching(calm, server, tasks=16)).json | {"run": ""}, spliced(calm)
    with in_background(Player(faulty=0.2)) as lasting, in_background(Player(faulty=0.2, lifetime=200, seed=1)) as dying:
        result = agentr(*searching(rough, lasting, dying, tasks=16), *IMPATIENT)
        assert (result.json | {"run": ""}, spliced(rough)) == expected
    assert all(lasting.counts[fault] > 5 for fault in FAULTS) and not (rough / "errors.jsonl").exists()


def test_adapters_reach_every_replica_through_the_same_faults(tmp_path, tiny_model):
    def self_train(name, *servers):
        given = ["self-train", "--iters", 2, "--env", VAULT, "--model", tiny_model, "--tasks", 3, *SEARCH]
        given += ["--backend", "vllm-server", *(part for server in servers for part in ("--server", server.url))]
        given += sets(train__epochs=1, train__rank=2, eval__tasks=1)
        result = agentr(*given, *IMPATIENT, "--out", tmp_path / name)
        assert result.exit_code == 0, result.stderr
        return stored(tmp_path / name)

    with in_background(TokenPlayer(tiny_model)) as server:
        expected = self_train("calm", server)
    with (
        in_background(TokenPlayer(tiny_model, faulty=0.2)) as one,
        in_background(TokenPlayer(tiny_model, faulty=0.2, seed=1)) as other,
    ):
        assert self_train("rough", one, other) == expected


def test_each_tree_stays_on_one_replica(tmp_path):
    with in_background(Player()) as one, in_background(Player()) as other:
        assert agentr(*searching(tmp_path, one, other, tasks=24), *sets(search__simulations=1)).exit_code == 0
    assert one.tasks and other.tasks and one.tasks.keys().isdisjoint(other.tasks)


def test_servers_that_stay_down_stop_the_run_and_it_resumes_from_checkpoints(tmp_path):
    with in_background(Player()) as server:
        calls = agentr(*searching(tmp_path / "whole", server)).json["model_calls"]
        with in_background(Player(lifetime=calls * 2 // 3)) as dying:
            result = agentr(*searching(tmp_path / "broken", dying))
        assert result.exit_code == 1 and "Cannot connect" in result.stderr and "same command resumes" in result.stderr
        assert not (tmp_path / "broken/errors.jsonl").exists()
        server.counts.clear()
        assert agentr(*searching(tmp_path / "broken", server)).json["model_calls"] == calls
        assert server.counts["answered"] < calls * 0.9 and spliced(tmp_path / "broken") == spliced(tmp_path / "whole")
