"""A run, and what its steps are measured by: its splice settings and a solver. No user's environment is imported."""

from pathlib import Path

from pydantic import ValidationError

from agentr.config import Splice
from agentr.envs.labels import built_in_labeller
from agentr.envs.registry import env_name
from agentr.errors import UsageError
from agentr.revise.audit import Solver
from agentr.store.record import Record, read_record
from agentr.store.run import Iteration, Run
from agentr.store.samples import read_splice_report


def open_run(folder: str | Path) -> Run:
    run = Run(folder)
    if not run.config.exists() and (arms := sorted(run.folder.glob("seed-*/*/config.json"))):
        wait = "" if (run.folder / "compare.json").exists() else " whose first seed is not done"
        raise UsageError(f"{run.folder} is a comparison{wait}. Name one arm's run, such as {arms[0].parent}.")
    read_record(run)
    return run


def splice_settings(record: Record, iteration: Iteration) -> Splice:
    """Those that made the samples: flags given to `agentr splice` are in splice.json alone."""
    try:
        return Splice.model_validate(read_splice_report(iteration).get("settings") or record.settings.splice)
    except ValidationError as error:
        raise UsageError(f"{iteration.splice_report} is damaged. Run agentr splice again.") from error


def solvers_of(record: Record) -> dict[str, Solver | None]:
    """Imported trees get none: the authors' task numbers name other goals on other machines."""
    all_options = {name.lower(): values for name, values in record.settings.envs.items()}
    solvers: dict[str, Solver | None] = {}
    for reference in () if record.imported else record.settings.env:
        options = all_options.get(env_name(reference), {})
        if labeller := built_in_labeller(reference, options):
            solvers[env_name(reference)] = labeller
    return solvers
