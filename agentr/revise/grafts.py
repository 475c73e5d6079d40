"""Grafts: new successes that take no model request, for an environment that offers `reached_tasks()`.

An episode's way of looking around is joined to the ending of another task's success, with the names of what this
episode saw. If every step is accepted, the environment says which task that solved. Rows that look alike but differ
in their goal teach a model to read the goal, where its own successes only repeat its habits.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from agentr.chat.turns import Turn
from agentr.envs.episode import Episode
from agentr.revise.drops import Drop, Dropped
from agentr.revise.hindsight import as_bare_actions, held_out_tasks, keep_relabelled, needed_steps, success
from agentr.revise.like_steps import verb
from agentr.revise.patterns import Pattern, Patterns, kind, names_in, renamed, shown_in
from agentr.revise.splicer import Splicer
from agentr.seeds import rng_for

_WALKS = 4  # of a tree's paths
_TRIES_OF_A_PATTERN = 12


class _Find(NamedTuple):
    """A thing, and the steps that led to the first sight of its kind."""

    turns: Sequence[Turn]
    name: str


async def add_grafts(splicer: Splicer, start: Episode, patterns: Patterns) -> None:
    """Keep up to `splice.max_good` of them, each with another kind of ending, out of `splice.max_candidates` tries."""
    settings, rng = splicer.settings, rng_for(splicer.seed, "grafts")
    finds = await _finds(splicer, start, patterns, rng) if settings.max_good else []
    if not finds:
        return
    opening, unwanted = shown_in(start.first, ()), await held_out_tasks(start)
    unwanted |= {row.task for row in splicer.rows.samples}
    used: set[tuple[str, ...]] = set()
    tries = (
        (pattern, find, names)
        for pattern in patterns.drawn(rng)
        for find, names in islice(_renamings(pattern, finds, list(opening), rng), _TRIES_OF_A_PATTERN)
        if pattern.verbs not in used
    )
    for pattern, find, names in islice(tries, settings.max_candidates):
        with splicer.rows.counting_drops("graft_"):
            episode = await _played(start.at(find.turns), pattern, names)
            unwanted.add(await _keep(splicer, episode, pattern, unwanted))
            used.add(pattern.verbs)
            if len(used) == settings.max_good:
                return
            finds.sort(key=lambda other: other is not find)  # so that the next row differs in little but its goal


async def _finds(splicer: Splicer, start: Episode, patterns: Patterns, rng: random.Random) -> list[_Find]:
    """Replay some paths with only their steps of looking around, each once, and list what those showed."""
    leaves = splicer.tree.leaves() if patterns.looking_verbs else []
    finds: dict[tuple[str | None, ...], _Find] = {}
    for end in rng.sample(leaves, min(len(leaves), _WALKS)):
        with splicer.rows.counting_drops("graft_"):
            looks = (turn for turn in as_bare_actions(start, end.turns()) if verb(turn) in patterns.looking_verbs)
            walk = await _accepted(start, list(dict.fromkeys(turn.action or "" for turn in looks)))
            kinds = set[str]()
            for name, step in shown_in(start.first, walk).items():
                if step and kind(name) not in kinds:
                    finds[(name, *(turn.action for turn in walk[:step]))] = _Find(walk[:step], name)
                if step:  # the task's own sentence may name a kind that is still to be found
                    kinds.add(kind(name))
    return rng.sample(list(finds.values()), len(finds))


async def _accepted(start: Episode, actions: Sequence[str]) -> list[Turn]:
    """Play the actions, and leave out each that is refused or ends the episode."""
    episode = start.at([])
    try:
        for action in actions:
            turn = await episode.act(action)
            if turn.done or not turn.valid:
                episode.close()
                episode = start.at(episode.turns[:-1])
    finally:
        episode.close()
    return episode.turns


def _renamings(
    pattern: Pattern, finds: Sequence[_Find], opening: Sequence[str], rng: random.Random
) -> Iterator[tuple[_Find, dict[str, str]]]:
    """For each find, replace the pattern's find, the place of that, and the last name of its last step.

    Its other names from the opening stay, so this task must have them too.
    """
    where, last = pattern.names[pattern.found_at - 1], pattern.names[-1][-1:]
    given = {name for names in pattern.names[pattern.found_at :] for name in names if not pattern.shown[name]}
    if given.difference(where, last, opening):
        return
    for find in list(finds):
        here = names_in(find.turns[-1].action or "", dict.fromkeys(opening, 0), 1)
        if len(here) != len(where):
            continue
        names = {pattern.found: find.name, **dict(zip(where, here, strict=True))}
        for name in given.intersection(last).difference(names):
            number = name.removeprefix(kind(name))
            alike = [other for other in opening if other == kind(other) + number and other not in here]
            names[name] = rng.choice(alike or [name])
        yield find, names


async def _played(episode: Episode, pattern: Pattern, names: dict[str, str]) -> Episode:
    """Play the pattern's ending after the episode's own steps."""
    shift = len(episode.turns) - pattern.found_at
    try:
        for step in range(pattern.found_at, len(pattern.turns)):
            for name in pattern.names[step]:
                if pattern.shown[name] and name not in names:
                    names[name] = _counterpart(episode, pattern, name, names, shift)
            turn = await episode.act(renamed(pattern.turns[step].action or "", names))
            if turn.done or not turn.valid:
                raise Dropped(Drop.REPLAY_FAILED)
    finally:
        episode.close()
    return episode


def _counterpart(episode: Episode, pattern: Pattern, name: str, names: dict[str, str], shift: int) -> str:
    """Find a further thing that the pattern uses. It must have come in sight at the same step, or was passed by."""
    wanted = kind(names[pattern.found] if kind(name) == kind(pattern.found) else name)
    for other, step in shown_in(episode.first, episode.turns).items():
        if step and kind(other) == wanted and other not in names.values():
            earlier = pattern.found_at - 1  # all steps before the find count as one
            if max(step - shift, earlier) == max(pattern.shown[name], earlier):
                return other
            break
    raise Dropped(Drop.REPLAY_FAILED)


async def _keep(splicer: Splicer, episode: Episode, pattern: Pattern, unwanted: set[str]) -> str:
    """Keep the episode as a row of the task that its last step solved, and return that task."""
    goal, turns = splicer.goal(splicer.alpha), episode.turns
    for task in await episode.reached_tasks():
        if task in unwanted:
            continue
        start = await Episode.start(episode.pool, task, episode.seed)
        start.close()
        path = await success(start, turns, goal)
        if path and len(path.turns) == len(turns) and all(turn.valid for turn in path.turns):
            if _wastes_a_step(pattern, path.turns, await needed_steps(start, path.turns, goal)):
                raise Dropped(Drop.WASTES_A_STEP)
            keep_relabelled(splicer, path, [True] * len(turns), "grafts", ending_from=pattern.task)
            return task
    raise Dropped(Drop.NO_NEW_TASK)


def _wastes_a_step(pattern: Pattern, turns: Sequence[Turn], needed: Sequence[bool]) -> bool:
    """A step that the goal does not need may only be a new place to look in, on the way to the next find."""
    shift, looking = len(turns) - len(pattern.turns), False
    for step in range(len(pattern.turns), pattern.found_at, -1):
        place = step + shift - 1
        looking = pattern.is_looking(step) or (looking and not needed[place])
        is_new = all(turn.action != turns[place].action for turn in turns[:place])
        if not (needed[place] or (looking and is_new)):
            return True
    return False
