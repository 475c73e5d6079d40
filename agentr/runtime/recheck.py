"""Before stored trees are used again, some of their episodes are replayed, to see that the world is still the same.

First, every task whose content is known is compared with its stored digest. Then up to 4 episodes from each of 3 trees
are replayed for each environment. A different observation or reward refuses the run. If the environment's file, the
Python beside it or a file that its options name was edited, 12 episodes from every tree are replayed. An agent's
program, or another environment that is not repeatable, is replayed only after such an edit, on 3 trees, or on all if an
older release stored no digests of its tasks; its rewards and the wording of its first prompt are compared.
"""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agentr.chat.messages import Conversation
from agentr.chat.turns import Turn
from agentr.config import flatten
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.errors import EnvironmentFault, RewardFault, UsageError
from agentr.files import exists, file_part
from agentr.runtime.contents import knows_contents
from agentr.runtime.environments import Pools
from agentr.runtime.run_tasks import refuse_corrected_tasks
from agentr.search.tree import Node, Tree
from agentr.seeds import digest
from agentr.store.digests import content_digest
from agentr.store.record import read_record
from agentr.store.run import Run
from agentr.store.splits import read_splits
from agentr.store.trees import whole_tree

log = logging.getLogger(__name__)
# How many trees of each environment are replayed, and how many episodes of each tree.
_USUALLY = (3, 4)
_AFTER_AN_EDIT = (sys.maxsize, 12)
_TREES_SEARCHED_FOR_A_REWARD = 50
_MAX_FILE_BYTES = 100_000_000
_ROUNDING = 1e-6


def source_digest(pool: EnvPool) -> str:
    """Hash the environment's file, the files that its options or its command name, and the Python beside those."""
    files = named_files(pool, with_own=True)
    for folder in {path.parent for path in files if path.suffix == ".py"}:
        files.update(folder.glob("*.py"), *(marker.parent.rglob("*.py") for marker in folder.glob("*/__init__.py")))
    return digest(sorted(map(content_digest, files)))


def named_files(pool: EnvPool, *, with_own: bool) -> set[Path]:
    """Find the files that the environment's options or its command name, and perhaps its own."""
    references = [getattr(sys.modules.get(pool.spec.cls.__module__), "__file__", None)] if with_own else []
    for path, value in flatten(pool.spec.options):
        if path[-1] == "command" and isinstance(value, str):
            with suppress(ValueError):  # the environment reports a command line that it cannot start
                references += shlex.split(value)
        elif isinstance(value, list):
            references += value
        else:
            references.append(value)
    names = [file_part(reference) for reference in references if isinstance(reference, str)]
    named = {Path(name).expanduser().resolve() for name in names if exists(name)}
    return {path for path in named if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES}


async def recheck(pools: Pools, run: Run) -> None:
    """Refuse a run whose environments no longer give its stored observations and rewards."""
    await refuse_corrected_tasks(pools, run)
    if not run.config.exists() or not pools:
        return
    known = read_record(run).sources
    edited = {name for name, pool in pools.items() if known.get(name, "") not in ("", source_digest(pool))}
    # A replay of an unrepeatable one has side effects, and may differ by chance, so only an edit is worth one.
    effort = {name: _USUALLY for name, pool in pools.items() if pool.repeatable or name in edited}
    if read_splits(run) is None:  # so only a replay can tell which task was corrected
        effort |= {name: (sys.maxsize, _USUALLY[1]) for name in edited if knows_contents(pools[name])}
    effort |= {name: _AFTER_AN_EDIT for name in edited if pools[name].repeatable}
    for tree in _trees(run, {name: trees for name, (trees, _) in effort.items()}):
        episodes = effort[tree.env][1]
        try:
            change = await _change_in(pools[tree.env], tree, episodes)
        except RewardFault as fault:
            change = f"a reward is now refused ({fault})"
        except EnvironmentFault as fault:
            log.warning("The stored episodes of %s task %r could not be checked: %s", tree.env, tree.task, fault)
            continue
        if change:
            raise UsageError(
                f"Cannot resume: {tree.env} changed since {run.folder} was made. In task {tree.task!r}, {change}. "
                "Restore the environment, or search again with another --out. If it did not change, it is not "
                "repeatable: see agentr check."
            )
    for name in sorted(edited):
        log.info("The files of %s were edited, and the stored episodes that were replayed still hold.", name)


