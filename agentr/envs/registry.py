"""From `--env` to a class and its arguments."""

import asyncio
import difflib
import importlib
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from agentr.envs.contract import Environment
from agentr.envs.traits import ClassTraits, defines
from agentr.envs.user_files import import_file
from agentr.envs.working_folder import working_folder
from agentr.errors import UsageError

ENTRY_POINT_GROUP = "agentr.envs"
BUILT_IN = {
    "textcraft": "agentr.envs.builtin.textcraft.env:TextCraft",
    "sciworld": "agentr.envs.builtin.sciworld.env:ScienceWorld",
    "webshop": "agentr.envs.builtin.webshop.env:WebShop",
    "alfworld": "agentr.envs.builtin.alfworld.env:ALFWorld",
    "qa": "agentr.envs.builtin.qa.env:MultiHopQA",
    "bandit": "agentr.envs.builtin.games.bandit:Bandit",
    "sokoban": "agentr.envs.builtin.games.sokoban:Sokoban",
    "frozenlake": "agentr.envs.builtin.games.frozenlake:FrozenLake",
    "agent": "agentr.envs.agent.env:Agent",
    "agentgym": "agentr.envs.adapters.agentgym.env:AgentGym",
    "gym": "agentr.envs.adapters.gym:GymText",
    "mcp": "agentr.envs.adapters.mcp.env:Mcp",
    "openenv": "agentr.envs.adapters.openenv:OpenEnv",
}


@dataclass(frozen=True)
class EnvSpec:
    """An environment's name in settings and rows, its class, and the constructor's arguments."""

    name: str
    cls: type
    options: Mapping[str, Any]

    @property
    def traits(self) -> ClassTraits:
        return ClassTraits.of(self.cls)


def env_name(reference: str) -> str:
    """Name an environment: `file.py:Vault` and `module:Vault` are `vault`, and a plain name stands for itself."""
    return reference.rpartition(":")[2].lower()


def load_env(reference: str, options: Mapping[str, Any] | None = None) -> EnvSpec:
    """Import the class that `reference` names. The option `use` makes `reference` an alias of another."""
    name = env_name(reference)
    arguments = dict(options or {})
    cls = find_class(str(arguments.pop("use", reference)))
    required = (Environment.tasks, Environment.reset, Environment.step)
    missing = [method.__name__ for method in required if not defines(cls, method)]
    if missing:
        raise UsageError(f"--env {reference}: the class has no {' or '.join(missing)} method. See docs/own-env.md.")
    _check_arguments(name, cls, arguments)
    return EnvSpec(name, cls, arguments)


def find_class(reference: str) -> type:
    """Import the class of a built-in name, an entry point, `module:Class` or `file.py:Class`."""
    if ":" not in reference:
        known = {point.name.lower(): point.value for point in entry_points(group=ENTRY_POINT_GROUP)} | BUILT_IN
        if reference.lower() not in known:
            raise UsageError(
                f"--env {reference}: no such environment. Choose from {', '.join(sorted(known))}, "
                "or name your own class as file.py:Class or module:Class."
            )
        reference = known[reference.lower()]
    source, _, class_name = reference.rpartition(":")
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except UsageError:
        raise
    except SystemExit as error:
        raise UsageError(
            f"--env {reference}: importing it called sys.exit({error.code!r}). "
            'Put that under if __name__ == "__main__".'
        ) from error
    except (Exception, asyncio.CancelledError) as error:
        raise UsageError(f"--env {reference}: importing it failed with {type(error).__name__}: {error}") from error
    cls = getattr(module, class_name, None)
    if not isinstance(cls, type):
        raise UsageError(f"--env {reference}: {source} has no class named {class_name}.")
    return cls


def _import_module(name: str) -> Any:
    if "" not in sys.path:  # a console script, unlike `python -m`, does not look in the working folder
        sys.path.append("")
    with working_folder:
        return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    path = path.expanduser().resolve()
    if not path.is_file():
        raise UsageError(f"--env: there is no file {path}.")
    with working_folder:
        return import_file(path)


def _check_arguments(name: str, cls: type, arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(cls).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [p.name for p in named]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in sorted(arguments.keys() - names):
            nearest = difflib.get_close_matches(key, names, n=1, cutoff=0)
            if not nearest:
                raise UsageError(f"Unknown setting envs.{name}.{key}. {cls.__name__} takes no settings.")
            raise UsageError(f"Unknown setting envs.{name}.{key}. Did you mean envs.{name}.{nearest[0]}?")
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in arguments:
            raise UsageError(f"{name} needs a setting: --set envs.{name}.{parameter.name}=...")
