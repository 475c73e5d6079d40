"""Turn a failed episode, and the tree of its replays, into a finding."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from agentr.chat.turns import Turn
from agentr.diagnosis.actions import Keywords
from agentr.diagnosis.failure import SURE, Failure, loop_start
from agentr.diagnosis.kinds import error_kind, has_failed, mistake_kind, tool_of
from agentr.search.estimates import confirms
from agentr.search.tree import Node
from agentr.store.diagnosis import Cause, Chance, Finding
from agentr.trajectory import Trajectory
from agentr.types import Ending, Task
from agentr.wording import amount

_LIKELY = 0.6  # the probability from which a step is named, though unconfirmed
_SHOWN_FROM = 3  # rollouts, for a chance to be shown


class Case(NamedTuple):
    """A finding, before the findings are grouped and their episodes numbered."""

    kind: str
    finding: Finding
    episode: Trajectory | None = None
    better: Trajectory | None = None


def plain_case(episode: Trajectory, cause: Cause, kind: str, detail: str) -> Case:
    """Make a finding that blames no step."""
    lost = 0.0 if episode.outcome is None else 1 - episode.outcome
    env, task = episode.task
    finding = Finding(env=env, task=task, cause=cause, outcome=episode.outcome, reward_lost=lost, detail=detail)
    return Case(kind, replace(finding, reason=episode.reason), episode)


def crashed_case(task: Task, kind: str, message: str) -> Case:
    return Case(kind, Finding(env=task.env, task=task.id, cause=Cause.CRASH, reward_lost=1.0, detail=message))


def unreplayed_case(episode: Trajectory, why: str) -> Case:
    if episode.ending is Ending.CONTEXT:
        detail = f"After {len(episode.turns)} replies, the conversation no longer fitted the model's context."
        return plain_case(episode, Cause.CONTEXT, "overflows the context", detail)
    return plain_case(episode, Cause.UNCLEAR, "not replayed to the end", why)


def replayed_case(episode: Trajectory, failure: Failure, keywords: Keywords) -> Case:
    step, confirmed = blamed_step(failure)
    case = _with_step(episode, failure, step, keywords) if step else _without_step(episode, failure)
    return case._replace(finding=replace(case.finding, confirmed=confirmed, chances=_chances(failure)))


def blamed_step(failure: Failure) -> tuple[Node | None, bool]:
    """Return the first harmful step, or else a likely one, and whether the rollouts confirm it."""
    tried = next((step for step in failure.steps if confirms(step.trial) and failure.better(step)), None)
    if tried:
        return tried, True
    step, probability = failure.likeliest
    own = failure.estimates.compare(step)
    if probability < _LIKELY or failure.in_loop(step) or not (own and own.drop > 0 and failure.better(step)):
        return None, False
    if probability >= SURE and failure.is_harmful(step):
        step = failure.first_harmful(step)
        return (None, False) if _was_only_the_last_turn_to_spare(failure, step) else (step, True)
    # Under a noisy reward, some reply always looks a little better.
    if _was_only_the_last_turn_to_spare(failure, step) or failure.estimates.noise:
        return None, False
    return step, False


def _was_only_the_last_turn_to_spare(failure: Failure, step: Node) -> bool:
    """Tell whether even the better reply needs all the turns left. Those wasted before it are as much at fault."""
    if failure.end.ending is not Ending.TURNS:
        return False
    limit = failure.end.depth
    quickest = min(failure.success_after(other).depth for other in failure.better(step))
    return quickest >= limit - limit // 10 and min(end.depth for end in failure.successes) < quickest


def _with_step(episode: Trajectory, failure: Failure, step: Node, keywords: Keywords) -> Case:
    others = failure.better(step)
    successes = [failure.success_after(other) for other in others]
    own = step.trial if confirms(step.trial) else failure.estimates.compare(step)
    assert own is not None
    index = step.depth - 1
    kind = mistake_kind(episode.turns[index:], [end.turns()[index:] for end in successes], keywords)
    detail = f"Other replies at step {step.depth} score {own.before:.2f} on average, and this one {own.after:.2f}."
    finding = replace(
        plain_case(episode, Cause.STEP, kind, detail).finding,
        step=step.depth,
        action=said(step.turn),
        better=said(others[0].turn),
        better_step=step.depth,
        before=own.before,
        after=own.after,
        rollouts=own.rollouts if own is step.trial else _rollouts_behind(failure, step),
    )
    return Case(kind, finding, episode, failure.tree.trajectory(successes[0]))


def _rollouts_behind(failure: Failure, step: Node) -> int:
    return step.visits + sum(other.visits for other in failure.estimates.others(step))


def said(turn: Turn) -> str:
    return turn.reply if turn.action is None else turn.action


def _without_step(episode: Trajectory, failure: Failure) -> Case:
    tree, replays = failure.tree, failure.tree.root.visits - 1
    solved = sum(end.visits for end in failure.successes)
    tally = f"{solved or 'None'} of {replays} replays did better."
    if not any(each.others for each in failure.evidence):
        tally = "Sampling gave the same reply at every step, so there was nothing to compare."
    if episode.ending is Ending.TURNS:
        kind, habit = out_of_turns(episode.turns)
        case = plain_case(episode, Cause.TURN_LIMIT, kind, f"{habit} {tally}")
    elif not solved:
        case = plain_case(episode, Cause.NEVER_SOLVED, never_solved(episode.turns), tally)
    elif failure.estimates.noise:
        case = plain_case(episode, Cause.UNCLEAR, "the reward varies for the same replies", tally)
    else:
        case = plain_case(episode, Cause.UNCLEAR, "no single step stands out", tally)
    best = max(failure.successes, key=lambda end: (end.turn.outcome, -end.depth), default=None)
    return case._replace(
        finding=replace(case.finding, rollouts=replays), better=tree.trajectory(best) if best else None
    )


def never_solved(turns: Sequence[Turn]) -> str:
    """Name the first of the errors that the episode ended in. One that it went on from may have been harmless."""
    ending = list(takewhile(lambda turn: turn.done or has_failed(turn), reversed(turns)))
    errors = list(filter(has_failed, ending))
    return f"never solved, after errors: {error_kind(errors[-1])}" if errors else "never solved"


def out_of_turns(turns: Sequence[Turn]) -> tuple[str, str]:
    """Name what an episode spent its turns on, and say it in a sentence."""
    start, errors = loop_start(turns), Counter(error_kind(turn) for turn in turns if has_failed(turn))
    if errors.total() >= len(turns) / 2:
        error, count = errors.most_common(1)[0]
        return f"turn limit, after errors: {error}", f"{errors.total()} of its {len(turns)} steps failed, {count} so."
    if start is None:
        return "turn limit", f"It was stopped after {amount(len(turns), 'turn')}."
    tool = Counter(map(tool_of, turns[start:])).most_common(1)[0][0]
    return f"turn limit, in a loop of {tool}", f"From step {start + 1} to {len(turns)}, it only repeats earlier steps."


def _chances(failure: Failure) -> list[Chance]:
    states, chance = [failure.tree.root, *failure.steps], failure.estimates.chance
    counted = zip(states, failure.rollouts, strict=False)
    measured = [Chance(state.depth, chance[state], count) for state, count in counted if count >= _SHOWN_FROM]
    return [*measured, Chance(failure.end.depth, chance[failure.end], 1 + len(failure.end.replayed))]
