"""The commands that `agentr.api` also has: self-train, each of its steps alone, compare and rl."""

from typing import Any

import click

from agentr import api
from agentr.cli import summaries
from agentr.cli.options import MODEL_FLAGS, SPLICE_FLAGS, NumberOrBest, emit, flags, overrides

_iteration_option = click.option("--iteration", type=click.IntRange(1), help="Which iteration. Default: the newest.")


@click.command("self-train")
@flags("iters", "minutes", "env", "tasks", *MODEL_FLAGS, *SPLICE_FLAGS, "ray", "out")
def self_train(as_json: bool, **given: Any) -> None:
    """Search, splice, train and evaluate, N times.

    With no --config, --env or --model, this runs the quickstart. The same command resumes a run.
    """
    result = api.self_train(given["config"], **overrides(given))
    emit(result, as_json, summaries.self_train(result))


@click.command("build-trees")
@flags("env", "tasks", *MODEL_FLAGS, "ray", "shard", "out")
def build_trees(as_json: bool, **given: Any) -> None:
    """Grow a search tree for each training task."""
    result = api.build_trees(given["config"], **overrides(given))
    emit(result, as_json, summaries.build_trees(result))


@click.command("splice")
@click.argument("run")
@_iteration_option
@flags(*SPLICE_FLAGS, "env", *MODEL_FLAGS, "out")
def splice(run: str, iteration: int | None, as_json: bool, **given: Any) -> None:
    """Turn a run's trees into training samples.

    Settings start from the run's own. With --out, the trees are copied to a new run and spliced there.
    """
    result = api.splice(run, given["config"], iteration=iteration, **overrides(given))
    emit(result, as_json, summaries.splice(result))


@click.command("train")
@click.argument("source", metavar="RUN_OR_FILE")
@_iteration_option
@flags("model", "adapter", "seed", "out")
def train(source: str, iteration: int | None, as_json: bool, **given: Any) -> None:
    """Train a LoRA adapter on a run's samples, a file or a Hub dataset.

    With --set train.general_data=SOURCE, train.eta is the share of agent rows: 0.2 means 20% agent rows and 80%
    general chat.
    """
    result = api.train(source, given["config"], iteration=iteration, **overrides(given))
    emit(result, as_json, summaries.train(result))


@click.command("eval")
@click.option("--iteration", type=NumberOrBest(), help="Which adapter of the run in --adapter. Default: the best.")
@click.option("--against", metavar="OTHER", help="Compare with this model, adapter, run or stored eval.json.")
@click.option("--by", metavar="FIELD", help="Also score each value of this field of the tasks.")
@flags("env", "tasks", *MODEL_FLAGS, "out")
def evaluate(iteration: int | str | None, against: str | None, by: str | None, as_json: bool, **given: Any) -> None:
    """Score a model on held-out tasks.

    With --adapter from a run and no --env or --config, the run's settings apply. --out gets eval.json and every
    transcript, for agentr show and agentr report.
    """
    result = api.evaluate(
        given["config"], iteration=iteration, against=against, by=by, **overrides(given, tasks="eval.tasks")
    )
    emit(result, as_json, summaries.evaluation(result))


@click.command("compare")
@flags("iters", "arms", "seeds", "env", "tasks", *MODEL_FLAGS, *SPLICE_FLAGS, "ray", "out")
def compare(as_json: bool, **given: Any) -> None:
    """Run the method beside its baselines, from one actor and on one budget.

    With no --config, --env or --model, this uses the quickstart's settings. The same command resumes.
    """
    result = api.compare(given["config"], **overrides(given))
    emit(result, as_json, summaries.comparison(result))


@click.command("rl")
@flags("algorithm", "steps", "env", "tasks", *MODEL_FLAGS, "out")
def rl(as_json: bool, **given: Any) -> None:
    """Train online by multi-turn reinforcement learning, from the model or from --adapter.

    The same command resumes, and with more --steps it trains on.
    """
    result = api.rl(given["config"], **overrides(given))
    emit(result, as_json, summaries.rl(result))


COMMANDS = (self_train, build_trees, splice, train, evaluate, compare, rl)
