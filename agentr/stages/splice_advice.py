"""Tell the user why splicing gave little or nothing, and what to try."""

import logging

from agentr.envs.contract import Hooks
from agentr.envs.pool import EnvPool
from agentr.errors import NothingToTrain
from agentr.store.results import SpliceResult
from agentr.types import FORMAT

log = logging.getLogger(__name__)
_ENOUGH_VERDICTS = 5
_UNPARSED_SHARE = 0.2


def warn_of_idle_wins(pool: EnvPool, alpha: float) -> None:
    low, high = pool.traits.reward_range
    if not pool.offers(Hooks.outcome) and low < 0 and -low / (high - low) >= alpha:
        log.warning(
            "In %s, earning nothing is an outcome of %.2f, which reaches alpha %s: failures would count as good paths. "
            "Raise --alpha, or define outcome().",
            *(pool.name, -low / (high - low), alpha),
        )


def warn_of_result(result: SpliceResult) -> None:
    verdicts = result.verdicts
    total, unparsed = sum(verdicts.values()), verdicts.get("unparsed", 0)
    remedy = "Try --judge value, a stronger model, or teach it with --set splice.verdict_rows=4."
    if result.verdict:
        remedy = "That is usual until it has been trained on verdict rows, as it will be now."
    if unparsed > _UNPARSED_SHARE * total:
        log.warning(
            "%d of the judge's %d verdicts were unparsed, so splice.fallback decides most cuts. %s If its answers are "
            "long, raise splice.judge_max_tokens.",
            *(unparsed, total, remedy),
        )
    elif total - unparsed >= _ENOUGH_VERDICTS and len(labels := verdicts.keys() - {"unparsed"}) == 1:
        log.warning("The judge's %d verdicts are all alike (%s), so they say nothing. %s", total, *labels, remedy)
    if kept := result.counts.get("trees_keeping_thoughts"):
        log.warning("splice.drop_thoughts left %d trees as they are: their replies have a format of their own.", kept)
    if result.good and not result.revision and result.settings.max_pairs:
        log.warning("No revisions, only good paths: %s", _why_no_revision(result))


def _why_no_revision(result: SpliceResult) -> str:
    if not result.pairs:
        return f"0 pairs, since no path fell more than beta {result.settings.beta} below a good one."
    reasons = ", ".join(f"{count} {reason}" for reason, count in result.dropped.items())
    hint = " Try --replay repair." if "replay_failed" in result.dropped else ""
    return f"all {result.pairs} pairs were dropped ({reasons}).{hint}"


def require_samples(result: SpliceResult, **place: str) -> None:
    """Stop and say why, if splicing left nothing to train on. The error's figures also hold `place`."""
    if result.revision or result.good:
        return
    if result.failed_tasks:
        why = f"{result.failed_tasks} of {result.trees} trees failed, such as {result.failures[0]}"
    elif result.best_outcome < result.alpha:
        why = (
            f"0 pairs: best reward {result.best_outcome:.2f} is below alpha {result.alpha} in all "
            f"{result.trees} trees, and {result.share_without_action:.0%} of replies held no action. Try a "
            "stronger model, a lower --alpha, a guide (guide.source), or a new run with a warm start: "
            "--set warm_start.demonstrations=10"
        )
    else:
        why = _why_no_revision(result)
    raise NothingToTrain(f"Nothing to train on. {why}", {"format": FORMAT, **result.as_json(), **place})
