"""`--by FIELD`: scores for each value of a task's field."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from agentr.chat.calls import to_json
from agentr.envs.contract import Hooks
from agentr.envs.pool import EnvPool
from agentr.errors import UsageError
from agentr.evaluation.measures import estimate
from agentr.files import sanitize
from agentr.store.diagnosis import Breakdown, FieldScore
from agentr.types import Task

_ABSENT = "(none)"
_FIELDS_NAMED = 12
Fields = Mapping[str, Any]


async def task_values(pools: Mapping[str, EnvPool], tasks: Sequence[Task], field: str) -> dict[Task, str]:
    """Ask the environments for each task's value of `field`."""
    fields: dict[Task, Fields] = dict.fromkeys(tasks, {})  # noqa: RUF024  (never changed)
    for name, pool in pools.items():
        if not pool.offers(Hooks.task_fields):
            continue
        async with pool.borrow() as instance:
            for task in (task for task in tasks if task.env == name):
                fields[task] = await instance.call(Hooks.task_fields, task.id)
                if not isinstance(fields[task], Mapping):
                    raise UsageError(f"{name}.task_fields() must return a dict, not {type(fields[task]).__name__}.")
    return dict(zip(fields, values_of(fields.items(), field), strict=True))


def values_of(tasks: Iterable[tuple[Task, Fields]], field: str) -> list[str]:
    """Read a field in any letter case; a dot leads into an object. Every task has `env` and `task`."""
    rows = [{"env": task.env, "task": task.id, **_by_path(own)} for task, own in tasks]
    wanted = field.strip().casefold()
    if not any(wanted in row for row in rows):
        known = list(dict.fromkeys(name for row in rows for name in row))[:_FIELDS_NAMED]
        raise UsageError(
            f"--by {field}: no task has this field. They have {', '.join(known)}. An environment of your own gives "
            "more in task_fields(task)."
        )
    return [_as_text(row.get(wanted)) for row in rows]


def _by_path(fields: Fields, prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in fields.items():
        path = prefix + str(key).strip().casefold()
        found |= _by_path(value, f"{path}.") if isinstance(value, Mapping) else {path: value}
    return found


def _as_text(value: Any) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        return _ABSENT
    return sanitize(to_json(value) if isinstance(value, bool | list) else str(value).strip())


def breakdown(field: str, outcomes: Iterable[tuple[str, float | None]]) -> Breakdown:
    """Score the episodes of each value. An outcome of None, in a log without rewards, is counted and not scored."""
    by_value: dict[str, list[float | None]] = defaultdict(list)
    for value, outcome in outcomes:
        by_value[value].append(outcome)
    scores = []
    for value, own in by_value.items():
        known = [outcome for outcome in own if outcome is not None]
        score, interval = estimate(known, 0)
        failed = sum(outcome < 1 for outcome in known)
        scores.append(FieldScore(value=value, episodes=len(own), failed=failed, score=score, interval=interval))
    return Breakdown(field=field, scores=sorted(scores, key=lambda each: (each.score or 0.0, each.value)))
