"""Print reference figures for the grid games.

These are on the test split. Tokens are the mean length of the first prompt in SmolLM2-135M-Instruct's chat template.
The random policy fills each turn with uniform moves, over 20 seeds a task. The demonstrations play 4 seeds a task.

    game        settings                      tasks  prompts  tokens  random  demonstrations
    Sokoban     default                       232    232      112     0.16    1.00
    Sokoban     level=large                   256    256      148     0.01    1.00
    Sokoban     level=easy                    227    19       55      0.39    1.00
    Sokoban     level=easy, view=grid         208    208      97      0.21    1.00
    FrozenLake  default                       253    253      90      0.23    0.52
    FrozenLake  ice=0.9, intended_chance=0.8  196    196      90      0.26    0.94
    FrozenLake  level=easy                    244    51       51      0.20    1.00
    FrozenLake  level=easy, view=grid         250    250      69      0.23    1.00
"""

import random
from statistics import fmean
from typing import Any

from transformers import AutoTokenizer

from agentr.envs.builtin.games.boards import MOVES
from agentr.envs.builtin.games.frozenlake import FrozenLake
from agentr.envs.builtin.games.grid import GridGame
from agentr.envs.builtin.games.sokoban import Sokoban

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES: list[tuple[type[Sokoban | FrozenLake], dict[str, Any], int]] = [  # the last is the moves in a turn
    (Sokoban, {}, 5),
    (Sokoban, {"level": "large"}, 5),
    (Sokoban, {"level": "easy"}, 1),
    (Sokoban, {"level": "easy", "view": "grid"}, 1),
    (FrozenLake, {}, 5),
    (FrozenLake, {"ice": 0.9, "intended_chance": 0.8}, 5),
    (FrozenLake, {"level": "easy"}, 1),
    (FrozenLake, {"level": "easy", "view": "grid"}, 1),
]


def score(env: GridGame[Any], seeds: int, random_moves: int = 0) -> float:
    """Of the demonstrations, or of that many random moves a turn."""
    rng, outcomes = random.Random(0), []
    for task in env.tasks("test"):
        for seed in range(seeds):
            env.reset(task, seed)
            guesses = ["||".join(rng.choices(list(MOVES), k=random_moves)) for _ in range(env.max_turns)]
            for action in guesses if random_moves else env.demonstration():
                env.step(action)
            outcomes.append(env.outcome())
    return fmean(outcomes)


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    print("| game | settings | tasks | distinct prompts | tokens | random policy | demonstrations |")
    print("|---" * 7 + "|")
    for game, options, moves in CASES:
        env = game(**options)
        openings = [env.reset(task, 0) for task in env.tasks("test")]
        system = {"role": "system", "content": env.instructions}
        chats = [[system, {"role": "user", "content": opening}] for opening in openings]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        settings = ", ".join(f"`{key}={value}`" for key, value in options.items()) or "default"
        print(
            f"| {game.__name__} | {settings} | {len(openings)} | {len(set(openings))} | "
            f"{fmean(map(len, prompts)):.0f} | {score(env, 20, moves):.2f} | {score(env, 4):.2f} |"
        )


if __name__ == "__main__":
    main()
