"""Reaching a Ray cluster, or starting one, and choosing how many workers to ask it for.

`local` starts a cluster for each search, on the loopback address, without a dashboard or usage statistics. `ray://`
addresses are not supported.
"""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import urlsplit

from agentr.config import Cluster, ModelSpec
from agentr.errors import BackendError, UsageError

log = logging.getLogger(__name__)
LOCAL, AUTO = "local", "auto"
_CONNECT_SECONDS = 5
_LOCAL_STORE_BYTES = 100 * 2**20  # trees go through the run folder, not Ray's object store


class Workers(NamedTuple):
    number: int
    cpus: float
    gpus: float


def check_ray(address: str | None) -> None:
    """Refuse a bad address or a dead one, which Ray itself would try for minutes."""
    if address is None:
        return
    if find_spec("ray") is None:
        raise UsageError('--ray needs Ray. In the checkout, run pip install ".[ray]".')
    if address.lower() in (LOCAL, AUTO):
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address or "@" in address:
        raise UsageError(
            "--ray takes local, auto, or the HOST:PORT that `ray start --head` printed. Run the command on a node of "
            "the cluster: ray:// addresses are not supported."
        )
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise BackendError(f"No Ray cluster answers at {address} ({error}). Start its head, or check --ray.") from None


@contextmanager
def on_loopback() -> Iterator[None]:
    """A cluster that is started meanwhile listens on this machine alone, and asks nothing of any other."""
    variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch.dict(os.environ, variables),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # Ray may have read its variable already
        # Even with the dashboard and usage statistics off, that process asks the clouds' metadata services.
        patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def _own_sigterm() -> Iterator[None]:
    """Ray replaces the handler as it connects, and resets it as it leaves."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def connected(address: str) -> Iterator[None]:
    """A connection that the caller's own script has made is used, and left open."""
    import ray

    if ray.is_initialized():
        yield
        return
    if address.lower() in (LOCAL, AUTO):
        address = address.lower()
    try:
        with _own_sigterm(), ExitStack() as stack:
            own = {}
            if address == LOCAL:
                stack.enter_context(on_loopback())
                own = {"include_dashboard": False, "object_store_memory": _LOCAL_STORE_BYTES}
            try:
                ray.init(address, logging_level=logging.ERROR, **own)  # type: ignore[arg-type]
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise BackendError(f"Cannot use Ray at {address}: {' '.join(str(error).split())[:500]}") from error
        yield
    finally:
        with _own_sigterm():
            ray.shutdown(wait_for_processes=True)


def plan_workers(cluster: Cluster, actor: ModelSpec, nodes: Sequence[Mapping[str, float]], tasks: int) -> Workers:
    """Choose the workers: by default one for each engine that the GPUs can hold, or else one for each node."""
    gpus = _gpus_of_engine(actor, nodes) if cluster.gpus is None else cluster.gpus
    if gpus > 1 and gpus % 1:
        raise UsageError(f"cluster.gpus = {gpus}: above 1, Ray takes only whole numbers.")
    cpus = [node["CPU"] for node in nodes if node.get("CPU", 0) >= 1]
    room, needs = len(cpus), "a CPU"
    if gpus:
        room = sum(int(min(node.get("GPU", 0) / gpus, node.get("CPU", 0))) for node in nodes)
        needs = f"a CPU and {gpus:g} GPUs"
    if not room and cluster.workers is None:
        raise UsageError(
            f"No node of the Ray cluster has {needs} for a worker. Add one, or change cluster.gpus. If the cluster "
            "grows on demand, set cluster.workers."
        )
    number = min(cluster.workers or room, tasks)
    if actor.server:
        number = min(number, actor.concurrency)
    if gpus or actor.server or not cpus:
        return Workers(number, 1, gpus)
    each = -(-number // len(cpus))  # an engine on a CPU gets as many threads as Ray gives it cores
    return Workers(number, max(1, min(cpus) // each), 0)


def _gpus_of_engine(actor: ModelSpec, nodes: Sequence[Mapping[str, float]]) -> int:
    tensor, pipeline = (actor.engine.vllm.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline"))
    if not (isinstance(tensor, int) and isinstance(pipeline, int)):
        raise UsageError("engine.vllm.tensor_parallel_size and pipeline_parallel_size must be whole numbers.")
    wants_gpus = not actor.server and actor.engine.device.startswith(("auto", "cuda"))
    if wants_gpus and any(node.get("GPU") for node in nodes):
        return tensor * pipeline
    return 0
