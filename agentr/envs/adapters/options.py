"""Settings that the adapters share: a server's address, bounds, and splits given as ranges of numbers.

They all take `train` and `test`: ids and inclusive ranges (`"0-99,120"`), a list of those, or a file of ids. Tasks
given for one split are removed from the defaults of the others, and a task given for both is an error.

These are the default splits:

- AgentGym's TextCraft tests on the Agent-R authors' 100 (0-30, 140-180, 420-444, 533-535), validates on 120-139,
  390-419 and 520-532, and trains on the other 381.
- Its ScienceWorld has the official splits.
- Its WebShop tests on 0-499, validates on 500-1499, and trains on 1500-6909.
- `gym` and `openenv` test on 0-199, validate on 200-399, and train on 1000-1999.

In `gym` and `openenv` a task is the seed passed to `reset`. It fixes both the layout and the noise, so all rollouts of
a task see the same chance events. A small game may give the same puzzle under a training seed and a test seed.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from agentr.envs.options import check_split
from agentr.importers.tasks import read_task_ids
from agentr.wording import amount

log = logging.getLogger(__name__)

Ids = str | int | Sequence[str | int]
MAX_IDS = 1_000_000
MAX_REPLY_BYTES = 32_000_000
MAX_INSTANCES = 4096
REPLY_FORM = "Reply in this form:\nThought: <your reasoning>\nAction: <one action>"
INSTRUCTIONS = f"Do the task, one action a turn. {REPLY_FORM}"
_LIST_FILES = (".json", ".jsonl", ".txt", ".csv", ".tsv")


def checked_url(url: object, schemes: Sequence[str]) -> SplitResult:
    """Check a server's address. The messages never repeat the address, since it may hold a key."""
    text = str(url).strip()
    if "://" not in text:
        text = f"http://{text}"
    try:
        parts = urlsplit(text)
        usable = parts.scheme in schemes and parts.hostname and parts.port != 0 and not re.search(r"\s", text)
    except ValueError:
        usable = False
    if not usable or not isinstance(url, str):
        raise ValueError(f"url must be a server's address ({', '.join(schemes)}), such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("url must not hold a user, a password or a query. Give only the host, port and path.")
    return parts._replace(path=parts.path.rstrip("/"))


def seed_task(task: str) -> str:
    """Resolve a task that is the seed that it is reset with."""
    if not re.fullmatch(r"[0-9]{1,10}", task.strip()) or int(task) >= 2**32:
        raise ValueError(f"{task[:80]!r} is not a task id. A task is a seed: a whole number below {2**32:,}.")
    return str(int(task))


class Splits:
    """A split that the user gave, or else its default without the tasks that the user put in the other one."""

    def __init__(
        self,
        train: Ids | None,
        test: Ids | None,
        resolve: Callable[[str], str] = seed_task,
        default: Callable[[str], Iterable[str]] | None = None,
    ) -> None:
        self._default = default or _default_seeds
        self._given = {
            split: list(dict.fromkeys(map(resolve, expand_ids(ids, split))))
            for split, ids in (("train", train), ("test", test))
            if ids is not None
        }
        if both := set(self._given.get("train", ())) & set(self._given.get("test", ())):
            raise ValueError(
                f"train and test share {amount(len(both), 'task')}, such as {min(both)}. Remove them from one."
            )

    def tasks(self, split: str) -> list[str]:
        if split in self._given:
            return list(self._given[split])
        taken = {task for tasks in self._given.values() for task in tasks}
        return [task for task in self._default(split) if task not in taken]


def default_ranges(**ranges: str) -> Callable[[str], list[str]]:
    def default(split: str) -> list[str]:
        check_split(split, ranges)
        return expand_ids(ranges[split], split)

    return default


_default_seeds = default_ranges(train="1000-1999", validation="200-399", test="0-199")


def expand_ids(ids: Ids, name: str) -> list[str]:
    """List the ids of `"0-99,120"`, a list of such pieces, or the name of a file of ids."""
    if isinstance(ids, str) and ids.lower().endswith(_LIST_FILES):
        skipped: Counter[str] = Counter()
        listed = read_task_ids(Path(ids).expanduser(), skipped)
        if skipped:
            log.warning("%s: %s", ids, ", ".join(f"{reason} ({count})" for reason, count in skipped.items()))
        return listed
    found: list[str] = []
    if not isinstance(ids, list | tuple):
        ids = str(ids).split(",")
    for piece in ids:
        text = str(piece).strip()
        if bounds := re.fullmatch(r"([0-9]{1,10}) ?- ?([0-9]{1,10})", text):
            numbers = range(int(bounds[1]), int(bounds[2]) + 1)
            if not numbers:
                raise ValueError(f"{name}: the range {text} runs backwards.")
            if len(found) + len(numbers) > MAX_IDS:
                raise ValueError(f"{name} names more than {MAX_IDS:,} tasks. Give a smaller range.")
            found += map(str, numbers)
        elif text:
            found.append(text)
    if not found:
        raise ValueError(f'{name} names no task. Give ids and ranges, such as "0-99,120", or a file of ids.')
    return found
