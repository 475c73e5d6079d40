"""What a player knows of an episode. It is built from the text of actions and observations alone."""

import re
from collections.abc import Iterable

from agentr.envs.builtin.alfworld.game import TREATMENTS, Wording, kind_of
from agentr.envs.builtin.alfworld.rules import REFUSAL

_NAME = re.compile(r"\b[a-z]+ \d+")
_VIEW = re.compile(r"(?:On the|The) (\S+ \d+)(?: is closed|(?: is open\. In it)?, you see (.*))\.$")


class Memory:
    def __init__(self, receptacles: Iterable[str], wording: Wording) -> None:
        self.wording = wording
        self.receptacles = list(receptacles)  # as the first observation lists them
        self.here: set[str] = set()  # those that are known to be within reach
        self.closed: set[str] = set()
        self.contents: dict[str, list[str]] = {}  # of those that were looked into, the latest last
        self.last_searched = ""  # empty once something has been taken or put down since
        self.held = ""
        self.treated: set[tuple[str, str]] = set()  # such as ("ishot", "mug 1")
        self.misfits: set[tuple[str, str]] = set()  # kinds of object, and of a receptacle that refused one

    def see(self, action: str, observation: str) -> None:
        verb, names = action.partition(" ")[0], _NAME.findall(action)
        if observation == REFUSAL:
            self._see_refusal(action, names)
            return
        if verb == "go":
            self.here = set()
        self.here.update(name for name in names if name in self.receptacles)
        if view := _VIEW.search(observation):
            self._see_receptacle(view[1], view[2])
        elif verb == "close":
            self.closed.add(names[0])
        elif verb == "take":
            self.held, self.last_searched = names[0], ""
            if self.held in self.contents.get(names[1], ()):
                self.contents[names[1]].remove(self.held)
        elif verb in ("put", "move"):
            self.held, self.last_searched = "", ""
            if names[1] in self.contents and names[0] not in self.contents[names[1]]:
                self.contents[names[1]].append(names[0])
        elif treatment := TREATMENTS.get(verb):
            self.treated.add((treatment.gives, names[0]))
            self.treated.discard((treatment.undoes, names[0]))

    def is_open(self, receptacle: str) -> bool:
        """Whether it is known that things can be taken from it and put in it now."""
        return receptacle in self.here and receptacle in self.contents and receptacle not in self.closed

    def _see_receptacle(self, receptacle: str, listed: str | None) -> None:
        if receptacle not in self.contents:
            self.last_searched = receptacle
        if listed is None:
            self.closed.add(receptacle)
            return
        self.closed.discard(receptacle)
        self.contents.pop(receptacle, None)
        self.contents[receptacle] = _NAME.findall(listed)

    def _see_refusal(self, action: str, names: list[str]) -> None:
        if not names or names[-1] not in self.receptacles:
            return
        if action == f"go to {names[-1]}":  # refused only where one already stands
            self.here.add(names[-1])
        elif self.held and action == self.wording.put(self.held, names[-1]) and self.is_open(names[-1]):
            self.misfits.add((kind_of(self.held), kind_of(names[-1])))
