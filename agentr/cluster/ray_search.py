"""Search on Ray. Each worker is one Ray task with a share of the trees; Ray places it, and reruns it if it is lost.

Trees and checkpoints go straight to the run folder, so a rerun goes on where the lost worker stopped.
"""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from agentr.cluster.ray_cluster import connected, plan_workers
from agentr.cluster.shards import deal
from agentr.config import Settings
from agentr.errors import AgentRError, BackendError, UsageError
from agentr.files import needing_room
from agentr.runtime.session import TASK_FAULTS, Session, Stage, open_session
from agentr.stages.tree_job import Figures, Grower, figures_of
from agentr.store.repair import stored_tree
from agentr.store.run import Iteration
from agentr.types import Task

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 60  # before saying that workers have found no room
_STOP_SECONDS = 15  # for a cancelled worker to store its checkpoints and close its engine
_VISIBLE_SECONDS = 120  # NFS may hide a new file for a minute


@dataclass(frozen=True)
class _Job:
    settings: Settings
    today: date
    grower: Grower
    working_folder: Path
    tasks: list[Task]
    news: Any  # a Ray queue to the driver: (task, its figures or fault), or (None, the worker's name) as it starts


async def grow_on_ray(session: Session, grower: Grower, tasks: list[Task], totals: Counter[str]) -> list[str]:
    """Add the new trees' figures to `totals`, and return what went wrong."""
    settings, iteration = session.settings, grower.iteration
    assert settings.cluster.ray is not None
    if not settings.server:
        await session.release()  # a worker may be given this machine's GPU
    with needing_room(grower.checkpoints):
        grower.checkpoints.mkdir(parents=True, exist_ok=True)
    adapter = grower.adapter and grower.adapter.resolve()
    grower = Grower(Iteration(iteration.number, iteration.folder.resolve()), adapter, grower.checkpoints.resolve())
    with connected(settings.cluster.ray):
        import ray
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        workers = plan_workers(settings, [node["Resources"] for node in nodes if node["Alive"]], len(tasks))
        log.info("Searching on %d Ray workers, with %g GPUs each.", workers.number, workers.gpus)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        news = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        remote = ray.remote(
            num_cpus=workers.cpus,
            num_gpus=workers.gpus,
            max_retries=settings.cluster.retries,
            max_calls=1,  # only the end of a process surely frees its GPU
            scheduling_strategy="SPREAD",
        )(_work)
        job = _Job(settings, session.today, grower, Path.cwd(), [], news)
        running = [
            remote.remote(replace(job, settings=_worker_settings(settings, number, workers.number), tasks=share))
            for number, share in enumerate(deal(tasks, workers.number))
        ]
        try:
            with session.stage("search", iteration.number, len(tasks), totals["trees"]) as stage:
                watch = _Watch(stage, totals, news)
                await watch.follow(running)
        except ray.exceptions.RayError as error:
            raise BackendError(
                f"A Ray worker failed for good: {str(error).strip().splitlines()[-1][:500]}\nCheck that every "
                "node has this Agent-R, or raise cluster.retries. The same command resumes the run."
            ) from error
        finally:
            _stop(running, news)
    await _await_files(iteration, watch.grown)
    return list(stage.failures.values())


def _worker_settings(settings: Settings, number: int, workers: int) -> Settings:
    """To its sampler a worker is a shard. Workers share the servers, and so the cap on requests to them."""
    cluster = settings.cluster.model_copy(update={"ray": None, "shard": f"{number}/{workers}"})
    concurrency = settings.concurrency // workers if settings.server else settings.concurrency
    return settings.model_copy(update={"cluster": cluster, "concurrency": concurrency})


class _Watch:
    def __init__(self, stage: Stage, totals: Counter[str], news: Any) -> None:
        self.grown: set[Task] = set()
        self._stage, self._totals, self._news = stage, totals, news
        self._started: set[str] = set()

    async def follow(self, running: list[Any]) -> None:
        """Until every worker has ended. One that has leaves `running`."""
        import ray

        workers, complain_at = len(running), time.monotonic() + _PATIENCE_SECONDS
        while running:
            await asyncio.sleep(_POLL_SECONDS)
            ended, _ = ray.wait(running, num_returns=len(running), timeout=0)
            for task, what in self._news.get_nowait_batch(self._news.qsize()):
                self._hear(task, what)
            for worker in ended:
                running.remove(worker)
                if isinstance(result := ray.get(worker), Exception):
                    raise result
                self._totals.update(result)
            if time.monotonic() > complain_at and (waiting := workers - len(self._started)):
                log.warning("%d of %d workers wait for room on the Ray cluster. See ray status.", waiting, workers)
                complain_at = float("inf")

    def _hear(self, task: Task | None, what: Any) -> None:
        if task is None:
            if what in self._started:
                log.warning("Worker %s was lost. Ray has started it again, from its checkpoints.", what)
            self._started.add(what)
        elif isinstance(what, Exception):
            self._stage.failed(task, what)
        elif task not in self.grown:
            self.grown.add(task)
            self._totals.update(what)
            self._stage.done(task)


def _stop(running: list[Any], news: Any) -> None:
    import ray

    with suppress(ray.exceptions.RayError):  # the cluster itself may be gone
        for force in (False, True):
            if running:
                for worker in running:
                    ray.cancel(worker, force=force)
                _, running = ray.wait(running, num_returns=len(running), timeout=_STOP_SECONDS)
        news.shutdown(force=True)


async def _await_files(iteration: Iteration, grown: set[Task]) -> None:
    """The splice takes the trees that it finds, so it must find them all."""
    deadline, wanted = time.monotonic() + _VISIBLE_SECONDS, {iteration.tree_path(*task) for task in grown}
    while unseen := wanted - set(iteration.tree_paths()):
        if time.monotonic() > deadline:
            raise BackendError(
                f"Workers wrote {len(unseen)} trees that this machine cannot see, such as {min(unseen)}. Put --out on "
                "a file system that all nodes share."
            )
        await asyncio.sleep(1)


def _work(job: _Job) -> Counter[str] | Exception:
    """Runs on the worker. An expected failure is returned, so that it arrives as itself and not as Ray's wrapper."""
    # Ray cancels by SIGINT, which a worker ignores if its cluster was started as a shell's background job.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if not job.grower.checkpoints.is_dir():
            raise UsageError(
                f"A Ray worker cannot see {job.grower.iteration.folder}. Put --out on a file system that all nodes "
                "share, at one path."
            )
        with suppress(OSError):  # relative paths in the settings; whatever needs one will say that it is missing
            os.chdir(job.working_folder)
        return asyncio.run(_grow_share(job))
    except (AgentRError, OSError) as error:
        return error


async def _grow_share(job: _Job) -> Counter[str]:
    async def grow(task: Task) -> None:
        what: Figures | Exception
        try:
            tree = stored_tree(job.grower.iteration, task)
            what = figures_of(tree) if tree else await job.grower.grow(session, task)
        except TASK_FAULTS as fault:
            what = fault
        await job.news.put_async((task, what))

    def stay_awake() -> None:  # Ray's cancellation is heard only when the loop wakes
        asyncio.get_running_loop().call_later(_POLL_SECONDS, stay_awake)

    stay_awake()
    await job.news.put_async((None, job.settings.cluster.shard))
    async with open_session(job.settings) as session:
        session.today = job.today
        await session.use(job.grower.adapter)
        await session.for_tasks("search", job.grower.iteration.number, job.tasks, grow, lambda _: None)
        return session.repeats()
