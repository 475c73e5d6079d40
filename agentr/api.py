"""The Python API. Each function takes settings as its command does, and returns what `--json` prints.

Keyword arguments are settings, with sections as dicts: `self_train(iters=2, search={"width": 2})`.
Each command is imported when it is called, so that `import agentr` stays quick.
"""

import contextlib
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def self_train(config: str | Path | None = None, **settings: Any) -> Result:
    """Search, splice, train and evaluate, `iters` times. With no config, env or model, run the quickstart."""
    from agentr.commands.self_train import run_self_train

    return run_blocking(run_self_train(config, settings))


def build_trees(config: str | Path | None = None, **settings: Any) -> Result:
    """Grow a tree for each task, in the run folder `out`."""
    from agentr.commands.build_trees import run_build_trees

    return run_blocking(run_build_trees(config, settings))


def splice(
    run: str | Path, config: str | Path | None = None, *, iteration: int | None = None, **settings: Any
) -> Result:
    """Turn a run's trees into samples."""
    from agentr.commands.splice import run_splice

    return run_blocking(run_splice(run, iteration, config, settings))


def train(
    source: str | Path, config: str | Path | None = None, *, iteration: int | None = None, **settings: Any
) -> Result:
    """Train a LoRA adapter on a run's samples, a file or a Hub dataset."""
    from agentr.commands.train import run_train

    return run_blocking(run_train(source, iteration, config, settings))


def evaluate(
    config: str | Path | None = None,
    *,
    iteration: int | str | None = None,
    against: str | Path | None = None,
    by: str | None = None,
    **settings: Any,
) -> Result:
    """Score a model, with `adapter` if given, on held-out tasks.

    If `adapter` is a run, `iteration` is a number, "best" or "last". `against` is a second actor. `by` is a
    field of the tasks, whose values are scored apart.
    """
    from agentr.commands.evaluate import run_evaluate

    return run_blocking(run_evaluate(config, settings, iteration, against, by))


def diagnose(
    source: str | Path | None = None,
    config: str | Path | None = None,
    *,
    iteration: int | str | None = None,
    against: str | Path | None = None,
    by: str | None = None,
    **settings: Any,
) -> Result:
    """Find the step that lost each failed episode, and group the findings. Tools really run again.

    `source` is a folder that `evaluate`, `build_trees`, `self_train` or an import wrote, or a settings file. `tasks`
    and `split` stand for `eval.tasks` and `eval.split`. `against` is an earlier diagnosis.
    """
    from agentr.commands.diagnose import run_diagnose
    from agentr.commands.diagnosed import Question

    if source is not None and config is None and (source == "quickstart" or Path(source).suffix == ".toml"):
        source, config = None, source
    renamed = {f"eval.{key}" if key in ("tasks", "split") else key: value for key, value in settings.items()}
    return run_blocking(run_diagnose(Question(source, config, renamed, iteration, against, by)))


def compare(config: str | Path | None = None, **settings: Any) -> Result:
    """Run the method beside its baselines, on one budget."""
    from agentr.commands.compare import run_compare

    return run_blocking(run_compare(config, settings))


def rl(config: str | Path | None = None, **settings: Any) -> Result:
    """Train online by multi-turn reinforcement learning."""
    from agentr.commands.rl import run_rl

    return run_blocking(run_rl(config, settings))


def run_blocking(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a command to its end, whether or not this thread has an event loop."""
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(work)
    return asyncio.run(work)


def _run_in_thread(work: Coroutine[Any, Any, Result]) -> Result:
    """Run it on a loop in another thread, since a notebook already runs one in this."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread, contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work)
        running = thread.submit(loop.run_until_complete, task)
        try:
            return running.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            running.exception()
            raise
