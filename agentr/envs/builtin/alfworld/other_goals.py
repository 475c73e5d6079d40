"""A game under another goal, for hindsight relabelling. Its id is `GAME#NAME`, with a name like `hot-mug-shelf`."""

from collections.abc import Iterable
from dataclasses import replace

from agentr.envs.builtin.alfworld.game import TREATMENTS, Game, Goal, State, kind_of
from agentr.envs.builtin.alfworld.generated import sentences
from agentr.envs.builtin.alfworld.rules import REFUSAL, act, is_won
from agentr.seeds import rng_for

_FORMS = {
    **{treatment.adjective: Goal("", "", treatment=treatment) for treatment in TREATMENTS.values()},
    "two": Goal("", "", amount=2),
    "lit": Goal("", "", lamp=True),
    "a": Goal("", ""),
}


def under_goal(game: Game, id: str, name: str) -> Game | None:
    """None if `name` is no goal that is still to be reached in this game."""
    form, _, rest = name.partition("-")
    thing, _, target = rest.partition("-")
    if form not in _FORMS:
        return None
    goal = _FORMS[form]._replace(object=thing, target=target)
    other = replace(game, goal=goal, sentence=rng_for("alfworld", id, name).choice(sentences(goal)))
    return other if other.wanted and other.targets and not is_won(other, other.start) else None


def reached_goals(game: Game, actions: Iterable[str]) -> list[str]:
    """Name the other goals that these actions reach. Those that take more work come first."""
    state, reached = game.start, list[str]()
    for action in actions:
        held, (state, observation) = state.held, act(game, state, action)
        if held and observation != REFUSAL and action.startswith(("put ", "move ", "use ")):
            reached += _most_exacting(game, state, kind_of(held), action.split()[-2])
    return sorted(dict.fromkeys(reached), key=lambda name: name.startswith("a-"))


def _most_exacting(game: Game, state: State, thing: str, target: str) -> list[str]:
    """A hot mug on the shelf is also a mug on the shelf, but that row would have to pass over the heating."""
    for name in (f"{form}-{thing}-{target}" for form in _FORMS):
        other = under_goal(game, "", name)
        if other and is_won(other, state):
            return [name] if other.goal != game.goal else []
    return []
