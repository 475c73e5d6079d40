"""The Python API. Each function takes settings as its command does, and returns what `--json` prints.

Keyword arguments are settings, with sections as dicts: `self_train(iters=2, search={"width": 2})`.
"""

import asyncio
import contextlib
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Result = dict[str, Any]


def self_train(config: str | Path | None = None, **settings: Any) -> Result:
    """Search, splice, train and evaluate, `iters` times. With no config, env or model, run the quickstart."""
    return run_blocking(_commands().self_train(config, settings))


def build_trees(config: str | Path | None = None, **settings: Any) -> Result:
    """Grow a tree for each task, in the run folder `out`."""
    return run_blocking(_commands().build_trees(config, settings))


def splice(
    run: str | Path, config: str | Path | None = None, *, iteration: int | None = None, **settings: Any
) -> Result:
    """Turn a run's trees into samples."""
    return run_blocking(_commands().splice(run, iteration, config, settings))


def train(
    source: str | Path, config: str | Path | None = None, *, iteration: int | None = None, **settings: Any
) -> Result:
    """Train a LoRA adapter on a run's samples, a file or a Hub dataset."""
    return run_blocking(_commands().train(source, iteration, config, settings))


def evaluate(config: str | Path | None = None, **settings: Any) -> Result:
    """Score a model, with `adapter` if given, on held-out tasks."""
    return run_blocking(_commands().evaluate(config, settings))


def compare(config: str | Path | None = None, **settings: Any) -> Result:
    """Run the method beside its baselines, on one budget."""
    from agentr.commands import compare as comparing

    return run_blocking(comparing.compare(config, settings))


def rl(config: str | Path | None = None, **settings: Any) -> Result:
    """Train online by multi-turn reinforcement learning."""
    from agentr.commands import rl as command

    return run_blocking(command.rl(config, settings))


def _commands() -> Any:
    from agentr.commands import method as commands  # late, so that `import agentr` stays quick

    return commands


def run_blocking(work: Coroutine[Any, Any, Result]) -> Result:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_in_thread(work)
    return asyncio.run(work)


def _run_in_thread(work: Coroutine[Any, Any, Result]) -> Result:
    """A notebook already runs an event loop in this thread."""
    with ThreadPoolExecutor(1) as thread, contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work)
        running = thread.submit(loop.run_until_complete, task)
        try:
            return running.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            running.exception()
            raise
