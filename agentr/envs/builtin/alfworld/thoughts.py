"""What the expert says before it acts. A very small model cannot tell where it has not yet looked, but it can copy.

So the first thought lists the whole search, and later ones step through that list. Most searches end early, and
without the list few demonstrations would show the later places at all. What will be needed later is noted when seen.
"""

from agentr.chat.replies import format_reply
from agentr.envs.builtin.alfworld.expert import Expert
from agentr.envs.builtin.alfworld.game import kind_of


class Narrator:
    def __init__(self, expert: Expert) -> None:
        self._expert = expert
        self._sought = ""
        self._kinds: list[str] = []  # what is left of the list, from the kind that is being searched
        self._lamp_noted = False

    def reply(self, action: str) -> str:
        """Put a thought, where there is one, before the expert's next action."""
        expert, said = self._expert, []
        goal = expert.goal
        if goal.lamp and not self._lamp_noted and (lamps := expert.sightings(goal.target)):
            self._lamp_noted = True
            said.append(f"{goal.target} is on {lamps[0][1]}.")
        if sought := expert.sought():
            said += self._step_in_search(sought)
        elif action.startswith("take ") and goal.amount == 2 and not expert.begun():
            said += self._place_of_second()
        return format_reply(action, " ".join(said))

    def _step_in_search(self, thing: str) -> list[str]:
        kinds = list(dict.fromkeys(map(kind_of, self._expert.unsearched(thing))))
        earlier, self._kinds = self._kinds if thing == self._sought else [], kinds
        self._sought = thing
        if kinds[:1] == earlier[:1]:
            return []
        if kinds[:1] == earlier[1:2] and kinds:
            return [f"Searched {earlier[0]}, {kinds[0]} is next."]
        return [f"Search for {thing}: {', '.join(kinds)}."]

    def _place_of_second(self) -> list[str]:
        expert, thing = self._expert, self._expert.goal.object
        if others := expert.sightings(thing)[1:]:
            return [f"Another is on {others[0][1]}."]
        if places := expert.unsearched(thing):
            return ["No other here.", *self._step_in_search(thing), f"Then {places[0]}."]
        return []
