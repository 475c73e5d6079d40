"""An expert that says what it does, and spends a few more turns so that it need remember nothing.

A very small model cannot tell where it has not yet looked, but it can copy. So the first thought lists the whole
search, in one order for all objects, and later thoughts step through that list. Where the plain expert would recall
a lamp or a second object, this one looks again.
"""

from agentr.chat.replies import format_reply
from agentr.envs.builtin.alfworld.expert import Expert
from agentr.envs.builtin.alfworld.game import kind_of, number_of

_NUMEROUS = ("cabinet", "drawer")  # a room may have too many to open both kinds, so the object decides which is first


class Thinker(Expert):
    _listed = ""  # the kind of object that its latest list is for
    _kinds: tuple[str, ...] = ()  # what is left of that list, from the kind that is being searched
    _held = ""  # when it last spoke

    def see(self, action: str, observation: str) -> None:
        memory, was_empty_handed = self.memory, not self.memory.held
        super().see(action, observation)
        if was_empty_handed and memory.held and kind_of(memory.held) == self._goal.object:
            if self._goal.lamp:
                memory.contents.clear()
            else:
                memory.contents.pop(action.partition(" from ")[2], None)

    def say(self, action: str) -> str:
        thought = self._thought()
        self._held = self.memory.held
        return format_reply(action, thought)

    def _thought(self) -> str:
        goal, held = self._goal, self.memory.held
        if sought := self._sought():
            return self._step_in_search(sought)
        if held == self._held or not held or goal.lamp or kind_of(held) != goal.object:
            return ""
        if (treatment := goal.treatment) and (treatment.gives, held) not in self.memory.treated:
            return f"Now {treatment.verb} it with {treatment.appliance}."
        return f"Now put it in {goal.target}."

    def _step_in_search(self, thing: str) -> str:
        places, earlier = self._unsearched(thing), self._kinds if thing == self._listed else ()
        kinds = tuple(dict.fromkeys(map(kind_of, places)))
        self._listed, self._kinds = thing, kinds
        if kinds[:1] == earlier[:1]:
            return f"Another {thing} may be on {places[0]}." if self._held and not self.memory.held else ""
        if kinds[:1] == earlier[1:2]:
            return f"Searched {earlier[0]}, {kinds[0]} is next."
        worth_it = [kind for kind in kinds if not self._would_be_done(kind)]
        return f"Search for {thing}: {', '.join(worth_it or kinds)}."

    def _search_order(self, thing: str, receptacle: str) -> tuple[object, ...]:
        kind, habits = kind_of(receptacle), self._habits
        tier = habits.tier(thing, kind) if kind in _NUMEROUS else -1
        return self._would_be_done(kind), tier, habits.rank(kind), -number_of(receptacle)
