import os
import sys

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


# These wait on processes, a browser or Java, or play thousands of episodes.
SLOW = (
    "cluster", "families", "real_vllm", "training", "test_soak.py", "test_browser.py", "test_sciworld.py",
    "test_experts.py", "test_contract.py", "test_programs.py", "test_replicas.py", "test_mcp.py", "test_bfcl.py",
    "test_games_grids.py", "test_gpu_checklist.py", "test_frameworks.py",
)  # fmt: skip


class NoModels:
    """An import hook that skips whichever test would load a model."""

    def find_spec(self, name, path=None, target=None):
        importing = sys._getframe(1).f_back.f_code.co_name != "find_spec"  # and not just asking whether it is there
        if importing and name in ("torch", "transformers", "datasets", "numba"):
            pytest.skip("--fast loads no model", allow_module_level=True)


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="Run only the quick tests that need no model.")


def pytest_configure(config):
    if config.getoption("--fast"):
        sys.meta_path.insert(0, NoModels())


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Forget a module that was skipped half-way, so that one that imports it is skipped too."""
    report = yield
    if report.skipped and isinstance(collector, pytest.Module):
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return report


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--fast") and collection_path.name in SLOW) or None


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(autouse=True)
def _no_secrets_of_other_tests():
    from agentr.masking import forget_secrets

    yield
    forget_secrets()


@pytest.fixture
def scripted(monkeypatch):
    """Every command samples from this stand-in. Set its `policy` to change what it says."""
    from tests.support import Scripted, vault_player

    sampler = Scripted(vault_player)
    monkeypatch.setattr("agentr.samplers.backends.make_sampler", lambda settings, today: sampler)
    return sampler
