"""`agentr build-trees`: the warm start, if there is one, and the first iteration's search."""

from contextlib import nullcontext

from agentr.cluster.ray_search import executor_for
from agentr.cluster.shards import in_turn, search_shard, shard_of
from agentr.commands.runs import Config, Json, Overrides, searching_run
from agentr.config import load_settings
from agentr.runtime.tasks import require_no_failures
from agentr.samplers.backends import check_backend
from agentr.stages.search import search
from agentr.stages.warm_start import wants_warm_start, warm_start


async def run_build_trees(config: Config, overrides: Overrides) -> Json:
    settings = load_settings(config, overrides)
    warm = settings.warm_start
    check_backend(settings.actor, adapters=bool(settings.adapter or warm.demonstrations or warm.data))
    async with searching_run(settings, evaluates=False) as (settings, run, policy, pools):
        shard = shard_of(settings)
        if wants_warm_start(pools, warm):
            async with in_turn(run) if shard else nullcontext():
                await warm_start(policy, pools, settings, run.iteration(0))
        tasks, executor = await pools.train_tasks(1), executor_for(settings)
        if shard:
            searched = await search_shard(policy, pools, tasks, settings, run.iteration(1), executor, shard)
        else:
            searched = await search(policy, pools, tasks, settings, run.iteration(1), executor)
    result = searched.as_json() | {"run": run.as_typed()}
    require_no_failures(result, run)
    return result
