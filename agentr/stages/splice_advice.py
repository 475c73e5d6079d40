"""Tell the user why splicing gave little or nothing, and what to try."""

import logging

from agentr.errors import NothingToTrain
from agentr.revise.drops import Drop
from agentr.store.results import SpliceResult
from agentr.types import FORMAT
from agentr.wording import amount

log = logging.getLogger(__name__)
_ENOUGH_VERDICTS = 5
_UNPARSED_SHARE = 0.2
_REMEDIES: dict[str, str] = {
    Drop.NO_ERROR_FOUND: "No step did clearly worse than the model's other replies. Raise search.simulations, or add "
    "tasks: like steps of different tasks count together.",
    Drop.NO_BETTER_REPLY: "The model erred, and found no better reply that was more than luck. Raise search.rollouts, "
    "or show it one in a warm start.",
    Drop.REPLAY_FAILED: "The successes could not follow the errors, which had changed the state. Try --replay repair.",
    Drop.TERMINAL_ERROR: "The errors ended their episodes. With --judge measured, they give corrections.",
    Drop.NO_ROOM_TO_REFLECT: "A reflection would have changed the next action. Try --replay verify.",
}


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
    if result.good and not (result.revision or result.correction) and result.settings.max_pairs:
        log.warning("No revisions, only good paths: %s", _why_no_revision(result))


def _why_no_revision(result: SpliceResult) -> str:
    if not result.pairs:
        alike = result.counts.get("trees_with_one_outcome", 0)
        return (
            f"in {alike} of {amount(result.trees, 'task')} every episode had the same outcome, and no episode fell "
            f"more than {result.settings.beta} (splice.beta) below a success. If some tasks always fail, demonstrate "
            "their kind in warm_start.data. Or add tasks that the model solves only some of the time, or raise "
            "sampling.temperature."
        )
    reasons = {reason: count for reason, count in result.dropped.items() if reason in _REMEDIES}
    already_given = {
        Drop.REPLAY_FAILED: result.settings.replay == "repair",
        Drop.TERMINAL_ERROR: result.settings.judge == "measured",
        Drop.NO_ROOM_TO_REFLECT: result.settings.replay == "verify",
    }
    for reason in filter(already_given.__getitem__, already_given):
        reasons.pop(reason, None)
    counted = ", ".join(f"{count} {reason}" for reason, count in result.dropped.items())
    remedy = _REMEDIES[max(reasons, key=reasons.__getitem__)] if reasons else ""
    return f"all {result.pairs} pairs were dropped ({counted}). {remedy}".strip()


def require_samples(result: SpliceResult, **place: str) -> None:
    """Stop and say why, if splicing left nothing to train on. The error's figures also hold `place`."""
    if result.revision or result.correction or result.good:
        return
    if result.failed_tasks:
        why = f"{result.failed_tasks} of {amount(result.trees, 'tree')} failed, such as {result.failures[0]}"
    elif result.best_outcome < result.alpha:
        why = (
            f"0 pairs: best reward {result.best_outcome:.2f} is below alpha {result.alpha} in all "
            f"{amount(result.trees, 'tree')}, and {result.share_without_action:.0%} of replies held no action. Try a "
            "stronger model, a lower --alpha, a guide (guide.source), or a new run with a warm start: "
            "warm_start.data, or warm_start.demonstrations if the environment has them."
        )
    else:
        why = _why_no_revision(result)
    raise NothingToTrain(f"Nothing to train on. {why}", {"format": FORMAT, **result.as_json(), **place})
