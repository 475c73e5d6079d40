"""From tasks to trees, pairs and trained rows, with every reason for a loss on the way."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from agentr.report.explorer import TreeSummary
from agentr.store.logs import ErrorLine, MetricsLine
from agentr.store.results import (
    SpliceResult,
    TrainResult,
)

_MEANINGS = {
    "same_cut": "another pair blames the same step",
    "over_cap": "the task had enough revisions, or reached splice.max_candidates",
    "terminal_error": "the only wrong step ended the episode",
    "only_reflections": "the bad branch holds no step to blame",
    "no_error_found": "no step of the path could be blamed",
    "no_better_reply": "no other reply at the blamed step led to success",
    "replay_failed": "the spliced episode could not have happened",
    "repeats_the_error": "the recovery begins with the action that was blamed",
    "duplicate": "the same row exists",
    "no_room_to_reflect": "no reply could open with an inline reflection",
    "guided_over_cap": "the task had enough guided rows, or reached splice.max_candidates",
    "guided_same_cut": "another failed path has the same first error",
    "guided_not_solved": "the guide did not reach alpha",
    "good_over_cap": "the task had splice.max_good good rows",
    "good_without_loss": "no step of the path deserves loss",
    "good_duplicate": "the same row exists",
    "hindsight_over_cap": "the task had splice.max_good such rows and grafts",
    "hindsight_duplicate": "the other task has a row already",
    "hindsight_held_out": "the other task is kept for evaluation",
    "hindsight_has_thoughts": "the replies reason about the task that was failed",
    "graft_replay_failed": "the ending did not fit this task",
    "graft_no_new_task": "it solved no task, or one that is held out or has a row",
    "graft_wastes_a_step": "the goal does not need one of the ending's steps",
    "graft_too_many_turns": "it is longer than an episode may be",
    "graft_over_cap": "the task ran out of tries (splice.max_candidates)",
    "graft_not_repeatable": "the environment does not repeat itself",
    "graft_has_thoughts": "the replies reason about the task that was played",
    "verdict_duplicate": "the same row exists",
    "preference_unclear": "the better path's step was refused, or did no better on average",
    "preference_over_cap": "the task had splice.max_pairs preference pairs",
    "too_long": "longer than train.max_length",
    "over_budget": "more than the rows that every arm of a comparison gets",
    "nothing_to_train": "no token carries loss",
    "context_overflows": "rollouts that outgrew the context, and have no outcome",
    "rollouts_over_budget": "rollouts stopped by the search's budget",
    "replies_without_action": "replies that held no action",
    "replies_truncated": "replies that reached sampling.max_tokens",
    "replies_trimmed": "replies that went on after their action",
    "unfinished_paths": "paths that never ended, and are never paired",
}
_SEARCH_FLAWS = (
    "context_overflows", "rollouts_over_budget", "replies_without_action", "replies_truncated", "replies_trimmed",
)  # fmt: skip
_OTHER_ROWS = {
    "good": "Good rows",
    "hindsight": "Failures that solve another task",
    "graft": "Grafts",
    "correction": "Corrections",
    "verdict": "Verdict rows",
    "preference": "Preference pairs",
    "guided": "Rows that a guide wrote",
}


class Loss(NamedTuple):
    amount: int
    reason: str
    meaning: str = ""


class Stage(NamedTuple):
    name: str
    kept: int
    losses: Sequence[Loss] = ()

    @property
    def offered(self) -> int:
        return self.kept + sum(loss.amount for loss in self.losses)


class FunnelGroup(NamedTuple):
    """Stages that count the same kind of thing, and so share a scale."""

    title: str
    stages: list[Stage]
    remarks: Sequence[Loss] = ()  # counted in other units

    @property
    def scale(self) -> int:
        return max(1, *(stage.offered for stage in self.stages))


def _losses(counts: Mapping[str, int]) -> list[Loss]:
    ordered = sorted(counts.items(), key=lambda entry: -entry[1])
    return [Loss(count, reason, _MEANINGS.get(reason, "")) for reason, count in ordered if count > 0]


def _balanced(offered: int, kept: int, losses: list[Loss]) -> list[Loss]:
    missing = offered - kept - sum(loss.amount for loss in losses)
    if missing <= 0:
        return losses
    return [*losses, Loss(missing, "not recorded", "the run does not say why")]


def _faults(failures: Iterable[ErrorLine], stage: str, done: set[tuple[str, str]]) -> list[Loss]:
    """Count each task's last fault, unless it is `done`: errors.jsonl keeps a line for every attempt."""
    latest = {(each.env, each.task): each for each in failures if each.stage == stage}
    kinds = Counter(each.kind for task, each in latest.items() if task not in done)
    return [Loss(count, kind, f"the task failed in {stage}") for kind, count in kinds.most_common()]


