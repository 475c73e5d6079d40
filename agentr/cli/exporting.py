"""`agentr export`."""

from pathlib import Path
from typing import Any

import click

from agentr.cli.options import NumberOrBest, emit, json_option
from agentr.export.request import FORMATS, KINDS, REPLAY_STATES, Request


def _one_of(names: tuple[str, ...]) -> "click.Choice[str]":
    return click.Choice(names, case_sensitive=False)


@click.command("export")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--format", type=_one_of(FORMATS), default="messages", show_default=True, help="What to write.")
@click.option("--to", metavar="DIR", type=click.Path(path_type=Path), help="The folder. Your own files there stay.")
@click.option("--push", metavar="REPO", help="Upload to this Hugging Face repository.")
@click.option("--public", is_flag=True, help="Make a new repository public, or push to one that is.")
@click.option("--license", metavar="ID", help="The licence for the card, such as apache-2.0.")
@click.option("--iteration", "iterations", type=NumberOrBest(), multiple=True, help="Only this iteration. Repeatable.")
@click.option("--env", "envs", metavar="E", multiple=True, help="Only this environment. Repeatable.")
@click.option("--kind", "kinds", type=_one_of(KINDS), multiple=True, help="Only this kind of row. Repeatable.")
@click.option("--replay", type=_one_of(REPLAY_STATES), multiple=True, help="Of revisions, only these. Repeatable.")
@click.option("--min-reward", metavar="R", type=float, help="Only rows whose good path reached this outcome.")
@click.option("--validation", metavar="SHARE", type=float, default=0.0, help="Hold out this share of the tasks.")
@click.option("--general-data", metavar="SOURCE", help="Mix in general chat data: a file, a folder or a Hub id.")
@click.option(
    "--eta", type=float, help="The share of rows that are agent rows: 0.2 adds four general rows for each agent row."
)
@click.option("--model", help="The model that will train on the rows, or the base of an adapter. Default: the run's.")
@click.option("--seed", type=int, help="Draws the validation tasks and the general rows. Default: the run's seed.")
@click.option("--config", metavar="FILE", help="TOML settings, laid over the run's.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Such as train.max_length=4096.")
@json_option
def export_command(
    general_data: str | None,
    eta: float | None,
    model: str | None,
    seed: int | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Write runs as a dataset that keeps its loss mask in another trainer, as GraphML, or as a model."""
    from agentr.config import parse_assignments

    flags = {"train.general_data": general_data, "train.eta": eta, "model": model, "seed": seed}
    overrides = parse_assignments(assignments)
    if model is not None:
        overrides.setdefault("engine.tokenizer", None)
    overrides |= {key: value for key, value in flags.items() if value is not None}
    request = Request(overrides=overrides, **options)

    from agentr.commands.export import export

    exported = export(request)
    emit(exported.result, as_json, exported.text)
