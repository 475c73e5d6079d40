"""Score each rule of blame on scripted worlds whose true values are known. No model is needed.

python -m scripts.benchmarks.blame [--rules measured,actor,value] [--worlds Habit,Roles] [--tasks 6,24] [--seeds 100]

`measured` runs on the adaptive search, and the other rules on the paper's. All other settings are the defaults.
"""

import argparse
import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import cast

from agentr.concurrency import PriorityGate
from agentr.config import Sampling, Search, Splice
from agentr.envs.episode import Episode
from agentr.envs.pool import EnvPool
from agentr.envs.registry import EnvSpec
from agentr.revise.evidence import ValueJudge
from agentr.revise.judges import ActorJudge, Judge
from agentr.revise.like_steps import LikeSteps
from agentr.revise.measured import MeasuredJudge
from agentr.revise.samples import Sample
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from agentr.rollout import Actor
from agentr.samplers.base import Sampler
from agentr.search.grow import grow_tree
from agentr.search.tree import Tree
from agentr.seeds import derive_seed
from scripts.benchmarks.blame_play import Place, Player, Program, World, action_of, is_wrong_reply
from scripts.benchmarks.blame_worlds import TUNED, UNTUNED

Score = Counter[str]


async def score(kind: type[World], rules: Sequence[str], tasks: int, seed: int) -> dict[str, Score]:
    """Search and splice `tasks` tasks of one world under each rule."""
    worlds = [kind(seed * 999 + number) for number in range(tasks)]
    searched: dict[bool, list[Tree]] = {}
    scores = {}
    async with EnvPool(EnvSpec("world", Program, {"worlds": worlds}), max_instances=None, timeout=60) as pool:
        starts = [await Episode.start(pool, str(number), derive_seed(seed, number)) for number in range(tasks)]
        for rule in rules:
            adaptive = rule == "measured"
            if adaptive not in searched:
                searched[adaptive] = [
                    await grow_tree(_actor(world), start, Search(adaptive=adaptive), start.seed)
                    for world, start in zip(worlds, starts, strict=True)
                ]
            scores[rule] = await _splice(rule, worlds, starts, searched[adaptive])
    return scores


def _actor(world: World) -> Actor:
    return Actor(cast(Sampler, Player(world)), PriorityGate(256), Sampling())


async def _splice(rule: str, worlds: Sequence[World], starts: Sequence[Episode], trees: Sequence[Tree]) -> Score:
    settings, like_steps, total = Splice.model_validate({"judge": rule}), LikeSteps(), Score()
    for tree in trees:
        like_steps.add(tree)
    for world, start, tree in zip(worlds, starts, trees, strict=True):
        splicer, asked = Splicer(tree, settings, 1, 0, start), _actor(world)
        judge: Judge = ValueJudge(tree, settings)
        if rule == "measured":
            judge = MeasuredJudge(tree, like_steps, splicer.alpha)
        elif rule == "actor":
            judge = ActorJudge(asked, tree, settings, {})
        total += _marks(world, tree, (await tree_rows(splicer, judge)).samples)
        total.update(tasks=1, requests=tree.counts["model_calls"] + asked.counts["model_calls"])
    return total


def _marks(world: World, tree: Tree, samples: Iterable[Sample]) -> Score:
    marks = Score()
    for sample in samples:
        marks[sample.kind] += 1
        if sample.bad_node is not None:
            step = sample.blame.step if sample.blame else sample.cut
            *before, blamed = (action_of(turn.reply, turn.calls) for turn in tree.nodes[sample.bad_node].turns()[:step])
            place = Place(world.start, world.turns)
            for action in before:
                place, _ = world.advance(place, action)
            marks.update(blamed=1, blamed_wrongly=not world.is_error(place, blamed))
        messages = sample.conversation.messages
        for index, message in enumerate(messages):
            if message.loss:
                marks.update(trained=1, trained_wrongly=is_wrong_reply(world, messages[:index], message))
    if world.can_succeed_and_err():
        marks.update(mixed=1, covered=marks["blamed"] > 0)
    return marks


def _line(name: str, rule: str, total: Score) -> str:
    def share(part: str, whole: str) -> str:
        return f"{total[part]} of {total[whole]} ({total[part] / max(1, total[whole]):.1%})"

    shares = share("blamed_wrongly", "blamed"), share("trained_wrongly", "trained"), share("covered", "mixed")
    revisions, requests = total["revision"] / max(1, total["mixed"]), total["requests"] / total["tasks"]
    return f"| {name} | `{rule}` | {' | '.join(shares)} | {revisions:.1f} | {requests:.0f} |"


def main() -> None:
    known = {kind.__name__: kind for kind in (*TUNED, *UNTUNED)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"rules": "measured,actor,value", "worlds": ",".join(known), "tasks": "6,24"}.items():
        parser.add_argument(f"--{name}", default=default, type=lambda text: text.split(","))
    parser.add_argument("--seeds", default="100", type=lambda text: text.split(","), help="tuning used 0 to 9")
    given = parser.parse_args()
    print("| world | rule | wrong steps blamed | wrong steps trained | mixed tasks with a row | revisions | requests |")
    print("|---" * 7 + "|")
    overall: dict[tuple[str, str], Score] = defaultdict(Score)
    for name in given.worlds:
        totals: dict[str, Score] = defaultdict(Score)
        for run, (tasks, seed) in enumerate((tasks, seed) for seed in given.seeds for tasks in given.tasks):
            for rule, marks in asyncio.run(score(known[name], given.rules, int(tasks), int(seed) * 100 + run)).items():
                totals[rule] += marks
                overall["all untuned" if known[name] in UNTUNED else "all tuned", rule] += marks
        for rule, total in totals.items():
            print(_line(name, rule, total), flush=True)
    for (name, rule), total in overall.items():
        print(_line(name, rule, total))


if __name__ == "__main__":
    main()