def funnel(
    trees: Sequence[TreeSummary],
    metrics: Mapping[str, MetricsLine],
    failures: Sequence[ErrorLine],
    spliced: SpliceResult | None,
    trained: TrainResult | None,
) -> list[FunnelGroup]:
    """Build one iteration's funnel. `metrics` holds its lines, by stage."""
    groups = [_episodes(metrics.get("import")), _trees(trees, metrics, failures, spliced)]
    if spliced:
        groups += [_pairs(spliced), _rows(spliced)]
    if trained:
        groups.append(_training(spliced, trained))
    return [group for group in groups if group]


def _episodes(imported: MetricsLine | None) -> FunnelGroup | None:
    """Count the episodes of imported logs. Each gave one row, or was dropped."""
    if imported is None or not imported.number("episodes"):
        return None
    names = ("episodes", "good", "revision", "masked_steps")
    episodes, good, revision, masked = (int(imported.number(name) or 0) for name in names)
    stages = [Stage("Episodes", episodes), Stage("Rows", good + revision, _losses(imported.dropped))]
    stages += [Stage("Good rows", good), Stage("Revisions, not replayed", revision)]
    return FunnelGroup(
        "Logs", stages, [Loss(masked, "failed steps in good rows", "they get no loss")] if masked else []
    )


def _trees(
    trees: Sequence[TreeSummary],
    metrics: Mapping[str, MetricsLine],
    failures: Sequence[ErrorLine],
    spliced: SpliceResult | None,
) -> FunnelGroup | None:
    search = metrics.get("search") or metrics.get("import") or MetricsLine(iteration=0, stage="search")
    faults = _faults(failures, "search", {(tree.env, tree.task) for tree in trees})
    grown = len(trees) or int(search.number("trees") or 0)
    tasks = max(int(search.number("trees") or 0) + search.failed_tasks, grown + sum(loss.amount for loss in faults))
    if not tasks:
        return None
    stages = [Stage("Tasks", tasks), Stage("Trees", grown, _balanced(tasks, grown, faults))]
    if trees and spliced:
        good = [tree for tree in trees if tree.best >= spliced.alpha - 1e-9]
        short = Loss(grown - len(good), "below alpha", f"no episode reached an outcome of {spliced.alpha:g}")
        revised = {(tree.env, tree.task) for tree in good if tree.revisions}
        barren = {(tree.env, tree.task) for tree in good} - revised
        own = [each for each in failures if (each.env, each.task) in barren] if spliced.failed_tasks else []
        losses = _faults(own, "splice", set())
        rest = len(barren) - sum(loss.amount for loss in losses)
        if rest:
            losses.append(Loss(rest, "no pair kept", "no path fell beta below a good one, or every pair was dropped"))
        stages.append(Stage("With a good path", len(good), [short] if short.amount else []))
        stages.append(Stage("With a revision", len(revised), losses))
    elif trees:
        solved = sum(tree.best == 1 for tree in trees)
        stages.append(Stage("Solved", solved, _losses({"not solved": grown - solved})))
    flaws = {name: int(search.number(name) or 0) for name in _SEARCH_FLAWS}
    flaws["unfinished_paths"] = int(search.number("unfinished_leaves") or 0)
    if spliced:
        flaws |= {"unfinished_paths": spliced.unfinished_paths, "trees that failed to splice": spliced.failed_tasks}
    imported = (search.model_extra or {}).get("counts")
    if isinstance(imported, dict):
        flaws |= {reason: count for reason, count in imported.items() if isinstance(count, int)}
    return FunnelGroup("Trees", stages, _losses(flaws))


