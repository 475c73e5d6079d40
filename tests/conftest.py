import os

import pytest

# Tiny models gain nothing from more threads, and a busy machine makes them far slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, tests that run beside its workers starve them
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture
def scripted(monkeypatch):
    """Every command samples from this stand-in. Set its `policy` to change what it says."""
    from tests.support import Scripted, vault_player

    sampler = Scripted(vault_player)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: sampler)
    return sampler
