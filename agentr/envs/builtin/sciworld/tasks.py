"""ScienceWorld's task types, official splits and ids. None of it needs a JVM.

An id is `type:variation`, such as `boil:0`. The variation fixes the world, so the seed has no effect. `train`,
`validation` and `test` are the official splits: about the first half of each type's variations, the next quarter and
the rest.

The older names in ETO's lists work too: `["task-6-lifespan-(shortest-lived)", 9]` in a `--tasks` file is
`lifespan-shortest-lived:9`.

`sciworld_N` counts through the variations in the order of `TYPES`, in one of two ways:

- `agent-r` leaves out 2-3, 5-*, 9-*, 10-*, and has 4,339 tasks. The Agent-R authors' 200 test ids are all test
  variations.
- `agentgym` leaves out 5-*, 9-*, 10-*, and has 4,639 tasks. The Agent-R authors' 200 test ids are 107 test, 27
  validation and 66 training variations.

Different variations can open with the same text, because it shows only the task and the first room. In
`lifespan-longest-lived`, 19 of the 32 test variations open exactly as a training variation does.
"""

import difflib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import zip_longest
from typing import NamedTuple

from agentr.envs.options import check_split


class TaskType(NamedTuple):
    number: str
    name: str
    variations: int

    def split(self, split: str) -> range:
        quarter = self.variations // 4
        return {
            "train": range(2 * quarter),
            "validation": range(2 * quarter, 3 * quarter),
            "test": range(3 * quarter, self.variations),
        }[split]


TYPES = (
    TaskType("1-1", "boil", 30),
    TaskType("1-2", "melt", 30),
    TaskType("1-3", "freeze", 30),
    TaskType("1-4", "change-the-state-of-matter-of", 30),
    TaskType("2-1", "use-thermometer", 540),
    TaskType("2-2", "measure-melting-point-known-substance", 436),
    TaskType("2-3", "measure-melting-point-unknown-substance", 300),
    TaskType("3-1", "power-component", 20),
    TaskType("3-2", "power-component-renewable-vs-nonrenewable-energy", 20),
    TaskType("3-3", "test-conductivity", 900),
    TaskType("3-4", "test-conductivity-of-unknown-substances", 600),
    TaskType("4-1", "find-living-thing", 300),
    TaskType("4-2", "find-non-living-thing", 300),
    TaskType("4-3", "find-plant", 300),
    TaskType("4-4", "find-animal", 300),
    TaskType("5-1", "grow-plant", 126),
    TaskType("5-2", "grow-fruit", 126),
    TaskType("6-1", "chemistry-mix", 32),
    TaskType("6-2", "chemistry-mix-paint-secondary-color", 36),
    TaskType("6-3", "chemistry-mix-paint-tertiary-color", 36),
    TaskType("7-1", "lifespan-longest-lived", 125),
    TaskType("7-2", "lifespan-shortest-lived", 125),
    TaskType("7-3", "lifespan-longest-lived-then-shortest-lived", 125),
    TaskType("8-1", "identify-life-stages-1", 14),
    TaskType("8-2", "identify-life-stages-2", 10),
    TaskType("9-1", "inclined-plane-determine-angle", 168),
    TaskType("9-2", "inclined-plane-friction-named-surfaces", 1386),
    TaskType("9-3", "inclined-plane-friction-unnamed-surfaces", 162),
    TaskType("10-1", "mendelian-genetics-known-plant", 120),
    TaskType("10-2", "mendelian-genetics-unknown-plant", 480),
)
SPLITS = ("train", "validation", "test")

_SERVED = tuple(kind for kind in TYPES if kind.number.partition("-")[0] not in ("5", "9", "10"))
# `sciworld_N` counts through the variations of these types. Agent-R's test ids were made for a list without
# type 2-3: under AgentGym's own list, 66 of the 200 name training variations.
NUMBERINGS = {"agent-r": tuple(kind for kind in _SERVED if kind.number != "2-3"), "agentgym": _SERVED}

_BY_NAME = {kind.name: kind for kind in TYPES} | {kind.number: kind for kind in TYPES}


class Variation(NamedTuple):
    name: str
    variation: int

    def __str__(self) -> str:
        return f"{self.name}:{self.variation}"


def choose_types(patterns: str | Sequence[str]) -> tuple[TaskType, ...]:
    """Choose the types that match names, numbers (`4-1`) or wildcards (`find-*`), in ScienceWorld's order."""
    if isinstance(patterns, str):
        patterns = patterns.split(",")
    if not isinstance(patterns, list | tuple) or not patterns:
        raise ValueError(f'types must list task types, such as "find-*,boil", not {patterns!r}.')
    chosen: set[TaskType] = set()
    for pattern in (_current_name(str(pattern).strip().lower()) for pattern in patterns):
        matches = {kind for name, kind in _BY_NAME.items() if fnmatchcase(name, pattern)}
        if not matches:
            raise _unknown_type(pattern)
        chosen |= matches
    return tuple(kind for kind in TYPES if kind in chosen)


def split_tasks(kinds: Iterable[TaskType], split: str) -> list[str]:
    """List an official split. The types take turns, so that its first few tasks are not all of one type."""
    check_split(split, SPLITS)
    columns = ([str(Variation(kind.name, variation)) for variation in kind.split(split)] for kind in kinds)
    return [task for row in zip_longest(*columns) for task in row if task]


def parse_task(text: str, numbering: str = "agent-r") -> Variation:
    spelling = text.strip().lower()
    if numbered := re.fullmatch(r"sciworld_([0-9]{1,9})", spelling):
        return task_at(int(numbered[1]), numbering)
    named = re.fullmatch(r"([^:\s]{1,99}) ?: ?([0-9]{1,9})", spelling)
    if not named:
        raise ValueError(f"{text[:80]!r} is not a task id. Write type:variation, such as boil:0, or sciworld_536.")
    name = _current_name(named[1])
    if name not in _BY_NAME:
        raise _unknown_type(name)
    kind, variation = _BY_NAME[name], int(named[2])
    if variation >= kind.variations:
        raise ValueError(f"{kind.name} has no variation {variation}. Choose from 0 to {kind.variations - 1}.")
    return Variation(kind.name, variation)


def _current_name(name: str) -> str:
    """ETO's lists use the names of ScienceWorld 1.0, such as `task-10-mendellian-genetics-(known-plant)`."""
    return re.sub(r"^task-[0-9]+[ab]?-|[()]", "", name).replace("mendellian", "mendelian")


def task_at(index: int, numbering: str) -> Variation:
    first = 0
    for kind in NUMBERINGS[numbering]:
        if index < first + kind.variations:
            return Variation(kind.name, index - first)
        first += kind.variations
    raise ValueError(f"there is no task {index}: the {numbering} numbering runs from 0 to {first - 1}.")


def index_of(task: Variation, numbering: str) -> int:
    first = 0
    for kind in NUMBERINGS[numbering]:
        if kind.name == task.name:
            return first + task.variation
        first += kind.variations
    raise ValueError(f"the {numbering} numbering leaves out {task.name}. Play it with --env sciworld.")


def _unknown_type(name: str) -> ValueError:
    nearest = difflib.get_close_matches(name, [kind.name for kind in TYPES], n=1, cutoff=0)[0]
    return ValueError(
        f"there is no task type {name!r}. Did you mean {nearest}? agentr/envs/builtin/sciworld/tasks.py lists them."
    )
