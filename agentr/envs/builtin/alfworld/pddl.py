"""From a game's PDDL problem and grammar to a `Game`. What our rules cannot play raises `ValueError`."""

import json
import re
from collections import Counter
from collections.abc import Iterable

from agentr.envs.builtin.alfworld.game import TREATMENTS, Fact, Game, Goal, State, Wording

_ATOM = re.compile(r"\(([^()]*)\)")
_COMMENT = re.compile(r";.*")
_STRING = r'("(?:[^"\\]|\\.)*")'
_PUT_TEMPLATE = re.compile(r'action PutObject\s*\{\s*template\s*::\s*"([^"]*)"')
_MOVES = {
    ("put {o} in/on {r}", "You put the {o.name} in/on the {r.name}."): False,
    ("move {o} to {r}", "You move the {o.name} to the {r.name}."): True,
}
_NAMES_ARRIVAL = {
    "You arrive at {lend.name}. #examineReceptacle.feedback#": False,
    "You arrive at {r.name}. #examineReceptacle.feedback#": True,
}
_CHANGING = {"inreceptacle", "objectatlocation", "opened", "isclean", "ishot", "iscool", "istoggled", "issliced"}
_PAIRS = {"atlocation", "receptacleatlocation", "objectatlocation", "inreceptacle", "objecttype", "receptacletype"}
_PLACING = {"objecttype", "receptacletype", "inreceptacle"}
_LIGHTING = {"objecttype", "toggleable", "istoggled", "receptacleatlocation", "atlocation", "inreceptacle", "holds"}


def read_wording(grammar: str) -> Wording:
    template = _PUT_TEMPLATE.search(grammar)
    put = (template[1] if template else "", grammar_text(grammar, "PutObject.feedback"))
    arrival = grammar_text(grammar, "GotoLocation.feedback")
    if put not in _MOVES or arrival not in _NAMES_ARRIVAL:
        raise ValueError("its grammar words `go to` or `put` in a way that no known release of ALFWorld does")
    return Wording(_MOVES[put], _NAMES_ARRIVAL[arrival], grammar_text(grammar, "help.feedback"))


def grammar_text(grammar: str, symbol: str) -> str:
    """Return what a symbol of the grammar stands for, or nothing if there is no such symbol."""
    found = re.search(rf'"{re.escape(symbol)}"\s*:\s*\[\s*\{{\s*"rhs"\s*:\s*{_STRING}', grammar)
    return str(json.loads(found[1], strict=False)) if found else ""


def read_game(problem: str, sentence: str, wording: Wording) -> Game:
    init, _, goal = _COMMENT.sub("", problem).lower().partition("(:init")[2].partition("(:goal")
    atoms = {atom for atom in _atoms(init) if atom[0] not in ("distance", "total-cost")}
    if not atoms or not goal:
        raise ValueError("its PDDL problem lacks (:init ...) or (:goal ...)")
    names = _names({id for atom in atoms for id in atom[1:]})
    facts = {(atom[0], *map(names.__getitem__, atom[1:])) for atom in atoms}
    if any(len(fact) != 3 for fact in facts if fact[0] in _PAIRS):
        raise ValueError("its PDDL problem has a fact with the wrong number of arguments")

    def pairs(predicate: str) -> dict[str, str]:
        values = {fact[1]: fact[2] for fact in facts if fact[0] == predicate}
        return {name: values[name] for name in names.values() if name in values}

    objects, places, start = pairs("objecttype"), pairs("receptacleatlocation"), list(pairs("atlocation").values())
    if len(start) != 1 or not places:
        raise ValueError("its PDDL problem must place one agent and some receptacles")
    if not all(" " in name for name in (*objects, *places)):
        raise ValueError("its PDDL problem has an object or a receptacle without ALFRED's kind of id")
    if any(fact[1] not in objects for fact in facts if fact[0] in ("pickupable", "inreceptacle")):
        raise ValueError("its PDDL problem has an object without a type")
    changing = frozenset(fact for fact in facts if fact[0] in _CHANGING)
    return Game(
        sentence=sentence,
        goal=_goal(_atoms(goal.partition("(:metric")[0])),
        wording=wording,
        places=places,
        objects=tuple(objects),
        kinds=objects | pairs("receptacletype"),
        fixed=frozenset(fact for fact in facts - changing if fact[0] not in _PAIRS),
        start=State(start[0], "", changing),
    )


def _atoms(text: str) -> list[Fact]:
    atoms = (tuple(inside.split()) for inside in _ATOM.findall(text))
    return [atom for atom in atoms if atom and not atom[0].startswith("?")]


def _names(ids: Iterable[str]) -> dict[str, str]:
    """Name ids as ALFWorld does: in sorted order, each kind counts down to 1. A type is named by its kind."""
    names, numbered = {}, Counter[str]()
    for id in sorted(ids, reverse=True):
        kind, bar, _ = id.partition("_bar_")
        if not bar:
            names[id] = id.removesuffix("type")
            continue
        if "basin" in id:
            kind += "basin"
        numbered[kind] += 1
        names[id] = f"{kind} {numbered[kind]}"
    return dict(reversed(names.items()))


def _goal(atoms: list[Fact]) -> Goal:
    predicates = {atom[0] for atom in atoms}

    def kinds(predicate: str) -> list[str]:
        return list(dict.fromkeys(atom[-1].removesuffix("type") for atom in atoms if atom[0] == predicate))

    match kinds("objecttype"), kinds("receptacletype"):
        case [lamp, thing], [] if predicates == _LIGHTING:
            return Goal(thing, lamp, lamp=True)
        case [thing], [target] if predicates == _PLACING:
            return Goal(thing, target)
        case [thing], [target] if predicates == _PLACING | {"="}:
            return Goal(thing, target, amount=2)
        case [thing], [target]:
            for treatment in TREATMENTS.values():
                if predicates == _PLACING | {treatment.needs, treatment.gives}:
                    return Goal(thing, target, treatment=treatment)
    raise ValueError("its goal is of none of ALFWorld's six types")