def _pairs(spliced: SpliceResult) -> FunnelGroup:
    dropped = {reason: count for reason, count in spliced.dropped.items() if reason.split("_")[0] not in _OTHER_ROWS}
    revisions = spliced.revision - spliced.guided_revision
    kept = revisions + spliced.correction
    losses = _balanced(spliced.pairs, kept, _losses(dropped))
    replays = [
        Loss(count, result, f"in {env}, when replayed")
        for env, results in spliced.replay.items()
        for result, count in results.items()
        if count
    ]
    name = _own_revisions(spliced) + (" and corrections" if spliced.correction else "")
    return FunnelGroup("Pairs", [Stage("Pairs", spliced.pairs), Stage(name, kept, losses)], replays)


def _own_revisions(spliced: SpliceResult) -> str:
    return "The actor's own revisions" if spliced.guided_revision else "Revisions"


def _rows(spliced: SpliceResult) -> FunnelGroup:
    stages = [Stage(_own_revisions(spliced), spliced.revision - spliced.guided_revision)]
    kept = {
        "good": spliced.good - spliced.guided_good - spliced.hindsight - spliced.grafts,
        "hindsight": spliced.hindsight,
        "graft": spliced.grafts,
        "correction": spliced.correction,
        "verdict": spliced.verdict,
        "preference": spliced.preference,
        "guided": spliced.guided_revision + spliced.guided_good,
    }
    for kind, name in _OTHER_ROWS.items():
        dropped = {reason: count for reason, count in spliced.dropped.items() if reason.split("_")[0] == kind}
        stage = Stage(name, kept[kind], _losses(dropped))
        if stage.offered:
            stages.append(stage)
    guided = {"revisions": spliced.guided_revision, "good rows": spliced.guided_good}
    remarks = [Loss(count, kind, "of those that a guide wrote") for kind, count in guided.items() if count]
    return FunnelGroup("Rows", stages, remarks)


def _training(spliced: SpliceResult | None, trained: TrainResult) -> FunnelGroup:
    """Follow the rows into training. Counts of rows that were changed but kept, and of general rows, are remarks."""
    used = trained.sources.get("agent", trained.rows)
    own = min(used, trained.sources.get("agent_distinct", used))
    lost = {reason: count for reason, count in trained.dropped.items() if reason in _MEANINGS}
    stages, losses = [], _losses(lost)
    if spliced:
        name, offered = "Rows", spliced.revision + spliced.correction + spliced.good + spliced.verdict
        if trained.objective == "dpo":
            name, offered = "Preference pairs", spliced.preference
        stages.append(Stage(name, offered))
        if trained.earlier_rows:
            stages.append(Stage("Earlier good rows added", trained.earlier_rows))
        losses = _balanced(offered + trained.earlier_rows, own, losses)
    stages.append(Stage("Trained on", own, losses))
    if used > own:
        stages.append(Stage("Repeats, to fill the budget", used - own))
    if trained.sources.get("general"):
        stages.append(Stage("General rows added", trained.sources["general"]))
    remarks = _losses({reason: count for reason, count in trained.dropped.items() if reason not in lost})
    return FunnelGroup(
        "Training", stages, [*remarks, Loss(trained.trained_tokens, "trained tokens"), Loss(trained.steps, "steps")]
    )
