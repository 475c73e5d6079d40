"""Search on real Ray clusters, which these tests start on the loopback address."""

import json
import secrets
import signal
import socket
import tempfile

import pytest

from agentr.cluster.ray_cluster import on_loopback, plan_workers
from agentr.config import Cluster, ModelSpec, load_settings
from agentr.errors import UsageError
from tests.commands.players import Player, TokenPlayer
from tests.commands.support import SEARCH, family_of, launched, searching, spliced, stored, survivors, wait_until
from tests.support import VAULT, agentr, in_background, rows_of, sets

pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    """Its own token and files. Socket paths are short, so they cannot go in pytest's folder."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture(scope="class")
def nodes():
    from ray.cluster_utils import Cluster

    with on_loopback():
        cluster = Cluster(shutdown_at_exit=False)
        try:
            cluster.add_node(include_dashboard=False, no_monitor=True)
            yield cluster, cluster.add_node()
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A run without Ray: its figures, its files, and two thirds of each task's requests."""
    run = tmp_path_factory.mktemp("alone")
    with in_background(Player()) as server:
        figures = agentr(*searching(run, server), "--concurrency", 1).json | {"run": ""}
        part = {task: count * 2 // 3 for task, count in server.tasks.items()}
        return figures, spliced(run), part


class TestOnTwoNodes:
    def test_self_train_gives_workers_each_new_adapter(self, nodes, tmp_path, tiny_model):
        with in_background(TokenPlayer(tiny_model)) as server:
            given = ["self-train", "--iters", 2, "--env", VAULT, "--model", tiny_model, "--tasks", 2, *SEARCH]
            given += ["--backend", "vllm-server", "--server", server.url]
            given += sets(train__epochs=1, train__rank=2, eval__tasks=1)
            assert agentr(*given, "--out", tmp_path / "here").exit_code == 0
            with launched(*given, "--out", tmp_path / "ray", "--ray", nodes[0].address) as process:
                messages = process.communicate()[1]
        assert process.returncode == 0 and messages.count("on 2 Ray workers") == 2, messages
        assert stored(tmp_path / "ray") == stored(tmp_path / "here") and not server.adapters

    def test_a_workers_failed_tasks_are_recorded_and_too_many_stop_the_search(self, nodes, tmp_path):
        with in_background(Player()) as server:
            given = searching(tmp_path, server, tasks=200, env="tests.commands.worlds:Broken")
            with launched(*given, "--ray", nodes[0].address, "--concurrency", 2, *sets(max_failed=0)) as process:
                result, messages = process.communicate()
        assert process.returncode == 1 and "Stopped the search stage" in messages, messages
        assert json.loads(result)["failed_tasks"] == len(rows_of(tmp_path / "errors.jsonl")) == 11
        assert server.counts["answered"] < 200 * 4

    def test_a_worker_that_is_lost_too_often_stops_the_run(self, nodes, tmp_path):
        with in_background(Player()) as server:
            given = searching(tmp_path, server, tasks=1, env="tests.commands.worlds:Fatal")
            with launched(*given, "--ray", nodes[0].address, *sets(cluster__retries=1)) as process:
                messages = process.communicate()[1]
        assert process.returncode == 1 and messages.count("was lost") == 1 and "cluster.retries" in messages, messages

    def test_the_samples_are_the_same(self, nodes, tmp_path, alone):
        with in_background(Player()) as server:
            with launched(*searching(tmp_path, server), "--ray", nodes[0].address) as process:
                result, messages = process.communicate()
            assert "on 2 Ray workers" in messages and json.loads(result) | {"run": ""} == alone[0], messages
            assert spliced(tmp_path) == alone[1]
        assert json.loads((tmp_path / "config.json").read_text())["settings"]["cluster"]["ray"] is None

    def test_the_samples_are_the_same_when_a_node_is_killed_half_way(self, nodes, tmp_path, alone):
        (cluster, second), calls = nodes, alone[0]["model_calls"]
        with in_background(Player()) as server:
            server.quota = alone[2]
            given = [*searching(tmp_path, server), "--ray", cluster.address, *sets(checkpoint_seconds=0)]
            with launched(*given) as process:
                wait_until(lambda: server.tasks == server.quota, process)
                assert list(tmp_path.glob("iter-01/growing/*/*.json"))
                cluster.remove_node(second, allow_graceful=False)
                server.quota = None
                result, messages = process.communicate()
            assert process.returncode == 0 and "was lost" in messages, messages
            assert json.loads(result) | {"run": ""} == alone[0]
            assert server.counts["answered"] < calls * 4 // 3  # starting the lost trees over would take more
            assert spliced(tmp_path) == alone[1]


@pytest.fixture
def as_a_background_job():
    """A shell starts those with SIGINT ignored, and their children inherit that."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGINT, handler)


def test_a_local_cluster_ends_with_the_command_and_its_workers_keep_their_work(tmp_path, alone, as_a_background_job):
    with in_background(Player()) as server:
        server.quota = alone[2]
        with launched(*searching(tmp_path, server), "--ray", "local") as process:
            wait_until(lambda: server.tasks == server.quota, process)
            family = family_of(process)
            assert len(family) > 3 and not any("dashboard.py" in " ".join(child.cmdline()) for child in family)
            process.send_signal(signal.SIGTERM)
            messages = process.communicate()[1]
        assert process.returncode == 130 and "Traceback" not in messages, messages
        wait_until(lambda: not survivors(family))
        assert list(tmp_path.glob("iter-01/growing/*/*.json"))
        server.quota = None
        assert agentr(*searching(tmp_path, server)).exit_code == 0 and spliced(tmp_path) == alone[1]


def test_bad_addresses_are_refused_at_once(tmp_path, monkeypatch):
    for address in ("ray://127.0.0.1:10001", "head", "127.0.0.1:port", ""):
        result = agentr(*searching(tmp_path / "run"), "--ray", address)
        assert result.exit_code == 2 and "HOST:PORT" in result.stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = agentr(*searching(tmp_path / "run"), "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.exit_code == 1 and "No Ray cluster answers" in result.stderr
    monkeypatch.setattr("agentr.cluster.ray_cluster.find_spec", lambda name: None)
    assert ".[ray]" in agentr(*searching(tmp_path / "run"), "--ray", "local").stderr
    assert not (tmp_path / "run").exists()


GPU_NODES = [{"CPU": 0}, {"CPU": 32, "GPU": 4}, {"CPU": 16, "GPU": 3}]
SERVED = {"server": "http://127.0.0.1:1/v1"}


@pytest.mark.parametrize(
    ("settings", "nodes", "plan"),
    [
        ({}, GPU_NODES, (7, 1, 1)),
        ({"engine.vllm.tensor_parallel_size": 2}, GPU_NODES, (3, 1, 2)),
        ({"cluster.gpus": 0.5}, GPU_NODES, (14, 1, 0.5)),
        ({"cluster.workers": 500}, GPU_NODES, (100, 1, 1)),
        ({"engine.device": "cpu"}, GPU_NODES, (2, 16, 0)),
        ({"cluster.workers": 4}, [{"CPU": 8}], (4, 2, 0)),
        ({"cluster.workers": 4, "cluster.gpus": 1}, [{"CPU": 0}], (4, 1, 1)),
        (SERVED, GPU_NODES, (2, 1, 0)),
        (SERVED | {"cluster.workers": 9, "concurrency": 3}, GPU_NODES, (3, 1, 0)),
    ],
)
def test_the_workers_that_are_asked_for(settings, nodes, plan):
    settings = load_settings(overrides=settings)
    assert plan_workers(settings.cluster, settings.actor, nodes, tasks=100) == plan


@pytest.mark.parametrize(("gpus", "message"), [(8, "No node"), (1.5, "whole numbers")])
def test_workers_that_could_never_start_are_refused(gpus, message):
    with pytest.raises(UsageError, match=message):
        plan_workers(Cluster(gpus=gpus), ModelSpec(), GPU_NODES, tasks=100)
