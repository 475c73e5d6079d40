"""What a task holds, as a digest, so that a corrected task is not taken for the one that had its id."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agentr.envs.agent.tasks import Tasks, read_tasks
from agentr.envs.contract import Hooks
from agentr.envs.pool import EnvPool
from agentr.errors import UsageError
from agentr.seeds import digest

_WITH_TASK_FILES = ("agentr.envs.agent.", "agentr.envs.adapters.mcp.")


def task_file(pool: EnvPool) -> Path | None:
    """Return the file of tasks, if the environment is an agent or an MCP server."""
    if pool.spec.cls.__module__.startswith(_WITH_TASK_FILES):
        return Path(pool.spec.options["tasks"]).expanduser().resolve()
    return None


def knows_contents(pool: EnvPool) -> bool:
    return bool(task_file(pool)) or pool.offers(Hooks.task_fields)


def file_contents(tasks: Tasks) -> dict[str, str]:
    return {id: _content(row) for id, row in tasks.rows.items()}


async def task_contents(pool: EnvPool, ids: Iterable[str]) -> dict[str, str]:
    """Hash each of these tasks. An environment with no task file and no `task_fields` gives nothing."""
    file = task_file(pool)
    if file:
        rows = read_tasks(file).rows
        return {id: _content(rows[id]) for id in ids if id in rows}
    if not pool.offers(Hooks.task_fields):
        return {}
    async with pool.borrow() as instance:
        fields = {id: await instance.call(Hooks.task_fields, id) for id in ids}
    if not all(isinstance(each, Mapping) for each in fields.values()):
        raise UsageError(f"{pool.name}.task_fields() must return a dict.")
    return {id: _content(each) for id, each in fields.items()}


def _content(fields: Mapping[str, Any]) -> str:
    """Hash the fields in any order. The split says where a task is used, not what it is."""
    own = {str(key): value for key, value in fields.items() if str(key).strip().lower() != "split"}
    return digest(json.dumps(own, sort_keys=True, default=_plain))


def _plain(value: object) -> object:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)
