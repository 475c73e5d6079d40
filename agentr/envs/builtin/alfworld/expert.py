"""A player that knows the goal, what it has seen, and where things usually are. It never reads the state.

It is meant to be copied by a very small model, so its rules are few:

- It puts down anything that the goal does not need, takes the first such object that it has seen, treats it, and
  carries it to receptacle number 1 of the target's kind.
- It searches the kinds of receptacle in one order that is the same for all objects, and leaves for last those where
  such an object has never lain. It never looks into one twice while it searches.
- Within a kind it counts down. So it copies the first number from the room's description, and 1 tells it to stop.
- Two receptacles may share a place, which shows only when going to the second is refused. It then examines that one.
"""

from collections.abc import Callable, Iterable

from agentr.envs.builtin.alfworld.game import Game, Goal, State, kind_of, number_of
from agentr.envs.builtin.alfworld.habits import Habits, Tier
from agentr.envs.builtin.alfworld.memory import Memory
from agentr.envs.builtin.alfworld.rules import act, is_won

_MAX_STEPS = 400  # enough to search the largest room twice


class Expert:
    def __init__(self, goal: Goal, habits: Habits, memory: Memory) -> None:
        self.memory = memory
        self.goal = goal
        self._habits = habits

    def sensible_actions(self) -> list[str]:
        """List the actions that bring the goal closer, as far as can be known. Its own choice is the first."""
        goal, memory = self.goal, self.memory
        held = memory.held
        if sought := self.sought():
            return list(map(self._approach, self.unsearched(sought)))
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
        return self._put_in(self.begun() or self._of_kind(goal.target))

    def sought(self) -> str:
        """Name the kind of object that must now be searched for, if any."""
        goal, held = self.goal, self.memory.held
        if not held:
            return "" if self._fetch() else goal.object
        return goal.target if goal.lamp and kind_of(held) == goal.object and not self._light() else ""

    def _fetch(self) -> list[str]:
        memory = self.memory
        delivered = [thing for target in self.begun() for thing in memory.contents[target]]
        return [
            f"take {thing} from {receptacle}" if memory.is_open(receptacle) else self._approach(receptacle)
            for thing, receptacle in self.sightings(self.goal.object)
            if thing not in delivered
        ]

    def _light(self) -> list[str]:
        return [
            f"use {lamp}" if receptacle in self.memory.here else f"go to {receptacle}"
            for lamp, receptacle in self.sightings(self.goal.target)
        ]

    def _put_in(self, receptacles: Iterable[str]) -> list[str]:
        memory = self.memory
        return [
            memory.wording.put(memory.held, receptacle) if memory.is_open(receptacle) else self._approach(receptacle)
            for receptacle in receptacles
            if (kind_of(memory.held), kind_of(receptacle)) not in memory.misfits
        ]

    def unsearched(self, thing: str) -> list[str]:
        """List the receptacles that are still to be looked into, in the order for this kind of object."""
        goal, memory, habits = self.goal, self.memory, self._habits
        last = memory.last_searched

        def order(receptacle: str) -> tuple[object, ...]:
            kind, number = kind_of(receptacle), number_of(receptacle)
            tier = habits.tier(thing, kind)
            if kind == goal.target and not goal.treatment:  # a game does not start with its work done
                tier = Tier.UNLIKELY
            at_hand = receptacle in memory.here and tier < Tier.UNLIKELY
            goes_on = kind == kind_of(last)
            return not at_hand, tier, not goes_on, habits.rank(kind), goes_on and number > number_of(last), -number

        return sorted((receptacle for receptacle in memory.receptacles if receptacle not in memory.contents), key=order)

    def _approach(self, receptacle: str) -> str:
        """Return the next step towards having a receptacle open and within reach."""
        if receptacle not in self.memory.here:
            return f"go to {receptacle}"
        return f"open {receptacle}" if receptacle in self.memory.closed else f"examine {receptacle}"

    def sightings(self, kind: str) -> list[tuple[str, str]]:
        """List the objects of a kind with their receptacles: those within reach, then those that were seen last."""
        memory = self.memory
        latest_first = reversed(memory.contents)
        receptacles = sorted(latest_first, key=lambda receptacle: receptacle not in memory.here)
        return [(thing, place) for place in receptacles for thing in memory.contents[place] if kind_of(thing) == kind]

    def begun(self) -> list[str]:
        """List the receptacle that holds the first of two objects, if one is known to."""
        goal, memory = self.goal, self.memory
        if goal.amount == 1:
            return []
        holders = {place for thing, place in self.sightings(goal.object) if thing != memory.held}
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


def expert_after(game: Game, habits: Habits, steps: Iterable[tuple[str, str]] = ()) -> Expert:
    """Make an expert who has read the first observation, and then these actions and observations."""
    memory = Memory(game.places, game.wording)
    for action, observation in steps:
        memory.see(action, observation)
    return Expert(game.goal, habits, memory)


def play_on(game: Game, state: State, expert: Expert, say: Callable[[str], str] = str) -> list[str] | None:
    """List what the expert says for each action from `state` to the goal, or return None if it does not get there."""
    plan: list[str] = []
    while not is_won(game, state):
        actions = expert.sensible_actions()
        if not actions or len(plan) == _MAX_STEPS:
            return None
        plan.append(say(actions[0]))
        state, observation = act(game, state, actions[0])
        expert.memory.see(actions[0], observation)
    return plan
