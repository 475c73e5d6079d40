"""Search on Ray. Each worker is one Ray task with a share of the trees; Ray places it, and reruns it if it is lost.

Trees and checkpoints go straight to the run folder, so a rerun goes on where the lost worker stopped.

Splicing, training and evaluation stay in the command's process. More workers than fit at once wait their turn: a lost
node then costs less, but each starts an engine. With `--server`, the workers divide `--concurrency` among them. With a
fraction in `cluster.gpus`, lower `engine.gpu_memory` to match. The workers have not been run with the `vllm` backend.
"""

import asyncio
import logging
import os
import signal
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from agentr.cluster.ray_cluster import connected, plan_workers
from agentr.cluster.shards import Shard
from agentr.config import Cluster, EnvironmentsSpec, ModelSpec
from agentr.errors import AgentRError, BackendError, UsageError
from agentr.files import needing_room
from agentr.runtime.budget import metering
from agentr.runtime.environments import Environments, open_environments
from agentr.runtime.policy import Model, open_policy
from agentr.runtime.tasks import TASK_FAULTS, Tally
from agentr.search.grow import episodes_at_once
from agentr.stages.search import Executor, in_this_process
from agentr.stages.tree_job import Figures, TreeJob, figures_of
from agentr.store.repair import stored_tree
from agentr.store.run import Iteration, Run
from agentr.types import Task

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 60  # before saying that workers have found no room
_STOP_SECONDS = 15  # for a cancelled worker to store its checkpoints and close its engine
_VISIBLE_SECONDS = 120  # NFS may hide a new file for a minute


@dataclass(frozen=True)
class _Assignment:
    """What one worker is sent."""

    job: TreeJob
    adapter: Path | None
    today: date
    envs: EnvironmentsSpec  # with the actor's model
    working_folder: Path
    tasks: list[Task]
    events: Any  # a Ray queue to the driver: (task, its figures or fault), or (None, the worker's name) as it starts


def executor_for(cluster: Cluster) -> Executor:
    return on_ray if cluster.ray else in_this_process


async def on_ray(actor: Model, envs: Environments, job: TreeJob, tasks: list[Task], totals: Counter[str]) -> list[str]:
    """Build the trees on Ray workers, each of which opens a policy and environments of its own."""
    cluster = job.spec.cluster
    assert cluster.ray is not None
    if not actor.spec.server:
        await actor.policy.release()  # a worker may be given this machine's GPU
    with needing_room(job.checkpoints):
        job.checkpoints.mkdir(parents=True, exist_ok=True)
    with connected(cluster.ray):
        import ray
        from ray.util.queue import Queue
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        workers = plan_workers(cluster, actor.spec, [node["Resources"] for node in nodes if node["Alive"]], len(tasks))
        log.info("Searching on %d Ray workers, with %g GPUs each.", workers.number, workers.gpus)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        events = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
        remote = ray.remote(
            num_cpus=workers.cpus,
            num_gpus=workers.gpus,
            max_retries=cluster.retries,
            max_calls=1,  # only the end of a process surely frees its GPU
            scheduling_strategy="SPREAD",
        )(_work)
        running = []
        for number in range(workers.number):
            shard = Shard(number, workers.number)
            assignment = _Assignment(
                job=_with_resolved_paths(job),
                adapter=actor.adapter and actor.adapter.resolve(),
                today=actor.policy.today,
                envs=_share_of_environments(envs.spec, shard),
                working_folder=Path.cwd(),
                tasks=shard.share(tasks),
                events=events,
            )
            running.append(remote.remote(assignment))
        tally = Tally(envs.runner.at(job.folder), "search", len(tasks), totals["trees"])
        monitor = _Monitor(tally, totals, events)
        try:
            with closing(tally):
                await monitor.follow(running)
        except ray.exceptions.RayError as error:
            raise BackendError(
                f"A Ray worker failed for good: {str(error).strip().splitlines()[-1][:500]}\nCheck that every "
                "node has this Agent-R, or raise cluster.retries. The same command resumes the run."
            ) from error
        finally:
            _stop(running, events)
    await _await_files(job.folder, monitor.built)
    return tally.failures


def _with_resolved_paths(job: TreeJob) -> TreeJob:
    folder = Run(job.folder.run.folder.resolve()).iteration(job.folder.number)
    return TreeJob(job.spec, folder, job.checkpoints.resolve())


