"""A player that knows the goal, what it has seen, and where things usually are. It never reads the state.

It is meant to be copied by a very small model, so its rules are few:

- It puts down anything that the goal does not need, takes the first such object that it has seen, treats it, and
  carries it to receptacle number 1 of the target's kind.
- It searches the kinds of receptacle in one order that is the same for all objects, and leaves for last those where
  such an object has never lain. It never looks into one twice while it searches.
- Within a kind it counts down. So it copies the first number from the room's description, and 1 tells it to stop.
- Two receptacles may share a place, which shows only when going to the second is refused. It then examines that one.
"""

from collections.abc import Iterable
from functools import partial

from agentr.envs.builtin.alfworld.game import Game, Goal, State, kind_of, number_of
from agentr.envs.builtin.alfworld.habits import Habits, Tier
from agentr.envs.builtin.alfworld.memory import Memory
from agentr.envs.builtin.alfworld.rules import act, is_won

_MAX_STEPS = 400  # enough to search the largest room twice


class Expert:
    def __init__(self, goal: Goal, habits: Habits, memory: Memory) -> None:
        self.memory = memory
        self._goal = goal
        self._habits = habits

    def see(self, action: str, observation: str) -> None:
        self.memory.see(action, observation)

    def say(self, action: str) -> str:
        """Word the action that it is about to take."""
        return action

    def sensible_actions(self) -> list[str]:
        """List the actions that bring the goal closer, as far as can be known. Its own choice is the first."""
        goal, memory = self._goal, self.memory
        held = memory.held
        if sought := self._sought():
            return list(map(self._approach, self._unsearched(sought)))
        if not held:
            return self._fetch()
        if kind_of(held) != goal.object:
            return self._put_in(self._places_for(held))
        if goal.lamp:
            return self._light()
        if (treatment := goal.treatment) and (treatment.gives, held) not in memory.treated:
            return [
                f"{treatment.verb} {held} with {appliance}" if appliance in memory.here else f"go to {appliance}"
                for appliance in self._of_kind(treatment.appliance)
            ]
        return self._put_in(self._begun() or self._of_kind(goal.target))

    def _sought(self) -> str:
        """Name the kind of object that must now be searched for, if any."""
        goal, held = self._goal, self.memory.held
        if not held:
            return "" if self._fetch() else goal.object
        return goal.target if goal.lamp and kind_of(held) == goal.object and not self._light() else ""

    def _fetch(self) -> list[str]:
        memory = self.memory
        delivered = [thing for target in self._begun() for thing in memory.contents[target]]
        return [
            f"take {thing} from {receptacle}" if memory.is_open(receptacle) else self._approach(receptacle)
            for thing, receptacle in self._sightings(self._goal.object)
            if thing not in delivered
        ]

    def _light(self) -> list[str]:
        return [
            f"use {lamp}" if receptacle in self.memory.here else f"go to {receptacle}"
            for lamp, receptacle in self._sightings(self._goal.target)
        ]

    def _put_in(self, receptacles: Iterable[str]) -> list[str]:
        memory = self.memory
        return [
            memory.wording.put(memory.held, receptacle) if memory.is_open(receptacle) else self._approach(receptacle)
            for receptacle in receptacles
            if (kind_of(memory.held), kind_of(receptacle)) not in memory.misfits
        ]

    def _unsearched(self, thing: str) -> list[str]:
        left = (receptacle for receptacle in self.memory.receptacles if receptacle not in self.memory.contents)
        return sorted(left, key=partial(self._search_order, thing))

    def _search_order(self, thing: str, receptacle: str) -> tuple[object, ...]:
        habits, last = self._habits, self.memory.last_searched
        kind, number = kind_of(receptacle), number_of(receptacle)
        tier = Tier.UNLIKELY if self._would_be_done(kind) else habits.tier(thing, kind)
        at_hand = receptacle in self.memory.here and tier < Tier.UNLIKELY
        goes_on = kind == kind_of(last)
        return not at_hand, tier, not goes_on, habits.rank(kind), goes_on and number > number_of(last), -number

    def _would_be_done(self, kind: str) -> bool:
        """Whether the object would need no moving from such a receptacle. No game starts with its work done."""
        return kind == self._goal.target and not self._goal.treatment

    def _approach(self, receptacle: str) -> str:
        """Return the next step towards having a receptacle open and within reach."""
        if receptacle not in self.memory.here:
            return f"go to {receptacle}"
        return f"open {receptacle}" if receptacle in self.memory.closed else f"examine {receptacle}"

    def _sightings(self, kind: str) -> list[tuple[str, str]]:
        """List the objects of a kind with their receptacles: those within reach, then those that were seen last."""
        memory = self.memory
        latest_first = reversed(memory.contents)
        receptacles = sorted(latest_first, key=lambda receptacle: receptacle not in memory.here)
        return [(thing, place) for place in receptacles for thing in memory.contents[place] if kind_of(thing) == kind]

    def _begun(self) -> list[str]:
        """List the receptacle that holds the first of two objects, if one is known to."""
        goal, memory = self._goal, self.memory
        if goal.amount == 1:
            return []
        holders = {place for thing, place in self._sightings(goal.object) if thing != memory.held}
        return sorted((place for place in holders if kind_of(place) == goal.target), key=number_of)[:1]

    def _of_kind(self, kind: str) -> list[str]:
        receptacles = (receptacle for receptacle in self.memory.receptacles if kind_of(receptacle) == kind)
        return sorted(receptacles, key=lambda receptacle: (receptacle not in self.memory.here, number_of(receptacle)))

    def _places_for(self, thing: str) -> list[str]:
        """List where to be rid of an object, the nearest first."""
        memory, habits = self.memory, self._habits

        def order(receptacle: str) -> tuple[object, ...]:
            kind = kind_of(receptacle)
            fits = (kind_of(thing), kind) in habits.fits
            return not fits, receptacle not in memory.here, habits.rank(kind), number_of(receptacle)

        return sorted(memory.receptacles, key=order)


def expert_after(
    game: Game, habits: Habits, steps: Iterable[tuple[str, str]] = (), kind: type[Expert] = Expert
) -> Expert:
    """Make an expert who has read the first observation, and then these actions and observations."""
    expert = kind(game.goal, habits, Memory(game.places, game.wording))
    for action, observation in steps:
        expert.see(action, observation)
    return expert


def play_on(game: Game, state: State, expert: Expert) -> list[str] | None:
    """List the expert's replies from `state` to the goal, or return None if it does not get there."""
    plan: list[str] = []
    while not is_won(game, state):
        actions = expert.sensible_actions()
        if not actions or len(plan) == _MAX_STEPS:
            return None
        plan.append(expert.say(actions[0]))
        state, observation = act(game, state, actions[0])
        expert.see(actions[0], observation)
    return plan
