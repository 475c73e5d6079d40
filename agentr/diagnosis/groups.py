"""Group findings by their kind, rank the groups, and hold them against another diagnosis."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from agentr.diagnosis.findings import Case
from agentr.errors import UsageError
from agentr.evaluation.measures import mean_or_none
from agentr.store.diagnosis import Against, Diagnosis, Group, GroupChange, Trend
from agentr.trajectory import Trajectory
from agentr.types import Task


def diagnosis_of(cases: Sequence[Case], played: Sequence[Trajectory]) -> tuple[Diagnosis, list[Trajectory]]:
    """Group the findings on the episodes `played`. Also return the episodes that the findings point at."""
    several = len({case.finding.env for case in cases}) > 1
    members: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        members[f"{case.finding.env}: {case.kind}"].append(case)
    groups = [_group(key if several else own[0].kind, key, own) for key, own in members.items()]
    groups.sort(key=lambda group: (-group.reward_lost, -group.episodes, -group.confirmed, group.key))
    places: dict[int, int] = {}  # by identity, since one logged success may serve many findings
    episodes: list[Trajectory] = []

    def place(episode: Trajectory | None) -> int | None:
        if episode is None:
            return None
        if id(episode) not in places:
            places[id(episode)] = len(episodes)
            episodes.append(episode)
        return places[id(episode)]

    findings = [
        replace(case.finding, group=index, episode=place(case.episode), better_episode=place(case.better))
        for index, group in enumerate(groups)
        for case in sorted(members[group.key], key=lambda case: not case.finding.confirmed)
    ]
    crashed = [Task(case.finding.env, case.finding.task) for case in cases if case.episode is None]
    ids: dict[str, list[str]] = defaultdict(list)
    for env, task in dict.fromkeys([*(episode.task for episode in played), *crashed]):
        ids[env].append(task)
    diagnosis = Diagnosis(
        episodes=len(played) + len(crashed),
        failed=len(findings),
        requests=0,
        findings=findings,
        groups=groups,
        score=mean_or_none([*(each.outcome for each in played if each.outcome is not None), *[0.0] * len(crashed)]),
        replayed=False,
        played=dict(ids),
    )
    return diagnosis, episodes


def _group(name: str, key: str, cases: Sequence[Case]) -> Group:
    findings = [case.finding for case in cases]
    return Group(
        name=name,
        key=key,
        cause=findings[0].cause,
        tasks=list(dict.fromkeys(finding.task for finding in findings)),
        episodes=len(findings),
        confirmed=sum(finding.confirmed for finding in findings),
        reward_lost=round(math.fsum(finding.reward_lost for finding in findings), 6),
    )


def tasks_of(diagnosis: Diagnosis) -> set[Task]:
    return {Task(env, id) for env, ids in diagnosis.played.items() for id in ids}


def require_shared_tasks(name: str, other: Diagnosis, tasks: Sequence[Task]) -> None:
    if tasks_of(other).isdisjoint(tasks):
        raise UsageError(f"--against {name} holds none of these tasks. Diagnose both on the same ones.")


def against(name: str, then: Diagnosis, now: Diagnosis) -> Against:
    """Count each group in both, on the tasks that both played. Logs seldom share tasks, and are then counted whole."""
    shared = tasks_of(then) & tasks_of(now)

    def counts(diagnosis: Diagnosis) -> Counter[str]:
        own = (each for each in diagnosis.findings if not shared or Task(each.env, each.task) in shared)
        return Counter(diagnosis.groups[each.group].key for each in own)

    old, new = counts(then), counts(now)
    names = {group.key: group.name for group in (*then.groups, *now.groups)}
    changes = [
        GroupChange(name=names[key], then=old[key], now=new[key], trend=_trend(old[key], new[key])) for key in old | new
    ]
    return Against(name=name, tasks=len(shared), groups=sorted(changes, key=lambda each: each.now - each.then))


def _trend(then: int, now: int) -> Trend:
    if not (then and now):
        return Trend.NEW if now else Trend.MENDED
    if then == now:
        return Trend.SAME
    return Trend.MORE if now > then else Trend.FEWER
