"""A run's metrics, sent on to TensorBoard or Weights & Biases through accelerate's trackers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from agentr.config import flatten
from agentr.errors import UsageError
from agentr.seeds import digest
from agentr.store.run import Run


def check_trackers(names: Sequence[str]) -> None:
    for name in names:
        if find_spec(name) is None:
            raise UsageError(f"track = {name} needs its package. Run: pip install {name}")


def _start(name: str, config: Mapping[str, Any], run: Run) -> Any:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, WandBTracker

    PartialState()  # trackers ask it which process is the main one
    if name == "tensorboard":
        tracker = TensorBoardTracker("tensorboard", run.folder)
        tracker.start()
        return tracker
    folder = run.folder.resolve()
    place = {"name": folder.name, "id": digest(str(folder)), "resume": "allow", "dir": str(folder)}
    private = {"x_disable_meta": True}  # its metadata holds the command line, which may hold a key
    tracker = WandBTracker("agent-r", config=dict(config), settings=private, **place)
    try:
        tracker.start()
    except Exception as error:  # wandb has many error classes, and each means the same here
        raise UsageError(
            f"Weights & Biases did not start: {error} Run wandb login, or set WANDB_MODE=offline."
        ) from None
    for stage in ("search", "splice", "train", "eval", "rl", "validation"):
        tracker.tracker.define_metric(f"{stage}/*", step_metric=f"{stage}/iteration")
    return tracker


@contextmanager
def tracking(names: Sequence[str], config: Mapping[str, Any], run: Run) -> Iterator[None]:
    """Send each number that the run records as STAGE/NAME, at its iteration or RL step. `config` is public."""
    trackers: dict[str, Any] = {}

    def send(iteration: int, stage: str, values: Mapping[str, Any]) -> None:
        numbers = {"/".join((stage, *path)): v for path, v in flatten(values) if isinstance(v, int | float)}
        for name, tracker in trackers.items():
            if name == "wandb":  # its one step may never fall, so each stage has an axis of its own
                tracker.log(numbers | {f"{stage}/iteration": iteration})
            else:
                tracker.log(numbers, step=iteration)

    try:
        for name in dict.fromkeys(names):
            trackers[name] = _start(name, config, run)
        run.on_metrics = send
        yield
    finally:
        run.on_metrics = None
        for tracker in trackers.values():
            tracker.finish()
