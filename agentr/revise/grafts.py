"""Grafts: new successes that take no model request, for an environment that offers `reached_tasks()`.

A walk through a task's places, in the order that successes favour, is joined to the ending of another task's success,
with the names of what the walk showed. If every move is accepted, the environment says which task that solved. Such
rows teach a model to search and to read its goal, where its own successes only repeat its habits.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice

from agentr.chat.turns import Turn
from agentr.envs.episode import Episode
from agentr.revise.drops import Drop, Dropped
from agentr.revise.patterns import Ending, Move, Patterns, Shown, given_in, kind, renamed, shown_in
from agentr.revise.relabelling import as_bare_actions, held_out_tasks, keep_relabelled, needed_steps, started, success
from agentr.revise.splicer import Splicer
from agentr.seeds import rng_for
from agentr.trajectory import Trajectory

_LONGEST_WALK = 18
_TRIES_OF_AN_ENDING = 12


async def add_grafts(splicer: Splicer, start: Episode, patterns: Patterns) -> None:
    """Keep up to `splice.max_good` of them, each with another ending, out of `splice.max_candidates` tries."""
    settings, rng, goal = splicer.settings, rng_for(splicer.seed, "grafts"), splicer.goal(splicer.alpha)
    if not (settings.max_good and patterns.endings):
        return
    walk: list[Turn] = []
    with splicer.rows.counting_drops("graft_"):
        if not start.pool.repeatable:
            raise Dropped(Drop.NOT_REPEATABLE)
        as_bare_actions(start, splicer.tree.nodes[-1].turns())  # it refuses an actor that thinks
        walk = await _walk(start, patterns.looks(shown_in(start.first)))
    shown = shown_in(start.first, walk)
    if not (things := _drawn_things(shown, rng)):
        return
    unwanted = await held_out_tasks(start) | {start.task}
    settled = set[tuple[str, ...] | str]()  # the tasks whose ending gave a row, and the verbs that waste a step
    unfit = set[tuple[tuple[str, ...], str]]()  # verbs with a thing that was refused, whatever the target

    def tries_of(ending: Ending) -> Iterator[tuple[Ending, str, dict[str, str]]]:
        for thing in list(things):
            for names in _renamings(ending, thing, shown, rng):
                if settled & {ending.task, ending.verbs} or (ending.verbs, thing) in unfit:
                    break
                yield ending, thing, names

    tries = (each for ending in patterns.drawn_endings(rng) for each in islice(tries_of(ending), _TRIES_OF_AN_ENDING))
    for ending, thing, names in islice(tries, settings.max_candidates):
        with splicer.rows.counting_drops("graft_"):
            graft = _Graft(start, walk, shown)
            if refused := await graft.play(ending, names):
                if not set(ending.target) & set(refused.given):
                    unfit.add((ending.verbs, thing))
                raise Dropped(Drop.REPLAY_FAILED)
            if len(graft.episode.turns) > (start.pool.traits.max_turns or math.inf):
                raise Dropped(Drop.TOO_MANY_TURNS)
            other, path = await _solved(graft.episode, unwanted, goal)
            needed = await needed_steps(other, path.turns, goal)
            loss = [turn.valid for turn in path.turns]
            if any(loss[place] and not needed[place] for place in range(len(loss)) if place not in graft.looking):
                settled.add(ending.verbs)
                raise Dropped(Drop.WASTES_A_STEP)
            keep_relabelled(splicer, path, loss, "grafts", ending_from=ending.task)
            unwanted.add(path.task.id)
            settled.add(ending.task)
            if splicer.rows.counts["grafts"] >= settings.max_good:
                return
            things.reverse()  # long and short searches by turns, or a second thing would always be seen first
    if next(tries, None):
        splicer.rows.dropped[f"graft_{Drop.OVER_CAP}"] += 1


async def _look(episode: Episode, actions: Sequence[str]) -> Episode:
    """Look at one place. Take back an action that is refused, ends the episode, or only shows again what is in sight.

    A refusal of the first action stays if another works, since it is the reason for that one.
    """
    kept = episode.turns[:]
    for number, action in enumerate(actions):
        in_sight = shown_in(kept[-1].observation if kept else "")
        turn = await episode.act(action)
        if turn.valid and not turn.done and shown_in(turn.observation).keys() - in_sight.keys():
            kept = episode.turns[:]
        elif number or turn.valid or turn.done:
            episode = _back_to(episode, episode.turns[:-1])
    return episode if len(episode.turns) == len(kept) else _back_to(episode, kept)


def _back_to(episode: Episode, turns: Sequence[Turn]) -> Episode:
    episode.close()
    return episode.at(turns)


async def _walk(start: Episode, places: Sequence[Sequence[str]]) -> list[Turn]:
    episode = start.at([])
    try:
        for actions in places[: 2 * _LONGEST_WALK]:
            if len(episode.turns) < _LONGEST_WALK:
                episode = await _look(episode, actions)
    finally:
        episode.close()
    return episode.turns


def _drawn_things(shown: Shown, rng: random.Random) -> list[str]:
    """Shuffle the first thing of each kind. Most lie in the first places, but it is a long search that goes wrong.

    So a step's things share one chance of coming early, which grows with the step.
    """
    things = {kind(name): name for name in reversed(shown) if shown[name]}.values()
    at_step = Counter(shown[thing] for thing in things)
    return sorted(things, key=lambda thing: rng.expovariate(shown[thing] / at_step[shown[thing]]))


def _renamings(ending: Ending, thing: str, shown: Shown, rng: random.Random) -> Iterator[dict[str, str]]:
    """Put the thing's kind in the place of the ending's first, and each name in turn in the place of its target.

    Its other names stay, so the walk must have shown them.
    """
    first, target = ending.moves[0].thing, ending.target
    kept = {name for move in ending.moves for name in move.given if name not in (*move.place, *target)}
    if not all(shown.get(name) == 0 for name in kept):
        return
    names: dict[str, str] = {}
    for used in (move.thing for move in ending.moves if move.thing):
        wanted = kind(thing if kind(used) == kind(first) else used)
        free = (name for name in shown if shown[name] and kind(name) == wanted and name not in names.values())
        names[used] = next(free, "")
    if not all(names.values()):
        return
    if not target:
        yield names
    for name in target:
        number = name.removeprefix(kind(name))
        alike = [other for other in shown if not shown[other] and other == kind(other) + number]
        yield from (names | {name: other} for other in rng.sample(alike, len(alike)))


class _Graft:
    """One try. It follows the walk whenever the ending needs a thing that has not come in sight."""

    def __init__(self, start: Episode, walk: Sequence[Turn], shown: Shown) -> None:
        self.episode = start
        self.looking: set[int] = set()  # the places of the turns that search, and so need not be needed
        self._walk = walk
        self._shown = shown
        self._walked = 0

    async def play(self, ending: Ending, names: dict[str, str]) -> Move | None:
        """Return the move that was refused, or that ended the episode, if one did."""
        self._walked = self._shown[names[ending.moves[0].thing]]
        self.episode = self.episode.at(self._walk[: self._walked])
        self.looking.update(range(self._walked))
        try:
            for number, move in enumerate(ending.moves):
                there = {}
                if move.thing:
                    step = self._shown[names[move.thing]]
                    place = self._place_of(self._walk[step - 1])
                    there = dict(zip(move.place, place, strict=False))
                    if number:
                        await self._come_to(step, place)
                turn = await self.episode.act(renamed(move.action, names | there))
                if turn.done or not turn.valid:
                    return move
        finally:
            self.episode.close()
        return None

    async def _come_to(self, step: int, place: Sequence[str]) -> None:
        """Walk on to a step, or take those again that led to its place."""
        if step <= self._walked:
            again = [turn.action or "" for turn in self._walk[:step] if self._place_of(turn) == place]
            self.episode = await _look(self.episode, again)
            return
        before = len(self.episode.turns)
        for _, turns in groupby(self._walk[self._walked : step], self._place_of):
            actions = [turn.action or "" for turn in turns]
            if actions[0] not in (turn.action for turn in self.episode.turns):
                self.episode = await _look(self.episode, actions)
        self.looking.update(range(before, len(self.episode.turns)))
        self._walked = step

    def _place_of(self, turn: Turn) -> list[str]:
        return given_in(turn.action, self._shown)


async def _solved(episode: Episode, unwanted: set[str], goal: float) -> tuple[Episode, Trajectory]:
    """Play an episode again as the task that its last step solved. Return that task's start too."""
    for task in await episode.reached_tasks():
        if task not in unwanted:
            start = await started(episode, task)
            path = await success(start, episode.turns, goal)
            if path and [turn.valid for turn in path.turns] == [turn.valid for turn in episode.turns]:
                return start, path
    raise Dropped(Drop.NO_NEW_TASK)
