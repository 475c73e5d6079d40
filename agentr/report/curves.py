"""Which curves a report draws, across iterations and across RL steps. One without data is left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from agentr.report.charts import Chart, Series, series
from agentr.report.figures import Audited, RevisionLength
from agentr.report.findings import CLASSES
from agentr.store.logs import MetricsLine
from agentr.store.results import (
    EvalResult,
    TrainResult,
)
from agentr.store.rl import RlValidationLine

# A chart's title, its note, whether it runs from 0 to 1, and its lines.
_RL_CHARTS = (
    ("Reward", "The mean over each step's rollouts.", False, ("reward", "outcome")),
    ("Recovery in training", "The mean outcome of rollouts that start after a mistake.", True, ("recovery",)),
    ("Reward spread", "Within a group. At zero, there is nothing to learn from.", False, ("reward_std",)),
    ("Entropy", "Of the policy's tokens. A steep fall comes before collapse.", False, ("entropy",)),
    ("Gradient norm", "Spikes are a sign of instability.", False, ("grad_norm",)),
    ("Repeated rollouts", "The share that copy another of their group.", True, ("repeated_share",)),
    ("Input dependence", "Mutual information of prompt and reasoning. Zero: a template.", False, ("input_dependence",)),
    ("Input retrieval", "How often a reasoning fits its own prompt best.", True, ("input_retrieval",)),
    ("Log-probability gap", "Between the sampler and the trainer.", False, ("logprob_gap",)),
    ("KL", "From the reference policy.", False, ("kl",)),
    ("Clipped tokens", "The share whose ratio was clipped.", False, ("clipped_share",)),
    ("Value loss", "The critic's error.", False, ("value_loss",)),
    ("Groups kept", "Those that passed the filter.", False, ("groups_kept",)),
    ("Reply length", "In tokens.", False, ("reply_tokens",)),
)


class Alarm(NamedTuple):
    """One kind of warning, in its first wording."""

    text: str
    steps: list[int]


def _line(name: str, stored: Mapping[int, object], key: str, interval: str = "") -> Series:
    return series(name, ((x, getattr(each, key), getattr(each, interval, None)) for x, each in stored.items()))


def iteration_charts(
    evaluations: Mapping[int, EvalResult], lengths: Mapping[int, RevisionLength], trained: Mapping[int, TrainResult]
) -> list[Chart]:
    def chart(title: str, note: str, *lines: Series, share: bool = False) -> Chart:
        return Chart(title, note, "iteration", list(lines), share)

    envs = sorted({env for each in evaluations.values() for env in each.envs})
    by_env = {env: {x: each.envs[env] for x, each in evaluations.items() if env in each.envs} for env in envs}
    if len(envs) == 1:
        by_env.clear()
    searched = {x: each.search for x, each in evaluations.items() if each.search}
    looped = {x: each.loops for x, each in evaluations.items() if each.loops}
    loops = [
        series(f"n = {n + 1}", ((x, each[n], None) for x, each in looped.items() if n < len(each)))
        for n in range(max(map(len, looped.values()), default=0))
    ]
    own = [
        series(name, ((x, each.measures.get(name), None) for x, each in evaluations.items()))
        for name in sorted({name for each in evaluations.values() for name in each.measures})
    ]
    charts = [
        chart(
            "Score", "The mean outcome on held-out tasks.", _line("score", evaluations, "score", "interval"), share=True
        ),
        chart(
            "Recovery",
            "The score after two planted mistakes, and from the starting actor's own failures.",
            _line("after planted mistakes", evaluations, "recovery", "recovery_interval"),
            _line("revision from failure", evaluations, "revision_from_failure", "revision_from_failure_interval"),
            share=True,
        ),
        *(
            chart(
                f"{key.capitalize()} by environment",
                "Each on its own tasks.",
                *(_line(env, stored, key, interval) for env, stored in by_env.items()),
                share=True,
            )
            for key, interval in (("score", "interval"), ("recovery", "recovery_interval"))
        ),
        chart(
            "When it reflects",
            "A good actor reflects after wrong steps, and not after right ones.",
            _line("after a wrong step", evaluations, "reflects_after_wrong"),
            _line("after a right step", evaluations, "reflects_after_right"),
            share=True,
        ),
        chart(
            "Invalid actions", "The share of steps refused.", _line("share", evaluations, "invalid_share"), share=True
        ),
        chart("Loops", "In failed episodes, the most times that n actions come back to back.", *loops),
        chart(
            "Revision length",
            "Steps up to the cut. Fewer means that errors are caught earlier.",
            _line("from the start", lengths, "from_start"),
            _line("from the fork", lengths, "from_fork"),
        ),
        chart(
            "Tokens for each solved task",
            "All tokens written, over the tasks solved.",
            _line("tokens", evaluations, "tokens_per_solved"),
        ),
        *(chart(line.name, "The environment's own measure.", line) for line in own),
        chart(
            "Score with search at test time",
            "The best episode of a tree. It costs many more model calls, so do not compare it with the score.",
            _line("score with search", searched, "score", "interval"),
            share=True,
        ),
        chart("Cost of that search", "Model calls, over all tasks.", _line("model calls", searched, "model_calls")),
        chart("Training loss", "Each iteration has other rows.", _line("loss", trained, "loss")),
    ]
    # A lone point is no curve, unless the only evaluation gave it.
    return [each for each in charts if each and (len(evaluations) == 1 or len(each.places) > 1)]


def validation_charts(validations: Mapping[int, EvalResult]) -> list[Chart]:
    lines = [
        _line("score", validations, "score", "interval"),
        _line("recovery", validations, "recovery", "recovery_interval"),
    ]
    chart = Chart("Validation", "The best iteration is chosen by these.", "iteration", lines, share=True)
    return [chart] if chart else []


def audit_charts(audits: Sequence[Audited]) -> list[Chart]:
    """Chart whether the judge learns. One iteration makes no curve."""
    if len(audits) < 2:
        return []

    def chart(title: str, note: str, shares: Mapping[str, Mapping[int, float | None]]) -> Chart:
        lines = [series(name, ((x, y, None) for x, y in points.items())) for name, points in shares.items()]
        return Chart(title, note, "iteration", lines, share=True)

    flagged: dict[str, dict[int, float | None]] = defaultdict(dict)
    for audit in audits:
        for name, steps in (audit.solver or audit.values).classes.items():
            flagged[CLASSES.get(name, name)][audit.iteration] = steps.flagged / steps.judged if steps.judged else None
    answers: dict[str, dict[int, float | None]] = {
        "unparsed verdicts": {each.iteration: each.unparsed_share for each in audits},
        "cuts found": {each.iteration: each.cuts.found / each.cuts.total for each in audits if each.cuts.total},
    }
    agreement = {
        "with the values": {each.iteration: each.values.agreement for each in audits},
        "with the solver": {each.iteration: each.solver.agreement for each in audits if each.solver},
    }
    charts = [
        chart("Usable answers", "A cut that the judge does not find is a fallback.", answers),
        chart("Agreement", "Over parsed verdicts.", agreement),
        chart("Steps called bad", "The share of each kind of step.", flagged),
    ]
    return [each for each in charts if each]


def rl_charts(metrics: Sequence[MetricsLine], validations: Sequence[RlValidationLine]) -> list[Chart]:
    steps = _by_step(metrics, "rl")
    if not steps:  # self-train has validation lines too
        return []
    alarms = [step for step, line in steps.items() if line.warnings or line.alarms]
    checks = {line.iteration: line for line in validations}
    recovery = series("recovery", ((step, line.recovery, None) for step, line in checks.items()))
    validation = [_line("score", checks, "score", "interval"), *([recovery] if recovery.points else [])]
    charts = [Chart("Validation score", "The mean outcome on validation tasks.", "step", validation, True, alarms)]
    for title, note, share, keys in _RL_CHARTS:
        lines = [series(key, ((step, line.number(key), None) for step, line in steps.items())) for key in keys]
        charts.append(Chart(title, note, "step", lines, share, alarms))
    return [each for each in charts if each]


def rl_alarms(metrics: Sequence[MetricsLine]) -> list[Alarm]:
    """Group the warnings by kind. Those that differ only in their numbers are one."""
    kinds: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for step, line in _by_step(metrics, "rl").items():
        for text in line.warnings:
            kinds[re.sub(r"-?\d[\d.,]*", "#", text)].append((step, text))
    return [Alarm(found[0][1], [step for step, _ in found]) for found in kinds.values()]


def rl_losses(metrics: Sequence[MetricsLine]) -> Counter[str]:
    """Rollouts that were not trained on, by reason."""
    return sum((Counter(line.dropped) for line in _by_step(metrics, "rl").values()), Counter())


def _by_step(metrics: Sequence[MetricsLine], stage: str) -> dict[int, MetricsLine]:
    return dict(sorted({line.iteration: line for line in metrics if line.stage == stage}.items()))
