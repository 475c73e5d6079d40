"""What each action does and answers, as ALFWorld's PDDL domain and grammar say when TextWorld runs them."""

import re
from collections.abc import Callable, Iterable, Sequence

from agentr.envs.builtin.alfworld.game import TREATMENTS, Fact, Game, State

REFUSAL = "Nothing happens."
Outcome = tuple[State, str] | None  # the next state and the observation, or None if the action is refused

_KNIVES = ("knife", "butterknife")
# The first of these whose facts all hold describes an object.
_ADJECTIVES = (
    ("hot and clean sliced", "isclean", "ishot", "issliced"),
    ("cool and clean sliced", "isclean", "iscool", "issliced"),
    ("clean sliced", "isclean", "issliced"),
    ("hot sliced", "ishot", "issliced"),
    ("cool sliced", "iscool", "issliced"),
    ("hot and clean", "isclean", "ishot"),
    ("cool and clean", "isclean", "iscool"),
    ("hot", "ishot"),
    ("clean", "isclean"),
    ("cold", "iscool"),
)


def opening(game: Game) -> str:
    view = _look(game, game.start)[1] if _here(game, game.start) else _middle(game.places)
    return f"-= Welcome to TextWorld, ALFRED! =-\n\n{view}\n\n{game.sentence}"


def act(game: Game, state: State, action: str) -> tuple[State, str]:
    """Return the state after `action`, and what is observed. A refused action changes nothing."""
    pattern, rule = _RULES.get(action.partition(" ")[0], (None, None))
    if pattern and rule and (found := pattern.fullmatch(action)):
        return rule(game, state, *found.groups()) or (state, REFUSAL)
    return state, REFUSAL


def is_won(game: Game, state: State) -> bool:
    goal, facts = game.goal, state.facts
    if goal.lamp:
        return state.held in game.wanted and any(
            ("istoggled", lamp) in facts and _can_switch(game, state, lamp) for lamp in game.targets
        )
    ready = [thing for thing in game.wanted if not goal.treatment or (goal.treatment.gives, thing) in facts]
    return any(
        sum(("inreceptacle", thing, target) in facts for thing in ready) >= goal.amount for target in game.targets
    )


def _go(game: Game, state: State, receptacle: str) -> Outcome:
    place = game.places.get(receptacle, state.place)
    if place == state.place:
        return None
    name = receptacle if game.wording.names_arrival else place
    return state._replace(place=place), f"You arrive at {name}. {_view(game, state, receptacle)}"


def _open(game: Game, state: State, receptacle: str) -> Outcome:
    if not _is_at(game, state, receptacle) or not _is_closed(game, state, receptacle):
        return None
    state = _changed(state, add=[("opened", receptacle)])
    return state, f"You open the {receptacle}. {_view(game, state, receptacle)}"


def _close(game: Game, state: State, receptacle: str) -> Outcome:
    if not _is_at(game, state, receptacle) or ("openable", receptacle) not in game.fixed:
        return None
    if _is_closed(game, state, receptacle):
        return None
    return _changed(state, remove=[("opened", receptacle)]), f"You close the {receptacle}."


def _take(game: Game, state: State, thing: str, receptacle: str) -> Outcome:
    inside = ("inreceptacle", thing, receptacle)
    if state.held or inside not in state.facts or ("pickupable", thing) not in game.fixed:
        return None
    if not _can_reach(game, state, receptacle):
        return None
    # An object that lies in two receptacles stays in the other one.
    gone = [inside, ("objectatlocation", thing, state.place)]
    state = _changed(state, add=[("not_inreceptacle", thing, receptacle)], remove=gone)
    return state._replace(held=thing), f"You pick up the {thing} from the {receptacle}."


def _place(game: Game, state: State, thing: str, receptacle: str) -> State | None:
    if thing != state.held or not _can_reach(game, state, receptacle):
        return None
    if ("cancontain", game.kinds.get(receptacle), game.kinds[thing]) not in game.fixed:
        return None
    placed = [("inreceptacle", thing, receptacle), ("objectatlocation", thing, state.place)]
    return _changed(state, add=placed, remove=[("not_inreceptacle", thing, receptacle)])._replace(held="")


def _put(game: Game, state: State, thing: str, receptacle: str) -> Outcome:
    if game.wording.moves or not (after := _place(game, state, thing, receptacle)):
        return None
    return after, f"You put the {thing} in/on the {receptacle}."


def _move(game: Game, state: State, thing: str, receptacle: str) -> Outcome:
    if not game.wording.moves or not (after := _place(game, state, thing, receptacle)):
        return None
    return after, f"You move the {thing} to the {receptacle}."


def _treat(game: Game, state: State, verb: str, thing: str, appliance: str) -> Outcome:
    treatment = TREATMENTS[verb]
    if thing != state.held or (treatment.needs, thing) not in game.fixed:
        return None
    if not _is_at(game, state, appliance) or game.kinds.get(appliance) != treatment.appliance:
        return None
    state = _changed(state, add=[(treatment.gives, thing)], remove=[(treatment.undoes, thing)])
    return state, f"You {verb} the {thing} using the {appliance}."


