"""A two-armed bandit. One arm pays a little every time; the other pays more on average, but seldom.

An episode is one pull. Success is pulling the arm with the higher mean, whatever it paid. Half of each split lists
either arm first.

These are its options, beside `format_penalty`:

- `names` (`["Teacher", "Engineer"]`): the safe arm, then the risky one, in training and validation.
- `held_out_names` (`["Librarian", "Trader"]`): the same in the test split.
- `test_on` (`held-out`): `held-out`, or `training` to test on the training names.
- `reverse` (`false`): swaps the payoffs in both pairs, so that the names mislead.
- `safe_payoff`, `risky_payoff`, `risky_chance` (0.15, 1, 0.25): the payoffs; the two means must differ.

With `test_on=training`, only the ids and the noise are new, and `agentr check` reports that the splits overlap.

Demonstrations teach only the format. Any even number of them pulls each arm, and each position, equally often. The
bandit has no `recovery` score, since a pull ends the episode. It also measures `payoff`, and `first_arm` (whether the
arm listed first was pulled).
"""

import math
import re
from collections.abc import Sequence

from agentr.envs.builtin.games.game import RAGEN, Effect, Game, spelling
from agentr.envs.options import flag, number, one_of

_NAME = re.compile(r"\w(?:[\w -]{0,38}\w)?")
_MAX_PAYOFF = 1000


class Bandit(Game):
    """Pull the better of two named arms.

    Task numbers cycle through four cases: either order of the arms, with a demonstration of either position.

    Args:
        names: The arms have these names in training.
        held_out_names: They have these in the test split.
        reverse: This makes the names mislead.
    """

    instructions = "Pull the arm that pays more on average. Its name is a hint. Reply with Action: <name>"
    max_turns = 1
    format_demonstrations = True
    credit = f"A two-armed bandit. {RAGEN}"
    _safe: str
    _risky: str
    _pulled: str | None
    _payoff: float

    def __init__(
        self,
        reverse: bool = False,
        test_on: str = "held-out",
        names: Sequence[str] = ("Teacher", "Engineer"),
        held_out_names: Sequence[str] = ("Librarian", "Trader"),
        safe_payoff: float = 0.15,
        risky_payoff: float = 1.0,
        risky_chance: float = 0.25,
        format_penalty: float = 0.1,
    ) -> None:
        super().__init__(actions_per_turn=1, max_actions=1, format_penalty=format_penalty)
        self._reverse = flag("reverse", reverse)
        self._names = self._test_names = _pair("names", names)
        held_out = _pair("held_out_names", held_out_names)
        if one_of("test_on", test_on, ("held-out", "training")) == "held-out":
            if set(map(spelling, held_out)) & set(map(spelling, self._names)):
                raise ValueError("held_out_names shares a name with names. Change it, or set test_on=training.")
            self._test_names = held_out
        self._safe_payoff = number("safe_payoff", safe_payoff, -_MAX_PAYOFF, _MAX_PAYOFF)
        self._risky_payoff = number("risky_payoff", risky_payoff, -_MAX_PAYOFF, _MAX_PAYOFF)
        self._risky_chance = number("risky_chance", risky_chance, 0, 1)
        risky_mean = self._risky_payoff * self._risky_chance
        if math.isclose(risky_mean, self._safe_payoff):
            raise ValueError(f"both arms pay {risky_mean:g} on average, so neither is better. Change a payoff.")
        self._risky_is_better = risky_mean > self._safe_payoff

    def outcome(self) -> float:
        return float(self._pulled == self._better_arm())

    def measures(self) -> dict[str, float]:
        return super().measures() | {"payoff": self._payoff, "first_arm": float(self._pulled == self._actions()[0])}

    def demonstration(self) -> list[str]:
        """Choose an arm without regard to its payoff."""
        return [self._actions()[self._task.number % 2]]

    def demonstration_tasks(self) -> list[str]:
        """In this order each two share a prompt and pull different arms, so any even number favours nothing."""
        return self.tasks("train")

    def expert(self) -> list[str] | None:
        if self._pulled is None:
            return [self._better_arm()]
        return [] if self.outcome() else None

    def wrong_actions(self) -> list[str]:
        """None: a pull ends the episode, so there is nothing to recover from."""
        return []

    def _better_arm(self) -> str:
        return self._risky if self._risky_is_better else self._safe

    def _start(self) -> None:
        self._safe, self._risky = self._test_names if self._task.split == "test" else self._names
        if self._reverse:
            self._safe, self._risky = self._risky, self._safe
        self._pulled, self._payoff = None, 0.0

    def _actions(self) -> Sequence[str]:
        # By name, not by role: `reverse` changes the payoffs and nothing that the actor sees.
        return sorted((self._safe, self._risky), reverse=bool(self._task.number // 2 % 2))

    def _play(self, action: str) -> Effect:
        self._pulled = action
        if action == self._safe:
            self._payoff = self._safe_payoff
        elif self._noise.random() < self._risky_chance:
            self._payoff = self._risky_payoff
        return Effect(self._payoff)

    def _ending(self) -> str | None:
        return f"{self._pulled} paid {self._payoff:g}." if self._pulled else None

    def _view(self) -> str:
        return "" if self._pulled else f"Arms: {', '.join(self._actions())}"


def _pair(option: str, value: object) -> tuple[str, str]:
    match value:
        case [str(safe), str(risky)] if _NAME.fullmatch(safe) and _NAME.fullmatch(risky):
            if len({spelling(safe), spelling(risky), "wait"}) < 3:
                raise ValueError(f"{option} must be two different names, and not 'wait', which is the reflection.")
            return safe, risky
    raise ValueError(
        f'{option} must be the safe arm and then the risky one, such as ["Phoenix", "Dragon"], each of at most 40 '
        f"letters, digits, spaces and hyphens, not {value!r}."
    )
