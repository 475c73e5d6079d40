"""All that moves a score, besides the actor. Two scores are compared only under the same conditions."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from agentr.config import EnvironmentsSpec, flatten
from agentr.runtime.contents import task_contents, task_file
from agentr.runtime.environments import Environments, turn_limit
from agentr.runtime.recheck import named_files
from agentr.seeds import digest
from agentr.store.digests import content_digest
from agentr.store.evaluations import Conditions
from agentr.store.record import PLACEMENT_OPTIONS
from agentr.store.resume import same_file
from agentr.store.secrets import is_hidden, without_secrets
from agentr.types import Task
from agentr.wording import amount


def scoring_settings(spec: EnvironmentsSpec) -> dict[str, Any]:
    """Name each setting that moves a score, with its value as it may be stored."""
    dumped = spec.model_dump(mode="json", include={"envs"})["envs"]
    options = flatten({name.lower(): without_secrets(own) for name, own in dumped.items()})
    settings = {".".join(("envs", *path)): value for path, value in options if path[-1] not in PLACEMENT_OPTIONS}
    settings |= {key: PurePath(str(value)).name for key, value in settings.items() if key.endswith(".use")}
    settings |= {"eval.max_turns": spec.eval.max_turns, "eval.temperature": spec.eval.temperature}
    if any(own.get("rubric") for own in spec.envs.values()):
        settings["the model that grades by the rubric"] = (spec.judge or spec.actor).model
    return settings


async def conditions_of(envs: Environments, tasks: Sequence[Task]) -> Conditions:
    found = Conditions(settings=scoring_settings(envs.spec))
    for name, pool in envs.items():
        found.contents[name] = await task_contents(pool, [task.id for task in tasks if task.env == name])
        found.turns[name] = turn_limit(pool, envs.spec.eval)
        ours = pool.spec.cls.__module__.startswith("agentr.")
        files = named_files(pool, with_own=not ours) - {task_file(pool)}
        found.files[name] = digest(sorted(map(content_digest, files)))
    return found


def first_change(then: Conditions, now: Conditions) -> str | None:
    """Describe a difference between two evaluations' conditions, for the environments and tasks that both have."""
    shared = sorted(then.turns.keys() & now.turns.keys())
    for key in sorted(then.settings.keys() | now.settings.keys()):
        old, new = then.settings.get(key), now.settings.get(key)
        if not (same_file(old, new) or is_hidden(old) or is_hidden(new) or _is_checked_later(key, then, now)):
            return f"{key} was {old!r}, and is now {new!r}"
    for name in shared:
        if then.turns[name] != now.turns[name]:
            return f"the turn limit of {name} (eval.max_turns) was {then.turns[name]}, and is now {now.turns[name]}"
        before, after = then.contents.get(name, {}), now.contents.get(name, {})
        changed = [id for id, content in after.items() if before.get(id, content) != content]
        if changed:
            return f"the content of {amount(len(changed), 'task')} of {name} has changed, such as {changed[0]!r}"
        if then.files.get(name) != now.files.get(name):
            return f"the file of {name}, or a file that its options name, was edited"
    return None


def _is_checked_later(key: str, then: Conditions, now: Conditions) -> bool:
    """Whether a setting's effect is compared in its place, or it belongs to an environment that only one side has."""
    if key == "eval.max_turns":
        return bool(then.turns)
    section, _, rest = key.partition(".")
    name, _, option = rest.partition(".")
    if section != "envs":
        return False
    if name not in now.turns or (then.turns and name not in then.turns):
        return True
    return option == "tasks" and bool(then.contents.get(name) and now.contents.get(name))
