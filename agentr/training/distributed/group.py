"""The process group, which lasts as long as one trainer, and what the other processes do between two of them."""

import itertools
import logging
import pickle
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from peft import PeftConfig
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from agentr.config import Engine, ModelSpec
from agentr.errors import UsageError
from agentr.model.loading import choose_device
from agentr.model.source import adapter_config, holds_all_weights
from agentr.training.distributed.calls import FOR_EVER, Calls, needing_peers
from agentr.training.distributed.parallel import DdpTrainer, FsdpTrainer
from agentr.training.distributed.rank import RankInfo
from agentr.training.trainable import load_trainable, training_dtype
from agentr.training.trainer import Trainer

log = logging.getLogger(__name__)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_SAMPLED_WEIGHTS = 64


class _Job(NamedTuple):
    spec: ModelSpec
    start: Path | PeftConfig | None
    seed: int
    critic: bool


class Group:
    """The processes meet in the launcher's store. Key N holds the Nth trainer's job, or nothing at the end."""

    def __init__(self, info: RankInfo) -> None:
        self.info = info
        self._kind = FsdpTrainer if info.sharded else DdpTrainer
        with needing_peers():
            store, _, _ = next(rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
        self._store = PrefixStore(f"agentr/{info.attempt}", store)
        self._keys = (f"job {number}" for number in itertools.count())

    @contextmanager
    def lead(self, spec: ModelSpec, start: Path | None, seed: int, critic: bool) -> Iterator[Trainer]:
        if self.info.sharded and spec.train.load_in_4bit:
            raise UsageError("FSDP cannot split weights of 4 bits. Use --multi_gpu, or unset train.load_in_4bit.")
        engine = spec.engine.model_copy(update={"vllm": {}})
        needed = ModelSpec(model=spec.model, engine=engine, train=spec.train)  # other settings may hold keys
        device_of(engine, self.info)
        job, key = _Job(needed, _shape_of(start, spec), seed, critic), next(self._keys)
        with needing_peers():
            self._store.set(key, pickle.dumps(job))  # type: ignore[arg-type]
        with self._trainer(key, job._replace(start=start)) as (trainer, calls):
            log.info("%d processes train, by %s.", self.info.world_size, self._kind.method)
            try:
                yield trainer
            finally:
                if calls.intact:
                    with calls.together(None):
                        pass

    def end(self) -> None:
        self._store.set(next(self._keys), "")

    def follow(self) -> None:
        for key in self._keys:
            _on_signals(signal.SIG_DFL)
            with needing_peers():
                self._store.wait([key], FOR_EVER)
                job = self._store.get(key)
                if not job:
                    return
                # The launcher signals every process, and process 0 needs the others for the step that it is in.
                _on_signals(signal.SIG_IGN)
                with self._trainer(key, pickle.loads(job)) as (trainer, calls):
                    calls.repeat_on(trainer)

    @contextmanager
    def _trainer(self, key: str, job: _Job) -> Iterator[tuple[Trainer, Calls]]:
        info, hook = self.info, sys.excepthook
        device = device_of(job.spec.engine, info)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with needing_peers():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                store=PrefixStore(f"{key}/group", self._store),
                rank=info.rank,
                world_size=info.world_size,
                timeout=_COLLECTIVE_TIMEOUT,
            )
            sys.excepthook = hook  # torch wraps it once more for each group
            calls = Calls()
            trainer = self._load(job, device, calls)
        try:
            yield trainer, calls
        finally:
            trainer.close()
            if calls.intact:
                dist.destroy_process_group()

    def _load(self, job: _Job, device: torch.device, calls: Calls) -> Trainer:
        engine = job.spec.engine.model_copy(update={"device": str(device)})
        spec = job.spec.model_copy(update={"engine": engine})
        adapted = load_trainable(spec, job.start, job.seed, on_host=self.info.sharded)
        _require_alike(calls.gather(_fingerprint(adapted)), f"loaded different weights for {spec.model}")
        for each in adapted.parameters():
            if each.requires_grad:
                dist.broadcast(each.data, src=0)
        kernels = engine.kernels if device.type == "cpu" else "off"  # with FSDP, a GPU's model is still on the host
        dtype = training_dtype(engine)
        trainer = self._kind(calls, device, adapted, spec.train, critic=job.critic, dtype=dtype, kernels=kernels)
        _require_alike(calls.gather(trainer.scorer.packed), "differ on whether rows can be packed")
        return trainer


def _on_signals(action: signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, action)


def device_of(engine: Engine, info: RankInfo) -> torch.device:
    """Give each process of a machine the next GPU, counting from engine.device."""
    kind, _, first = engine.device.partition(":")
    if kind == "auto":
        kind = choose_device(engine).type
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (first or "0").isdecimal():
        raise UsageError(f"Several processes train on cuda, cuda:N or cpu, not on {kind}. Set engine.device.")
    needed, found = int(first or 0) + info.local_world_size, torch.cuda.device_count()
    if needed > found:
        raise UsageError(
            f"{info.local_world_size} processes on a machine need GPUs up to cuda:{needed - 1}, and it shows "
            f"{found}. Lower --num_processes, or check CUDA_VISIBLE_DEVICES and engine.device."
        )
    return torch.device("cuda", int(first or 0) + info.local_rank)


def _shape_of(start: Path | None, spec: ModelSpec) -> PeftConfig | None:
    """Read the adapter's shape. The others are sent its weights, so their machines need not see the run folder."""
    if start is None or spec.train.rank == "full" or holds_all_weights(start):
        return None
    adapter_config(start)
    try:
        config = PeftConfig.from_pretrained(str(start))
    except (TypeError, ValueError) as error:
        raise UsageError(f"The adapter {start} cannot be used: {str(error)[:300]}") from error
    config.inference_mode = False
    return config


def _fingerprint(adapted: Any) -> str:
    """Hash every shape and dtype, and the start of each frozen weight."""
    hashed = blake2b(digest_size=16)
    for name, each in adapted.named_parameters():
        hashed.update(f"{name} {each.shape} {each.dtype}".encode())
        if not each.requires_grad:
            hashed.update(each.data.flatten()[:_SAMPLED_WEIGHTS].float().cpu().numpy().tobytes())
    return hashed.hexdigest()


def _require_alike(answers: list[Any], difference: str) -> None:
    for rank, answer in enumerate(answers):
        if answer != answers[0]:
            raise UsageError(
                f"Processes 0 and {rank} {difference}. Give every machine the same model files, packages and kind of "
                "device."
            )
