"""More training games, each made from one real training game and a seed.

A generated game keeps the real one's type of goal and its kinds of objects. The rest is drawn anew, so that a model
cannot learn a room by heart: which kinds of receptacle there are and how many, the numbers of their places, which share
a place, how many objects there are and where they lie, and the goal's object, target and wording.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from agentr.envs.builtin.alfworld.expert import expert_after, play_on
from agentr.envs.builtin.alfworld.game import TREATMENTS, Fact, Game, Goal, State, kind_of
from agentr.envs.builtin.alfworld.habits import Habits
from agentr.envs.builtin.alfworld.rules import is_won

_ATTEMPTS = 50
_DROPPED = 0.12  # the chance that a kind of receptacle is left out
_BORROWED = 0.35  # the chance that a kind which only the second room has is added
_ODD_PLACE = 0.003  # added to the chance of every receptacle that fits, so that some searches go past the usual ones
_SHARED = 0.05  # the chance that a receptacle shares the place of the one listed before it
_APPLIANCES = {treatment.appliance for treatment in TREATMENTS.values()}
_PROPERTIES = (
    *("openable", "pickupable", "toggleable", "sliceable", "isreceptacleobject"),
    *(treatment.needs for treatment in TREATMENTS.values()),
)


def generate(base: Game, other: Game, habits: Habits, rng: random.Random, max_turns: int) -> Game | None:
    """Vary `base`, with furniture from `other`, until the expert wins within `max_turns`. None if it never does."""
    for _ in range(_ATTEMPTS):
        room = _room(base, other, habits, rng)
        if not (goal := _goal(room, habits, rng)):
            continue
        game = replace(room, goal=goal, sentence=rng.choice(sentences(goal)))
        plan = play_on(game, game.start, expert_after(game, habits))
        if not is_won(game, game.start) and plan and len(plan) <= max_turns:
            return game
    return None


def _room(base: Game, other: Game, habits: Habits, rng: random.Random) -> Game:
    """Draw the receptacles and objects. Each has the properties of a real one of its kind, its model."""
    receptacles = _receptacles(base, other, rng)
    places, middle = _places(list(receptacles), rng)
    objects, facts = {}, set[Fact]()
    for kind, models in _by_kind(base.objects).items():
        pairs = [(kind, kind_of(receptacle)) for receptacle in places]
        chances = [habits.chance(*pair) + _ODD_PLACE * (pair in habits.fits) for pair in pairs]
        portable = ("pickupable", models[0]) in base.fixed
        if not any(chances) or not (portable or _lies_somewhere(base, models[0])):
            continue
        for thing in _numbered(kind, rng.choice((len(models), rng.randint(1, 3))) if portable else len(models)):
            (receptacle,) = rng.choices(list(places), chances)
            objects[thing] = (base, models[0])
            facts |= {("inreceptacle", thing, receptacle), ("objectatlocation", thing, places[receptacle])}
    models_of = receptacles | objects
    fixed: set[Fact] = {("cancontain", receptacle, thing) for thing, receptacle in habits.fits}
    for name, (game, model) in models_of.items():
        fixed |= {(predicate, name) for predicate in _PROPERTIES if (predicate, model) in game.fixed}
    return replace(
        base,
        places=places,
        objects=tuple(objects),
        kinds={name: kind_of(name) for name in models_of},
        fixed=frozenset(fixed),
        start=State(middle, "", frozenset(facts)),
    )


def _receptacles(base: Game, other: Game, rng: random.Random) -> dict[str, tuple[Game, str]]:
    own, borrowed = _by_kind(base.places), _by_kind(other.places)
    receptacles: dict[str, tuple[Game, str]] = {}
    for kind in sorted(own | borrowed):
        game, models = (base, own[kind]) if kind in own else (other, borrowed[kind])
        kept = 1.0 if kind in _APPLIANCES else 1 - _DROPPED if kind in own else _BORROWED
        if rng.random() < kept:
            count = rng.choice((len(models), len(borrowed.get(kind, models))))
            if count > 1:
                count = rng.randint((count + 1) // 2, count + 2)
            receptacles |= {name: (game, rng.choice(models)) for name in _numbered(kind, count)}
    return receptacles


def _places(receptacles: Sequence[str], rng: random.Random) -> tuple[dict[str, str], str]:
    """Give each receptacle a place, and return one more for the player."""
    free = [f"loc {number}" for number in range(1, len(receptacles) * 3 // 2 + 3)]
    rng.shuffle(free)
    places, place = {}, free.pop()
    for receptacle in receptacles:
        if rng.random() >= _SHARED:
            place = free.pop()
        places[receptacle] = place
    return places, free.pop()


def _goal(room: Game, habits: Habits, rng: random.Random) -> Goal | None:
    """Draw an object and a target for the room's type of goal. Targets are as common as in the real goals."""
    goal = room.goal
    needs = goal.treatment.needs if goal.treatment else "pickupable"
    counts = Counter(kind_of(thing) for thing in room.objects if (needs, thing) in room.fixed)
    if not (things := [kind for kind, count in counts.items() if count >= goal.amount]):
        return None
    thing = rng.choice(things)
    if goal.lamp:
        return goal._replace(object=thing)
    targets = [kind for kind in _by_kind(room.places) if (thing, kind) in habits.fits]
    if not goal.treatment:
        holders = {kind_of(fact[2]) for fact in room.start.facts if kind_of(fact[1]) == thing}
        targets = [kind for kind in targets if kind not in holders]
    if not targets:
        return None
    (target,) = rng.choices(targets, [habits.targets[kind] + 1 for kind in targets])
    return goal._replace(object=thing, target=target)


def sentences(goal: Goal) -> list[str]:
    """List ALFWorld's two wordings of a goal."""
    return [f"Your task is to: {request}." for request in _requests(goal)]


def _requests(goal: Goal) -> tuple[str, str]:
    thing, target = goal.object, goal.target
    if goal.lamp:
        return f"look at {thing} under the {target}", f"examine the {thing} with the {target}"
    if goal.treatment:
        verb, adjective = goal.treatment.verb, goal.treatment.adjective
        return f"put a {adjective} {thing} in {target}", f"{verb} some {thing} and put it in {target}"
    if goal.amount == 2:
        return f"put two {thing} in {target}", f"find two {thing} and put them in {target}"
    return f"put a {thing} in {target}", f"put some {thing} on {target}"


def _lies_somewhere(game: Game, thing: str) -> bool:
    return any(("inreceptacle", thing, receptacle) in game.start.facts for receptacle in game.places)


def _by_kind(names: Sequence[str] | Mapping[str, str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[kind_of(name)].append(name)
    return dict(groups)


def _numbered(kind: str, count: int) -> list[str]:
    return [f"{kind} {number}" for number in range(count, 0, -1)]