def _trees(run: Run, wanted: dict[str, int]) -> Iterator[Tree]:
    """Yield the first few of each environment and, if none of those earned anything, one that did."""
    seen: Counter[str] = Counter()
    rewarded: set[str] = set()

    def needs_more(env: str) -> bool:
        return seen[env] < wanted[env] or (env not in rewarded and seen[env] < _TREES_SEARCHED_FOR_A_REWARD)

    for path in (path for iteration in reversed(run.iterations()) for path in iteration.tree_paths()):
        if not any(map(needs_more, wanted)):
            return
        tree = whole_tree(path)  # a damaged one is reported by the stage that needs it
        if tree and tree.env in wanted and needs_more(tree.env):
            seen[tree.env] += 1
            if tree.best_outcome > 0:
                rewarded.add(tree.env)
            if seen[tree.env] <= wanted[tree.env] or tree.best_outcome > 0:
                yield tree


def _telling_ends(tree: Tree, count: int) -> list[Node]:
    """Choose the longest episode to each outcome, and then to each other last action, the best outcomes first."""
    ends = sorted((node for node in tree.nodes[1:] if not node.children), key=lambda n: (-n.turn.outcome, -n.depth))
    by_outcome: dict[object, Node] = {}
    by_action: dict[object, Node] = {}
    for node in ends:
        by_outcome.setdefault((node.turn.outcome, node.turn.done), node)
        by_action.setdefault((node.turn.outcome, node.turn.action), node)
    return list(dict.fromkeys([*by_outcome.values(), *by_action.values()]))[:count]


async def _change_in(pool: EnvPool, tree: Tree, episodes: int) -> str | None:
    """Replay some of a tree's episodes, and describe the first difference."""
    start = await Episode.start(pool, tree.task, tree.seed)
    start.close()
    if (not pool.repeatable and await _reworded(start, tree)) or not start.opens_as(tree.opening):
        return "the first observation or the instructions differ"

    def difference(stored: Turn, played: Turn) -> str | None:
        if not pool.repeatable:
            played = replace(played, observation=stored.observation)
        return _difference(stored, played) if stored.reaches_environment else None

    for end in _telling_ends(tree, episodes):
        turns = end.turns()
        # Its last step alone is compared where the steps before it may differ, or may need their record.
        given = 0 if pool.repeatable else len(turns) - 1
        replay = await start.at(turns[:given]).replay(turns[given:], same=lambda *both: not difference(*both))
        if replay.diverged:
            raise replay.diverged
        if replay.differs:
            number = given + len(replay.turns)
            stored = turns[number - 1]
            return f"step {number} ({stored.action!r}) {difference(stored, replay.turns[-1])}"
    return None


async def _reworded(start: Episode, tree: Tree) -> bool:
    """Whether an opening that may differ by chance now differs in its words, and does so alike in two plays."""
    if _wording(start.opening) == _wording(tree.opening):
        return False
    again = await Episode.start(start.pool, tree.task, tree.seed)
    again.close()
    return _wording(again.opening) == _wording(start.opening)


def _wording(opening: Conversation) -> list[str]:
    """List an opening's words, except those that hold a digit, which may be ids and times."""
    texts = [*(message.content for message in opening.messages), str(opening.tools)]
    return [word for text in texts for word in text.split() if not any(map(str.isdigit, word))]


def _difference(stored: Turn, played: Turn) -> str | None:
    for name in ("reward", "outcome"):
        if abs(getattr(stored, name) - getattr(played, name)) > _ROUNDING:
            return f"had the {name} {getattr(stored, name):g}, and now has {getattr(played, name):g}"
    if stored.done != played.done:
        return "no longer ends the episode" if stored.done else "now ends the episode"
    if stored.observation != played.observation:
        return f"gave {stored.observation[:80]!r}, and now gives {played.observation[:80]!r}"
    return None