def _use(game: Game, state: State, thing: str) -> Outcome:
    if not _can_switch(game, state, thing):
        return None
    # The domain never clears `isToggled`, so nothing is ever turned off.
    return _changed(state, add=[("istoggled", thing)]), f"You turn on the {thing}."


def _slice(game: Game, state: State, thing: str, knife: str) -> Outcome:
    if knife != state.held or game.kinds[knife] not in _KNIVES:
        return None
    if ("sliceable", thing) not in game.fixed or ("objectatlocation", thing, state.place) not in state.facts:
        return None
    return _changed(state, add=[("issliced", thing)]), f"You sliced the {thing} with the {knife}."


def _examine(game: Game, state: State, name: str) -> Outcome:
    if _is_at(game, state, name):
        return state, _view(game, state, name)
    # The domain's clause for objects within reach has the type `location,`, with a comma, which nothing has.
    if name != state.held:
        return None
    return state, _description(game, state, name)


def _description(game: Game, state: State, thing: str) -> str:
    if ("isreceptacleobject", thing) in game.fixed:
        inside = [other for other in game.objects if ("inreceptacleobject", other, thing) in game.fixed]
        return f"This is a normal {thing}. In it, you see {_some(inside)}."
    for adjectives, *predicates in _ADJECTIVES:
        if all((predicate, thing) in state.facts for predicate in predicates):
            return f"This is a {adjectives} {thing}."
    if ("istoggled", thing) in state.facts:
        return f"This {thing} is on."
    if ("issliced", thing) in state.facts:
        return f"This is a sliced {thing}."
    return f"There's nothing special about {thing}."


def _look(game: Game, state: State) -> tuple[State, str]:
    if not (here := _here(game, state)):
        return state, _middle(())
    # TextWorld knows that an object is not in a receptacle only once it has been taken out of it.
    beside = [
        thing
        for thing in game.objects
        if ("objectatlocation", thing, state.place) in state.facts
        for receptacle in here
        if ("not_inreceptacle", thing, receptacle) in state.facts
    ]
    return state, f"You are facing the {_listed(here)}. Next to it, you see {_some(beside)}."


def _inventory(game: Game, state: State) -> Outcome:
    return state, f"You are carrying: a {state.held}." if state.held else "You are not carrying anything."


def _help(game: Game, state: State) -> Outcome:
    return (state, game.wording.help) if game.wording.help else None


def _view(game: Game, state: State, receptacle: str) -> str:
    if _is_closed(game, state, receptacle):
        return f"The {receptacle} is closed."
    contents = _some([thing for thing in game.objects if ("inreceptacle", thing, receptacle) in state.facts])
    if ("openable", receptacle) in game.fixed:
        return f"The {receptacle} is open. In it, you see {contents}."
    return f"On the {receptacle}, you see {contents}."


def _middle(receptacles: Iterable[str]) -> str:
    return f"You are in the middle of a room. Looking quickly around you, you see {_some(receptacles)}."


def _some(names: Iterable[str]) -> str:
    return _listed([f"a {name}" for name in names])


def _listed(items: Sequence[str]) -> str:
    if len(items) < 2:
        return items[0] if items else "nothing"
    return f"{', '.join(items[:-1])}, and {items[-1]}"


def _here(game: Game, state: State) -> list[str]:
    return [receptacle for receptacle, place in game.places.items() if place == state.place]


def _is_at(game: Game, state: State, receptacle: str) -> bool:
    return game.places.get(receptacle) == state.place


def _is_closed(game: Game, state: State, receptacle: str) -> bool:
    return ("openable", receptacle) in game.fixed and ("opened", receptacle) not in state.facts


def _can_reach(game: Game, state: State, receptacle: str) -> bool:
    return _is_at(game, state, receptacle) and not _is_closed(game, state, receptacle)


def _can_switch(game: Game, state: State, thing: str) -> bool:
    return ("toggleable", thing) in game.fixed and any(
        ("inreceptacle", thing, receptacle) in state.facts for receptacle in _here(game, state)
    )


def _changed(state: State, add: Iterable[Fact] = (), remove: Iterable[Fact] = ()) -> State:
    return state._replace(facts=state.facts.difference(remove).union(add))


def _command(form: str) -> re.Pattern[str]:
    return re.compile(form.replace("NAME", r"(\S+ \S+)"))


# By an action's first word.
_RULES: dict[str, tuple[re.Pattern[str], Callable[..., Outcome]]] = {
    "go": (_command("go to NAME"), _go),
    "open": (_command("open NAME"), _open),
    "close": (_command("close NAME"), _close),
    "take": (_command("take NAME from NAME"), _take),
    "put": (_command("put NAME in/on NAME"), _put),
    "move": (_command("move NAME to NAME"), _move),
    "use": (_command("use NAME"), _use),
    "slice": (_command("slice NAME with NAME"), _slice),
    "examine": (_command("examine NAME"), _examine),
    "look": (_command("look"), _look),
    "inventory": (_command("inventory"), _inventory),
    "help": (_command("help"), _help),
    **{verb: (_command(f"({verb}) NAME with NAME"), _treat) for verb in TREATMENTS},
}
