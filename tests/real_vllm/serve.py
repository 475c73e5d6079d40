"""A real `vllm serve` on the loopback address, for the length of a `with` block."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from http.client import HTTPConnection

from agentr.processes import Watchdog
from agentr.samplers.vllm.process import ENVIRONMENT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextmanager
def vllm_serve(model=MODEL, *flags, context=2048, rank=16, patience=600):
    """Yields the URL for `--server`. Adapters can be loaded at run time."""
    own = ("--max-model-len", context, "--enable-lora", "--max-lora-rank", rank)
    with serving(model, *own, *flags, batch=max(context, 4096), patience=patience) as url:
        yield url


@contextmanager
def serving(model, *flags, folder=None, batch=4096, patience=600):
    """Run `vllm serve MODEL FLAGS` in `folder`, adding only what a CPU needs."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [
        # The server behind `vllm serve`. That command fails in the CPU build, whose distribution has another name.
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server"),
        *("--model", model, "--host", "127.0.0.1", "--port", port),
        *("--dtype", "bfloat16", "--enforce-eager", "--kv-cache-memory-bytes", 2**30),
        *("--no-enable-chunked-prefill", "--max-num-batched-tokens", batch, *flags),
    ]
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    variables |= {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # starts sooner, and nothing has been trained there
    with tempfile.TemporaryFile() as log:
        watchdog = Watchdog("agentr-vllm-")
        server = subprocess.Popen(
            list(map(str, command)), env=ENVIRONMENT | variables | dict(os.environ), cwd=folder, stdout=log, stderr=log
        )
        try:
            watchdog.adopt(server.pid)
            deadline = time.monotonic() + patience
            while not _healthy(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"vllm serve did not start:\n{log.read().decode(errors='replace')[-4000:]}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            watchdog.finish()
            server.wait()


def _healthy(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
