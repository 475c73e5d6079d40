"""Estimate the tokens of one round of configs/paper.toml, from token counts measured on the environments' own text.

Each sampled task's demonstration is played, and every prompt is rendered by the model's chat template. No model runs,
so the length of a thought and of an episode are assumptions.

These are the means of 30 tasks of each environment, by SmolLM2's tokenizer and chat template:

    environment   trees  first prompt  action  observation, with the template's marks  turns
    WebShop       300    193           15      450                                     5.4
    ScienceWorld  200    352           8       35                                      14.6
    TextCraft     200    348           13      20                                      6.1

A tree has 8 simulations, each of 4 candidates with 8 rollouts, so episodes of T turns take 32 * (1 + 8 * (T - 1))
requests. Each reply is assumed to hold a thought of 40 tokens.

That gives this estimate:

    700 trees, if episodes last                                  as long as the demonstrations  all 20 turns
    requests                                                     1.3M                           3.4M
    generated tokens                                             67M                            180M
    prompt tokens, if every prefix stays cached                  186M                           715M
    prompt tokens, with no cache                                 1,360M                         9,900M
    an epoch of 40 rows a task, before packing and general data  54M                            154M
    GPU-hours of search, cached, at the rates below              9                              27
    GPU-hours of search, with no cache                           25                             154
    GPU-hours of an epoch                                        3                              9

The rates are assumed, for an 8B model on one 80 GB card: 3,000 generated, 20,000 prompt and 5,000 trained tokens a
second. Put in your own. Real searches are cheaper where equal actions merge, where an expansion starts below the root,
and where WebShop's pages fill the context before turn 20; packing shrinks the epoch. Judging, evaluation and the
environments' own time are left out. After a trial with a few tasks, `metrics.jsonl` has your model's real
`model_calls`, `completion_tokens` and `seconds`.
"""

import argparse
import asyncio
from datetime import date
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from agentr.chat.turns import conversation
from agentr.config import Settings, load_settings
from agentr.envs.episode import Episode
from agentr.model.source import load_text
from agentr.runtime.environments import open_environments

PAPER = Path(__file__).parents[2] / "configs/paper.toml"


class Measured(NamedTuple):
    opening: float  # tokens of the first prompt
    action: float  # of a reply that holds only its action
    observation: float  # of an observation, with the template's marks around the turn
    turns: float  # of a demonstration


async def measure(settings: Settings, env: str) -> Measured:
    template = load_text(settings.actor, date.today()).template
    openings, actions, observations, turns = [], [], [], []
    settings = settings.model_copy(update={"env": [env], "envs": _options(settings, env)})
    async with open_environments(settings.environments) as pools:
        for task in await pools.train_tasks(1):
            episode = await Episode.start(pools[env], task.id, 0)
            openings.append(size := len(template.prompt(episode.opening)))
            for action in (await episode.solution())[: settings.search.depth]:
                turn = await episode.act(action)
                actions.append(len(template.tokenizer.encode(turn.reply, add_special_tokens=False)) + 1)
                if turn.done:
                    break
                before, size = size, len(template.prompt(conversation(episode.opening, episode.turns)))
                observations.append(size - before - actions[-1])
            turns.append(len(episode.turns))
            episode.close()
    return Measured(*map(fmean, (openings, actions, observations, turns)))


def _options(settings: Settings, env: str) -> dict[str, dict[str, object]]:
    return {name: options for name, options in settings.envs.items() if name == env}


def tree_cost(settings: Settings, text: Measured, turns: float, thought: int) -> list[float]:
    """Requests, and generated, new prompt and all prompt tokens of a tree in which no two actions merge."""
    search, reply = settings.search, text.action + thought
    requests = search.simulations * search.width * (1 + search.rollouts * (turns - 1))
    mean_prompt = text.opening + (reply + text.observation) * turns / 2
    return [requests, requests * reply, text.opening + requests * text.observation, requests * mean_prompt]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--webshop", required=True, help="WebShop's data folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only its tokenizer is used")
    parser.add_argument("--tasks", type=int, default=30, help="sampled from each environment")
    parser.add_argument("--thought", type=int, default=40, help="tokens before each action")
    options = parser.parse_args()
    paper = load_settings(PAPER)
    assert isinstance(paper.tasks, dict)
    given = {"model": options.model, "tasks": options.tasks, "envs.webshop.data": options.webshop}
    settings = load_settings(PAPER, given | {"envs.sciworld.jvms": 1, "concurrency": 1})
    texts = {env: asyncio.run(measure(settings, env)) for env in paper.env}
    for env, text in texts.items():
        print(env, ", ".join(f"{name} {value:.1f}" for name, value in text._asdict().items()))
    for case in ("demonstration", "turn cap"):
        turns = {env: text.turns if case == "demonstration" else paper.search.depth for env, text in texts.items()}
        costs = [
            [int(paper.tasks[env]) * part for part in tree_cost(paper, text, turns[env], options.thought)]
            for env, text in texts.items()
        ]
        names = ("requests", "generated", "new prompt tokens", "all prompt tokens")
        figures = [
            f"{sum(parts) / 1e6:,.2f}M {name}" for name, parts in zip(names, zip(*costs, strict=True), strict=True)
        ]
        rows = {env: int(paper.tasks[env]) * (paper.splice.max_pairs + paper.splice.max_good) for env in texts}
        row_tokens = sum(
            rows[env] * (text.opening + turns[env] * (text.action + options.thought + text.observation))
            for env, text in texts.items()
        )
        print(f"Episodes as long as the {case}: {', '.join(figures)}; ", end="")
        print(f"{sum(rows.values()):,} rows of {row_tokens / 1e6:.1f}M tokens")


if __name__ == "__main__":
    main()
