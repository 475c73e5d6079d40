"""The ALFWorld environment: find an object in a room, perhaps clean, heat or cool it, and put it somewhere.

The actions are `go to R`, `open R`, `close R`, `take O from R`, `put O in/on R`, `clean O with R` (also `heat` and
`cool`), `use O`, `slice O with O`, `examine R`, `examine O`, `look` and `inventory`. They are case-sensitive, and every
name has its number. A game in the newer wording has `move O to R` in place of `put`, and `help`. Reaching the goal
earns 1 and ends the episode. `Nothing happens.` marks a refused step, which changes nothing. The prompt holds no list
of valid actions.

`test` is the unseen games and `validation` the seen ones. `train` is the training games, and then `generated` more,
named `generated/0` and so on. The seed changes no game.

One mistake is fatal: taking an object that no receptacle accepts, such as a teddy bear. `expert()` is then None.

rules.py has the rules, expert.py the player behind `demonstration()` and `expert()`, and files.py the data's layouts.
With `thoughts`, that player is thinker.py's, which says where it will search.

ALFWorld is by Shridhar et al. (2021). Its engine never runs here: only its game files are read.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from agentr.envs.builtin.alfworld.expert import Expert, expert_after, play_on
from agentr.envs.builtin.alfworld.game import Game, State, Wording, kind_of
from agentr.envs.builtin.alfworld.library import GENERATED, MAX_TURNS, OTHER_GOAL, open_library
from agentr.envs.builtin.alfworld.other_goals import reached_goals
from agentr.envs.builtin.alfworld.rules import REFUSAL, act, is_won, opening
from agentr.envs.builtin.alfworld.thinker import Thinker
from agentr.envs.options import check_split, flag, whole
from agentr.errors import ReplayMismatch
from agentr.types import Step

_MAX_GENERATED = 1_000_000
_History = tuple[tuple[str, str], ...]  # actions and their observations


class ALFWorld:
    """Household tasks. A game's file may have 4 MB.

    Args:
        data: `alfworld-download` wrote the games to this folder. The default is the variable `ALFWORLD_DATA`.
        generated: So many variations of the training games' rooms follow those games in the `train` split.
        thoughts: The expert lists where it will search, and steps through that list. It takes a few more turns, so that
            a model that copies it need remember nothing.
    """

    blocking = False
    slow_start = True
    max_turns = MAX_TURNS
    credit = (
        "ALFWorld is by Shridhar et al. (2021), and builds on ALFRED and TextWorld. Its game files (MIT) are played "
        "by Agent-R's own rules. Tasks named generated/N are Agent-R's variations of its training games."
    )
    _task: str
    _game: Game
    _state: State

    def __init__(self, data: str | None = None, generated: int = 4000, thoughts: bool = False) -> None:
        self._expert = Thinker if flag("thoughts", thoughts) else Expert
        self._generated = whole("generated", generated, 0, _MAX_GENERATED)
        folder = data or os.environ.get("ALFWORLD_DATA")
        if not folder or not isinstance(folder, str | Path):
            raise ValueError("data, or else the variable ALFWORLD_DATA, must name the folder of ALFWorld's games.")
        self._library = open_library(Path(folder).expanduser().resolve())
        self._history: _History = ()
        self.instructions = _instructions(Wording())

    def tasks(self, split: str) -> list[str]:
        check_split(split, self._library.splits)
        real = list(self._library.splits[split])
        if split != "train" or not real:
            return real
        return real + [f"{GENERATED}{number}" for number in range(self._generated)]

    def resolve_task(self, task: str) -> str:
        if self._library.has(task):
            return task
        ids = [id for games in self._library.splits.values() for id in games]
        spelling = task.strip().strip("/").lower()
        if found := next((id for id in ids if id.lower() == spelling), None):
            return found
        raise ValueError(f"there is no game {task[:200]!r}. Ids look like {ids[0]!r}.")

    def reset(self, task: str, seed: int) -> str:
        self._task = self.resolve_task(task)
        self._game = self._library.game(self._task)
        self._state, self._history = self._game.start, ()
        self.instructions = _instructions(self._game.wording)
        return opening(self._game)

    def step(self, action: str) -> Step:
        action = action.strip()
        self._state, observation = act(self._game, self._state, action)
        self._history += ((action, observation),)
        won = is_won(self._game, self._state)
        return Step(observation, float(won), won, observation != REFUSAL)

    def snapshot(self) -> tuple[State, _History]:
        return self._state, self._history

    def restore(self, state: tuple[State, _History]) -> None:
        self._state, self._history = state

    def demonstration(self) -> list[str]:
        return self.expert() or []

    def expert(self) -> list[str] | None:
        """Finish from here, knowing only what this episode has shown."""
        expert = expert_after(self._game, self._library.habits, self._history, self._expert)
        return play_on(self._game, self._state, expert)

    def reached_tasks(self) -> list[str]:
        """Name this game under each other goal that the episode has reached."""
        own = self._task.partition(OTHER_GOAL)[0]
        return [own + OTHER_GOAL + goal for goal in reached_goals(self._game, (action for action, _ in self._history))]

    def wrong_actions(self) -> list[str]:
        """Go to a receptacle that is not there, or act on what is not within reach. All are refused."""
        game, goal = self._game, self._game.goal
        kinds = [kind_of(receptacle) for receptacle in game.places]
        kind = goal.target if goal.target in kinds else kinds[0]
        thing, receptacle = f"{goal.object} 1", f"{kind} 1"
        actions = [
            f"go to {kind} {kinds.count(kind) + 1}",
            f"take {thing} from {receptacle}",
            f"use {goal.target} 1" if goal.lamp else game.wording.put(thing, receptacle),
            f"go to {thing}",
        ]
        if goal.treatment:
            actions.append(f"{goal.treatment.verb} {thing} with {goal.treatment.appliance} 1")
        return [action for action in actions if act(game, game.start, action)[1] == REFUSAL]

    def label_steps(self, task: str, steps: Sequence[tuple[str, str]]) -> list[str]:
        """Label a legal step useful if it wins, or brings the goal closer as far as the episode had shown.

        While the object is still to be found, looking into any new receptacle is useful, however unlikely. Looking
        again, `look`, `inventory`, closing and taking something else are useless. Putting that down again is useful.
        """
        self.reset(task, 0)
        expert = expert_after(self._game, self._library.habits)
        labels = []
        for action, observation in steps:
            step = self.step(action)
            if step.observation != observation:
                raise ReplayMismatch(f"{action!r} gives {step.observation!r}, not {observation!r}.")
            if not step.valid:
                labels.append("refused")
            elif step.done or action.strip() in expert.sensible_actions():
                labels.append("useful")
            else:
                labels.append("useless")
            expert.see(action.strip(), observation)
        return labels


def _instructions(wording: Wording) -> str:
    return (
        "Do the household task. Reply with one line: Action: <command>\n"
        f"Commands: go to R, open R, examine R, take O from R, {wording.put('O', 'R')}, clean/heat/cool O with R, use O"
    )
