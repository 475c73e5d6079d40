"""What happened, in the three sentences at the top of the page."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from agentr.evaluation.differences import REFERENCE, compare_actors
from agentr.report.charts import estimate
from agentr.report.contents import Contents
from agentr.report.dialogue import clipped
from agentr.report.figures import Comparison, Interval
from agentr.store.diagnosis import Cause, Diagnosis, has_diagnosis
from agentr.store.origin import origin_of
from agentr.store.plan import read_plan
from agentr.store.record import Record
from agentr.store.results import EvalResult, read_rl_train_result
from agentr.store.rl import RlFolder
from agentr.store.run import Run
from agentr.trajectory import Start
from agentr.wording import amount

_RESUME = ", and was stopped or is still going."


class Sentence(NamedTuple):
    topic: str
    lead: str  # what a reader in a hurry needs
    rest: str = ""
    tone: Literal["", "good", "bad"] = ""


def summary(contents: Contents) -> list[Sentence]:
    run, record = contents.run, contents.record
    if contents.comparison:
        return _of_comparison(contents.comparison, record)
    if run is None or record is None:
        return [_played(contents), _costliest(contents.diagnosis), _untrained(contents)]
    if RlFolder(run).folder.exists():
        return _of_rl(run, record, contents)
    adapters = [each.number for each in run.iterations() if each.adapter.exists()]
    only_diagnosed = has_diagnosis(run.folder) and not contents.evaluations
    if not adapters and (only_diagnosed or origin_of(run, record) == "logs"):
        return [_played(contents), _costliest(contents.diagnosis), _untrained(contents)]
    return [_adapter(run, adapters, contents), _run_gain(contents), _status(run, record, contents)]


def _played(contents: Contents) -> Sentence:
    evaluation, diagnosis = contents.evaluations.get(0), contents.diagnosis
    actor = clipped(diagnosis.actor) if diagnosis and diagnosis.actor else "The agent"
    if evaluation:
        lead = f"{actor} scores {estimate(evaluation.score, evaluation.interval)}"
        crashed = f", of which {evaluation.failed_tasks:,} crashed" if evaluation.failed_tasks else ""
        tasks = evaluation.tasks + evaluation.failed_tasks
        return Sentence("Score", lead, f" on {tasks:,} {evaluation.split} tasks{crashed}.")
    if diagnosis and diagnosis.replayed and diagnosis.score is not None:
        rest = f", and failed {diagnosis.failed:,} of {diagnosis.episodes:,} {diagnosis.split} tasks."
        return Sentence("Score", f"{actor} scores {diagnosis.score:.2f}", rest)
    if contents.played:
        return Sentence("Episodes", contents.played[0].tally.sentence)
    if diagnosis:
        return Sentence("Episodes", f"{diagnosis.failed:,} of {amount(diagnosis.episodes, 'episode')} failed.")
    return Sentence("Episodes", "None is stored.", " An older release imported these logs, and kept only the rows.")


def _costliest(diagnosis: Diagnosis | None) -> Sentence:
    if not (diagnosis and diagnosis.groups):
        return Sentence("Mistakes", "No failure was found to group.")
    group = next((each for each in diagnosis.groups if each.cause is Cause.STEP), None)
    if group is None:
        largest = diagnosis.groups[0]
        rest = f": the costliest group is “{clipped(largest.name, 150)}”, with {amount(largest.episodes, 'episode')}."
        return Sentence("Mistakes", "No step is to blame", rest)
    evidence = f"confirmed by replay in {group.confirmed:,}" if diagnosis.replayed else "not confirmed by replay"
    rest = f", in {group.episodes:,} of {diagnosis.failed:,} failed episodes ({evidence})"
    unexplained = sum(each.step is None for each in diagnosis.findings)
    rest += f"; in {unexplained:,}, no step is to blame." if unexplained else "."
    return Sentence("Mistakes", f"The costliest is “{clipped(group.name, 150)}”", rest)


def _untrained(contents: Contents) -> Sentence:
    if contents.diagnosis and not contents.diagnosis.finished:
        return Sentence(
            "Status",
            "The diagnosis has not finished",
            ": its budget ran out, and these are its findings so far.",
            "bad",
        )
    rest = "; agentr train makes one from the rows." if contents.catalog.total("row") else "."
    return Sentence("Status", "It finished and trained nothing", f", so there is no adapter{rest}")


def _adapter(run: Run, adapters: list[int], contents: Contents) -> Sentence:
    best = contents.standings.best
    if not adapters:
        return Sentence("Adapter", "There is no adapter yet.")
    if best is None:
        path = run.as_typed(run.iteration(adapters[-1]).adapter)
        return Sentence("Adapter", f"Use {path}", ", the newest: none was validated, so none is known to be the best.")
    if len(contents.standings.validations) == 1 and adapters[-1] > best:
        return Sentence("Adapter", "No trained adapter is validated yet", ", so none is known to beat the start.")
    if best not in adapters:
        return Sentence(
            "Adapter", "Keep the model that the run started from", ": no adapter beat it on validation tasks.", "bad"
        )
    source = f"iteration {best}" if best else "the warm start"
    path = run.as_typed(run.iteration(best).adapter)
    return Sentence("Adapter", f"Use {path}", f", from {source}, which did best on validation tasks.", "good")


def _run_gain(contents: Contents) -> Sentence:
    """Hold the adapter to use against the start. If that is the start itself, take the newest."""
    evaluations = contents.evaluations
    number = contents.shown or max(evaluations, default=0)
    return _gain(f"iteration {number}", evaluations, number)


def _gain(name: str, evaluations: Mapping[int, EvalResult], number: int) -> Sentence:
    first, last = evaluations.get(0), evaluations.get(number)
    if last is None or last.score is None:
        return Sentence(
            "Gain", "No gain was measured", ", since nothing is evaluated; agentr eval --against measures it."
        )
    if first is None or first.score is None or not number:
        return Sentence("Gain", "No gain was measured", f": only one actor is evaluated, and scores {last.score:.2f}.")
    scores = f"{name} scores {last.score:.2f} against {first.score:.2f} at the start"
    tasks = sorted(first.outcomes(Start.PLAIN).keys() | last.outcomes(Start.PLAIN).keys())
    paired = compare_actors(last, first, tasks) if tasks else {}
    if paired.get("difference") is None:
        return Sentence("Gain", scores.capitalize(), ", but they share no stored task, so the noise is unknown.")
    lead, tone = _difference(paired["difference"], paired["difference_interval"])
    tally = (
        f"{len(paired['won']):,} won and {len(paired['lost']):,} lost of {paired['paired_tasks']:,} {last.split} tasks"
    )
    return Sentence("Gain", lead, f": {scores} ({tally}; {_interval(paired['difference_interval'])}).", tone)


def _difference(mean: float, interval: Interval) -> tuple[str, Literal["", "good", "bad"]]:
    low, high = interval
    if low > 0:
        return f"A gain of {mean:.2f}, which exceeds the noise", "good"
    if high < 0:
        return f"A loss of {-mean:.2f}, which exceeds the noise", "bad"
    return f"A change of {mean:+.2f}, which is within the noise", ""


def _interval(interval: Interval) -> str:
    return f"paired 95% interval {interval[0]:+.2f} to {interval[1]:+.2f}"


def _status(run: Run, record: Record, contents: Contents) -> Sentence:
    """Only `self-train` evaluates, so a run without any evaluation is judged stage by stage."""
    plan, evaluations = read_plan(run), contents.evaluations
    wanted = record.settings.iters
    if plan and 0 in plan.tasks:
        wanted = plan.tasks.index(0)
    validated = contents.standings.validations
    if wanted in evaluations and (wanted in validated or not validated):
        rest = f" all its iterations ({wanted})"
        if wanted < record.settings.iters:
            rest = f" the {wanted} of {amount(record.settings.iters, 'iteration')} that its time allowed"
        failed = sum(line.failed_tasks for line in contents.metrics)
        return Sentence(
            "Status", "The run finished", rest + (f", but {amount(failed, 'task')} hit faults." if failed else ".")
        )
    stage, following = _last_stage(run)
    if evaluations:
        return Sentence("Status", "The run has not finished", f": {stage} of {wanted}{_RESUME}", "bad")
    if following:
        return Sentence("Status", "The run has not finished", f": {stage}, and next comes {following}.", "bad")
    return Sentence("Status", "Training finished", f": {stage}, and nothing is evaluated.")


def _last_stage(run: Run) -> tuple[str, str]:
    """Say how far the newest iteration got, and which command does its next stage."""
    for each in reversed(run.iterations()):
        search = run.metrics_of(each.number, "search")
        if each.evaluation.exists():
            return f"it got as far as evaluating iteration {each.number}", ""
        if each.adapter.exists():
            return f"it got as far as the adapter of iteration {each.number}", ""
        if each.samples.exists():
            return f"it got as far as the rows of iteration {each.number}", "agentr train"
        if each.tree_paths():
            whole = run.metrics_of(each.number, "import") or (search and search.missing_tasks <= search.failed_tasks)
            trees = "the trees" if whole else "some trees"
            return (
                f"it got as far as {trees} of iteration {each.number}",
                "agentr splice" if whole else "the rest of its search",
            )
    return "it has stored no stage", "the command that began it"


def _of_rl(run: Run, record: Record, contents: Contents) -> list[Sentence]:
    folder, last, wanted = RlFolder(run), run.iteration(1), record.settings.rl.steps
    kept = read_rl_train_result(last).step if last.train_report.exists() else None
    done = max((line.iteration for line in contents.metrics if line.stage == "rl"), default=0)
    best = folder.best_step()
    if best and best.step == 0:
        adapter = Sentence(
            "Adapter", "Keep the actor that RL started from", ": no step beat it on validation tasks.", "bad"
        )
    elif best:
        path = run.as_typed(last.adapter if best.step == kept else best.adapter)
        adapter = Sentence(
            "Adapter", f"Use {path}", f", from step {best.step}, which did best on validation tasks.", "good"
        )
    elif kept is None:
        adapter = Sentence("Adapter", "There is no final adapter yet", ", and no step is validated.")
    else:
        adapter = Sentence(
            "Adapter", f"Use {run.as_typed(last.adapter)}", f", from step {kept}; no step was validated."
        )
    gain = _gain(f"step {kept}", contents.evaluations, max(contents.evaluations, default=0))
    if 1 not in contents.evaluations:
        status = Sentence(
            "Status", "The run has not finished", f": it did {done} of {amount(wanted, 'step')}{_RESUME}", "bad"
        )
    elif done < wanted:
        status = Sentence("Status", "The run ended early", f", after {done} of {wanted} steps.", "bad")
    else:
        status = Sentence("Status", "The run finished", f" its {amount(done, 'step')}.")
    return [adapter, gain, status]


def _of_comparison(comparison: Comparison, record: Record | None) -> list[Sentence]:
    scored = {name: arm for name, arm in comparison.arms.items() if arm.score is not None}
    if not scored:
        return [Sentence("Status", "No arm has a score.")]
    name = max(scored, key=lambda name: (scored[name].score, name == REFERENCE))
    runs = [seed.run for seed in scored[name].seeds if seed.run]
    where = f"; its first seed's adapter is in {runs[0]}." if runs and name != "start" else "."
    rest = f", with {estimate(scored[name].score, scored[name].interval)}{where}"
    sentences = [Sentence("Adapter", f"The arm {clipped(name)} scores highest", rest)]
    leads = [each for each in comparison.differences if each.measure == "score" and each.difference is not None]
    closest = min(leads, key=lambda each: (each.arm != REFERENCE, each.difference), default=None)
    if closest and closest.difference is not None and closest.interval:
        lead, tone = _difference(closest.difference, closest.interval)
        rest = (
            f": {closest.arm} against {closest.baseline}, the best of the other arms ({_interval(closest.interval)})."
        )
        sentences.append(Sentence("Gain", lead, rest, tone))
    else:
        sentences.append(Sentence("Gain", "No gain was measured", ": there is no pair of arms."))
    done = len(comparison.seeds)
    if record is None:
        return [*sentences, Sentence("Status", f"Seeds done: {done}", "; without its runs, the plan is unknown.")]
    wanted = record.settings.compare.seeds
    if done < wanted:
        return [
            *sentences,
            Sentence(
                "Status",
                "The comparison has not finished",
                f": it did {done} of {amount(wanted, 'seed')}{_RESUME}",
                "bad",
            ),
        ]
    return [*sentences, Sentence("Status", "The comparison finished", f", with seeds: {done}.")]
