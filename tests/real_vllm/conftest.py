from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_vllm():
    if find_spec("vllm") is None:
        pytest.skip("vLLM is not installed here; scripts/test-vllm.sh runs these tests")


@pytest.fixture(scope="session")
def small_model(_needs_vllm, tmp_path_factory):
    from tests.real_vllm.models import make_model

    return make_model(tmp_path_factory.mktemp("model"))
