import sys

import pytest

from tests.commands.test_commands import self_train
from tests.support import sets


def test_metrics_reach_tensorboard(scripted, tiny_model, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = self_train(tmp_path, tiny_model, *sets(track="TensorBoard"))
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    scores = [(event.step, event.value) for event in board.Scalars("eval/score")]
    assert scores == [(row["iteration"], pytest.approx(row["score"])) for row in result.json["iterations"]]
    assert board.Scalars("train/loss") and board.Scalars("splice/revision")


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    """The real client, with everything off that would reach beyond this machine."""
    given = {"MODE": "offline", "ERROR_REPORTING": "false", "_DISABLE_STATS": "true"}
    given |= {f"{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in given.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    client = pytest.importorskip("wandb")
    yield client
    client.teardown()


def test_metrics_reach_wandb_and_a_key_on_the_command_line_does_not(wandb, scripted, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["agentr", "--set", "envs.qa.api_key=hunter2"])
    result = self_train(tmp_path / "run", tiny_model, *sets(track="wandb"))
    assert result.exit_code == 0, result.stderr
    wandb.teardown()
    (history,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert all(name in history.read_bytes() for name in (b"eval/score", b"train/loss", b"splice/revision"))
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