def _share_of(model: ModelSpec, shard: Shard) -> ModelSpec:
    """Make a worker a shard to its sampler. Workers share the cap on requests to servers."""
    concurrency = max(1, model.concurrency // shard.of) if model.server else model.concurrency
    return model.model_copy(update={"shard": f"{shard.number}/{shard.of}", "concurrency": concurrency})


def _share_of_environments(envs: EnvironmentsSpec, shard: Shard) -> EnvironmentsSpec:
    actor = _share_of(envs.actor, shard)
    judge = envs.judge and _share_of(envs.judge, shard)
    return envs.model_copy(update={"actor": actor, "judge": judge, "concurrency": actor.concurrency})


class _Monitor:
    def __init__(self, tally: Tally, totals: Counter[str], events: Any) -> None:
        self.built: set[Task] = set()
        self._tally, self._totals, self._events = tally, totals, events
        self._started: set[str] = set()

    async def follow(self, running: list[Any]) -> None:
        """Take in events until every worker has ended. One that has leaves `running`."""
        import ray

        workers, complain_at = len(running), time.monotonic() + _PATIENCE_SECONDS
        while running:
            await asyncio.sleep(_POLL_SECONDS)
            ended, _ = ray.wait(running, num_returns=len(running), timeout=0)
            for task, what in self._events.get_nowait_batch(self._events.qsize()):
                self._handle(task, what)
            for worker in ended:
                running.remove(worker)
                result = ray.get(worker)
                if isinstance(result, Exception):
                    raise result
                self._totals.update(result)
            waiting = workers - len(self._started)
            if waiting and time.monotonic() > complain_at:
                log.warning("%d of %d workers wait for room on the Ray cluster. See ray status.", waiting, workers)
                complain_at = float("inf")

    def _handle(self, task: Task | None, what: Any) -> None:
        if task is None:
            if what in self._started:
                log.warning("Worker %s was lost. Ray has started it again, from its checkpoints.", what)
            self._started.add(what)
        elif isinstance(what, Exception):
            self._tally.failed(task, what)
        elif task not in self.built:
            self.built.add(task)
            self._totals.update(what)
            self._tally.done(task)


def _stop(running: list[Any], events: Any) -> None:
    import ray

    with suppress(ray.exceptions.RayError):  # the cluster itself may be gone
        for force in (False, True):
            if running:
                for worker in running:
                    ray.cancel(worker, force=force)
                _, running = ray.wait(running, num_returns=len(running), timeout=_STOP_SECONDS)
        events.shutdown(force=True)


async def _await_files(iteration: Iteration, built: set[Task]) -> None:
    """Wait until this machine sees every tree, since the splice takes those that it finds."""
    deadline, wanted = time.monotonic() + _VISIBLE_SECONDS, {iteration.tree_path(*task) for task in built}
    while unseen := wanted - set(iteration.tree_paths()):
        if time.monotonic() > deadline:
            raise BackendError(
                f"Workers wrote {len(unseen)} trees that this machine cannot see, such as {min(unseen)}. Put --out on "
                "a file system that all nodes share."
            )
        await asyncio.sleep(1)


def _work(assignment: _Assignment) -> Counter[str] | Exception:
    """Run on the worker. An expected failure is returned, so that it arrives as itself and not as Ray's wrapper."""
    # Ray cancels by SIGINT, which a worker ignores if its cluster was started as a shell's background job.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        if not assignment.job.checkpoints.is_dir():
            raise UsageError(
                f"A Ray worker cannot see {assignment.job.folder.folder}. Put --out on a file system that all nodes "
                "share, at one path."
            )
        with suppress(OSError):  # relative paths in the settings; whatever needs one will say that it is missing
            os.chdir(assignment.working_folder)
        return asyncio.run(_build_trees(assignment))
    except (AgentRError, OSError) as error:
        return error


async def _build_trees(assignment: _Assignment) -> Counter[str]:
    job, events = assignment.job, assignment.events

    async def build(task: Task) -> None:
        what: Figures | Exception
        try:
            tree = stored_tree(job.folder, task)
            what = figures_of(tree) if tree else await job.build(policy, envs, task)
        except TASK_FAULTS as fault:
            what = fault
        await events.put_async((task, what))

    def stay_awake() -> None:  # Ray's cancellation is heard only when the loop wakes
        asyncio.get_running_loop().call_later(_POLL_SECONDS, stay_awake)

    stay_awake()
    await events.put_async((None, assignment.envs.actor.shard))
    async with (
        open_environments(assignment.envs) as envs,
        open_policy(assignment.envs.actor, assignment.today) as policy,
    ):
        await policy.use(assignment.adapter)
        policy.expect(len(assignment.tasks))
        with metering(job.spec.budget, job.folder.run):
            await envs.runner.with_episodes(episodes_at_once(job.spec.search)).run("search", assignment.tasks, build)
        return envs.repeated_work()
