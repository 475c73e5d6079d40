"""`agentr build-trees`: the warm start, if there is one, and the first iteration's search."""

from contextlib import nullcontext

from agentr.cluster.ray_search import executor_for
from agentr.cluster.shards import in_turn, search_shard, shard_of
from agentr.commands.runs import Config, Json, Overrides, searching_run
from agentr.config import load_settings
from agentr.runtime.tasks import require_no_failures
from agentr.samplers.backends import check_backend
from agentr.stages.search import TreeBuilder
from agentr.stages.warm_start import warm_start


async def run_build_trees(config: Config, overrides: Overrides) -> Json:
    settings = load_settings(config, overrides)
    warm = settings.warm_start
    check_backend(settings.actor, adapters=bool(settings.adapter or warm.demonstrations or warm.data))
    async with searching_run(settings, evaluates=False) as (settings, run, actor, envs):
        shard = shard_of(settings.cluster)
        async with in_turn(run) if shard else nullcontext():
            actor = await warm_start(actor, envs, settings.warm_start_spec, run.iteration(0))
        tasks = await envs.train_tasks(1)
        executor = executor_for(settings.cluster)
        builder = TreeBuilder(tasks, settings.search_spec, run.iteration(1), shard and shard.share(tasks))
        if shard:
            searched = await search_shard(builder, actor, envs, executor)
        else:
            searched = await builder.build_all(actor, envs, executor)
    result = searched.as_json() | {"run": run.as_typed()}
    require_no_failures(result, run)
    return result
