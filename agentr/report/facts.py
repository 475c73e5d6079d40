"""What a run records about an episode or a row, in words for the terminal and the page alike."""

from enum import StrEnum
from functools import cached_property

from agentr.revise.samples import Blame, Preference, Sample
from agentr.store.damage import Damaged
from agentr.store.results import TRAINED, TrainResult, read_train_result
from agentr.store.run import Iteration, Run
from agentr.store.transcripts import STARTS
from agentr.trajectory import Trajectory

ENDINGS = {"done": "the episode ended", "turns": "it ran out of turns", "context": "it filled the context"}


class Fate(StrEnum):
    """What training made of a row."""

    TRAINED = "trained"
    WAITING = "not trained yet"
    TOO_LONG = "not trained: too long"
    OUT_OF_MEMORY = "not trained: it did not fit in memory"
    OVER_BUDGET = "not trained: over the budget"
    UNFIT = "not trained: unfit for the chat template"
    UNUSED_BY_DPO = "not trained: DPO takes only pairs"
    UNUSED_BY_SFT = "not trained: only DPO takes pairs"
    ABSENT = "not trained: added after training"
    UNKNOWN = "perhaps trained: some rows were left out, and this older run does not say which"

    @property
    def left_out(self) -> bool:
        return self not in (Fate.TRAINED, Fate.WAITING, Fate.UNKNOWN)


_STORED_FATES = {
    TRAINED: Fate.TRAINED,
    "too_long": Fate.TOO_LONG,
    "over_budget": Fate.OVER_BUDGET,
    "out_of_memory": Fate.OUT_OF_MEMORY,
}


class Fates:
    """Which of a run's rows were trained, in their own iteration or in a later one."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @cached_property
    def _results(self) -> dict[int, TrainResult | None]:
        return {each.number: _train_result(each) for each in self._run.iterations() if each.train_report.exists()}

    def of(self, row: Sample | Preference, id: str, iteration: int) -> Fate:
        if any(each and each.row_fates and each.row_fates.get(id) == TRAINED for each in self._results.values()):
            return Fate.TRAINED
        if iteration not in self._results:
            return Fate.WAITING
        result = self._results[iteration]
        if result is None:
            return Fate.UNKNOWN
        if isinstance(row, Preference) != (result.objective == "dpo"):
            return Fate.UNUSED_BY_SFT if isinstance(row, Preference) else Fate.UNUSED_BY_DPO
        if result.row_fates is None:
            lost = any(key in ("too_long", "over_budget", "nothing_to_train") for key in result.dropped)
            return Fate.UNKNOWN if lost else Fate.TRAINED
        if id not in result.row_fates:
            return Fate.ABSENT
        return _STORED_FATES.get(result.row_fates[id], Fate.UNFIT)


def _train_result(iteration: Iteration) -> TrainResult | None:
    try:
        return read_train_result(iteration)
    except Damaged:  # or it is an RL run's, whose iteration has no rows
        return None


def episode_facts(episode: Trajectory) -> list[str]:
    facts = [STARTS[episode.start]] if episode.seed is not None else []
    facts.append("no reward" if episode.outcome is None else f"outcome {episode.outcome:g}")
    if episode.ending:
        facts.append(ENDINGS[episode.ending])
    return facts


def blame_sentence(blame: Blame) -> str:
    figures = f"The chance of success is {_percent(blame.after)} after it"
    if blame.before is not None:
        figures += f", and {_percent(blame.before)} after the actor's other replies"
    return f"Step {blame.step} was {blame.ground}. {figures} (rollouts: {blame.rollouts:,})."


def _percent(chance: float) -> str:
    return f"{int(100 * chance + 0.5)}%"  # halves go up, as in the page's script


def row_sentences(row: Sample | Preference) -> list[str]:
    sentences = []
    if isinstance(row, Sample):
        if row.blame:
            sentences.append(blame_sentence(row.blame))
        if row.kind == "revision":
            how = "found" if row.cut_found else "a fallback"
            sentences.append(f"Judge: {row.judge}; its cut was {how}. Replay: {row.replay}.")
        if row.guide:
            sentences.append(f"The {row.guide} wrote the replies that carry loss, and not the actor.")
        if row.ending_from:
            sentences.append(f"This graft looks around in {row.relabelled_from}, and ends like {row.ending_from}.")
        elif row.relabelled_from:
            sentences.append(f"This episode failed {row.relabelled_from}, and solves this task in hindsight.")
    rewards = {"bad": row.bad_reward, "good": row.good_reward}
    outcomes = [f"{name} path {reward:g}" for name, reward in rewards.items() if reward is not None]
    if outcomes:
        sentences.append(f"Outcomes: {', '.join(outcomes)}.")
    return sentences
