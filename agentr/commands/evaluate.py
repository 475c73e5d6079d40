"""`agentr eval`: score a model or an adapter on held-out tasks."""

import logging
from pathlib import Path

from agentr.commands.runs import (
    Config,
    Json,
    Overrides,
    portable,
    settings_of,
    warn_of_leaks,
)
from agentr.config import Settings, load_settings
from agentr.model.source import adapter_config
from agentr.runtime.adapters import given_adapter
from agentr.runtime.environments import eval_tasks, open_environments
from agentr.runtime.policy import open_policy
from agentr.runtime.tasks import require_no_failures
from agentr.samplers.backends import check_backend
from agentr.stages.evaluate import evaluate
from agentr.store.failures import FAILURES
from agentr.store.record import read_record
from agentr.store.results import write_result
from agentr.store.run import Run
from agentr.store.tool_protocol import in_run_protocol

log = logging.getLogger(__name__)


async def run_evaluate(config: Config, overrides: Overrides) -> Json:
    settings = load_settings(config, overrides)
    starting = today = None
    if adapter := given_adapter(settings):
        home = Run(adapter.resolve().parent.parent)
        if home.config.exists():
            today = read_record(home).today
        if config is None and "env" not in overrides and home.config.exists():
            log.info("Using the settings of %s.", home.folder)
            settings = _with_failures_of(home, settings_of(home, None, overrides))
            settings = in_run_protocol(settings, home, kept=("verbatim",))
            warm = home.iteration(0).adapter
            starting = warm if warm.exists() else given_adapter(read_record(home).settings)
        elif not settings.model:
            settings = settings.model_copy(update={"model": adapter_config(adapter).get("base_model_name_or_path")})
    check_backend(settings, adapters=adapter is not None)
    out = Path(settings.out) if settings.out else None
    async with open_environments(settings) as pools, open_policy(settings, today) as policy:
        await warn_of_leaks(pools, settings, evaluates=True, searches=False)
        tasks, failures = await eval_tasks(pools, settings), out and out / FAILURES
        scores = await evaluate(policy, pools, tasks, settings, adapter, starting=starting, failures=failures)
    if out:
        write_result(out / "eval.json", scores, indent=False)
    result = scores.as_json("episodes")
    require_no_failures(result, None)
    return result


def _with_failures_of(home: Run, settings: Settings) -> Settings:
    """Start from the failures that the run stored, if they cover the tasks to be evaluated."""
    own, stored = portable(read_record(home).settings), home.folder / FAILURES
    asked, had = settings.eval.tasks, own.eval.tasks
    fewer = isinstance(asked, int) and (had is None or (isinstance(had, int) and asked <= had))
    same_world = (settings.env, settings.envs, settings.eval.split) == (own.env, own.envs, own.eval.split)
    if settings.eval.failures or not (stored.exists() and same_world and (fewer or asked == had)):
        return settings
    return settings.model_copy(update={"eval": settings.eval.model_copy(update={"failures": str(stored)})})
