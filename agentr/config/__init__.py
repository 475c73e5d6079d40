"""Settings: a TOML file, then `--set` overrides, then flags.

Each is described under its declaration, and scripts/reference_page.py puts those descriptions in docs/settings.md.
"""

from agentr.config.fields import AnyCase, Count, OneOrMore, Section, TaskChoice, scheduled
from agentr.config.loading import QUICKSTART, flatten, load_settings, parse_assignments
from agentr.config.method import ARMS, Eval, Search, Splice, Train, WarmStart
from agentr.config.rl import Algorithm, Rl
from agentr.config.running import Budget, Cluster, Engine, Sampling
from agentr.config.settings import Settings
from agentr.config.specs import EnvironmentsSpec, ModelSpec

__all__ = [
    "ARMS", "QUICKSTART", "Algorithm", "AnyCase", "Budget", "Cluster", "Count", "Engine", "EnvironmentsSpec", "Eval",
    "ModelSpec", "OneOrMore", "Rl", "Sampling", "Search", "Section", "Settings", "Splice", "TaskChoice", "Train",
    "WarmStart", "flatten", "load_settings", "parse_assignments", "scheduled",
]  # fmt: skip
