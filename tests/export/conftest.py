import socket

import pytest
from huggingface_hub import constants

from tests.export.runs import TOKENIZER, make_run
from tests.export.stand_in_hub import TOKEN, StandInHub


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Nothing here needs the network. `datasets` would otherwise report each load to its download counter."""
    connect = socket.create_connection

    def loopback_only(address, *args, **options):
        if address[0] != "127.0.0.1":
            pytest.fail(f"An export test tried to reach {address[0]}.")
        return connect(address, *args, **options)

    monkeypatch.setattr(socket, "create_connection", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(offline, monkeypatch, tmp_path):
    with StandInHub() as server:
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a random model and a real tokenizer."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    try:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, local_files_only=True)
    except (OSError, ValueError):
        pytest.skip(f"needs the tokenizer: hf download {TOKENIZER}")
    folder = tmp_path_factory.mktemp("private-place") / "tiny"
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
