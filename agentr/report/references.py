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
    arms = sorted(run.folder.glob("seed-*/*/config.json"))
    if arms and not run.config.exists():
        wait = "" if (run.folder / "compare.json").exists() else " whose first seed is not done"
        raise UsageError(f"{run.folder} is a comparison{wait}. Name one arm's run, such as {arms[0].parent}.")
    read_record(run)
    return run


def splice_settings(record: Record, iteration: Iteration) -> Splice:
    """Read the settings that made the samples: flags given to `agentr splice` are in splice.json alone."""
    try:
        return Splice.model_validate(read_splice_report(iteration).get("settings") or record.settings.splice)
    except ValidationError as error:
        raise UsageError(f"{iteration.splice_report} is damaged. Run agentr splice again.") from error


def solvers_of(record: Record) -> dict[str, Solver | None]:
    """Find each environment's solver. Imported trees get none: their task numbers name other goals here."""
    if record.imported:
        return {}
    options = {name.lower(): values for name, values in record.settings.envs.items()}
    names = {reference: env_name(reference) for reference in record.settings.env}
    solvers = {name: built_in_labeller(reference, options.get(name, {})) for reference, name in names.items()}
    return {name: solver for name, solver in solvers.items() if solver}
