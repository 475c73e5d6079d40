"""Does the chat template work, do replies parse, and what will the full run cost?"""

import asyncio
from collections import Counter
from datetime import date
from typing import Any

from agentr.chat.grammar import DEFAULT_GRAMMAR
from agentr.chat.messages import Conversation, Message
from agentr.chat.replies import answer_start, format_reply
from agentr.commands.check.environment import report_fault
from agentr.commands.check.findings import Findings
from agentr.commands.check.transcripts import Script
from agentr.config import ModelSpec, Search, Settings, WarmStart, scheduled
from agentr.envs.contract import Hooks
from agentr.errors import EnvironmentFault, UsageError
from agentr.model.source import load_text
from agentr.revise.evidence import ValueJudge
from agentr.revise.judges import EndJudge, Judge
from agentr.revise.like_steps import LikeSteps
from agentr.revise.measured import MeasuredJudge
from agentr.revise.splicer import Splicer
from agentr.revise.tree_rows import tree_rows
from agentr.runtime.environments import Environments, least_good
from agentr.runtime.policy import Model, Policy
from agentr.stages.pilot import ENVIRONMENT_WORK, Pilot, run_pilot
from agentr.types import Task

_PILOT_TREES = 3  # for each environment
_PILOT_SECONDS = 40.0
_PARSED_SHARE = 0.8


def pilot_scripts(pilot: Pilot, env: str) -> list[Script]:
    """Return the best episode of each tree, for the environment's own checks."""
    ends = ((tree, max(tree.nodes, key=lambda n: (n.turn.outcome, n.depth))) for tree in pilot.trees)
    return [
        Script(tree.task, tree.seed, [turn.action for turn in end.turns() if turn.action])
        for tree, end in ends
        if tree.env == env
    ]


def check_template(spec: ModelSpec, today: date, findings: Findings) -> None:
    if spec.backend == "openai":
        findings.notes.append("The server applies the chat template, so it was not checked.")
        return
    remedy = "Use an instruction-tuned model, or give its tokenizer a chat template."
    replies = [format_reply("north"), format_reply("south", "That was wrong."), format_reply("east")]
    messages = [Message("system", "Find the exit."), Message("user", "A hall.")]
    for index, reply in enumerate(replies):
        messages += (Message("assistant", reply, index > 0), Message("user", f"Room {index}."))
    try:
        template = load_text(spec, today).template
        rows = template.rows(Conversation(tuple(messages[:-1])))
    except UsageError as error:
        findings.problem("chat template", str(error), remedy)
        return
    trained = template.decode([id for row in rows for id, loss in zip(row.ids, row.trained, strict=True) if loss])
    if "north" in trained or "Room" in trained or not all(reply in trained for reply in replies[1:]):
        findings.problem("chat template", f"It would train {trained!r}, not the marked replies alone.", remedy)
    if len(rows) > 1:
        findings.notes.append("The chat template rewrites history, so each trained turn is a sequence of its own.")
    findings.pass_unless_failed("chat template", "loss falls on the marked replies alone")


async def try_search(model: Model, pools: Environments, full: Search, tasks: list[Task], findings: Findings) -> Pilot:
    """Grow a few small trees, and then the same at full size, if that fits in the time left."""
    chosen = [task for name in pools for task in [t for t in tasks if t.env == name][:_PILOT_TREES]]
    small = full.model_copy(update={"simulations": 1, "rollouts": min(full.rollouts, 2)})
    pilot = await run_pilot(model, pools, chosen, small, _PILOT_SECONDS)
    _report_faults(pilot, findings)
    left = _PILOT_SECONDS - pilot.seconds
    if small != full and len(pilot.trees) == len(chosen) and pilot.seconds * pilot.scale(full) < left:
        larger = await run_pilot(model, pools, chosen, full, left)
        _report_faults(larger, findings)
        if len(larger.trees) == len(chosen):
            return larger
    return pilot


def _report_faults(pilot: Pilot, findings: Findings) -> None:
    for task, fault in pilot.faults:
        if isinstance(fault, EnvironmentFault):
            report_fault(findings, task.env, fault)
        else:
            findings.problem("requests", str(fault), "See the server's log.")


async def check_thinking(policy: Policy, seed: int, warm_start: WarmStart, pilot: Pilot, findings: Findings) -> None:
    """Where many replies were cut off, see whether the model was still reasoning."""
    sampling, cut, calls = policy.spec.sampling, pilot.counts["replies_truncated"], pilot.counts["model_calls"]
    if cut <= (1 - _PARSED_SHARE) * calls:
        return
    replies = await asyncio.gather(*(
        policy.actor(task).complete(opening, seed, sampling.reply_tokens, sampling.temperature)
        for task, opening in pilot.openings.items()
    ))  # fmt: skip
    if not any(each and each.cut_short and (each.reasoning or answer_start(each.text) is None) for each in replies):
        return
    problem = f"The model thinks first, and {cut} of {calls} replies were cut off at {sampling.reply_tokens} tokens."
    remedy = (
        "Turn thinking off with --set sampling.template.enable_thinking=false, or raise sampling.max_tokens and "
        "splice.judge_max_tokens to some thousands."
    )
    if warm_start.demonstrations or warm_start.data:
        findings.notes.append(f"{problem} The warm start may change that. If not: {remedy}")
    else:
        findings.problem("thinking", problem, remedy)


def _warm_start_advice(pools: Environments) -> str:
    """Advise only a warm start that these environments accept."""
    if any(pool.offers(Hooks.demonstration) for pool in pools.values()):
        return "Use a stronger model, or a warm start: --set warm_start.demonstrations=10"
    return "Use a stronger model, or a warm start on a file of good episodes: --set warm_start.data=FILE"


def check_replies(pools: Environments, settings: Settings, pilot: Pilot, findings: Findings) -> None:
    counts = pilot.counts
    for env, protocol in sorted({(tree.env, tree.tool_protocol) for tree in pilot.trees if tree.tool_protocol}):
        way = "native, in the model's own form" if protocol == "native" else "text"
        findings.notes.append(f"Tool calls in {env} are {way}.")
    if counts["context_overflows"]:
        problem = f"{counts['context_overflows']} pilot rollouts overflowed the context."
        findings.problem("context", problem, "Raise sampling.context, or lower search.depth.")
    calls, cut_off = counts["model_calls"], counts["replies_truncated"]
    if not calls:
        return
    share = 1 - counts["replies_without_action"] / calls
    parsed = f"{share:.0%} of {calls} replies hold an action"
    if settings.warm_start.demonstrations or settings.warm_start.data:
        findings.notes.append(f"The pilot ran before the warm start, so its figures are rough; {parsed}.")
        return
    if share < _PARSED_SHARE:
        remedy = "Ask for the reply format in the instructions"
        if all(pool.grammar is DEFAULT_GRAMMAR for pool in pools.values()):
            remedy = "Ask for 'Action: ...' in the instructions"
        if cut_off > counts["replies_without_action"] / 2:
            remedy += ", and raise sampling.max_tokens"
        findings.problem("replies", f"Only {parsed}.", f"{remedy}. {_warm_start_advice(pools)}")
    elif cut_off > (1 - _PARSED_SHARE) * calls:
        # An agent's program takes any text as an action, even an unfinished one.
        findings.notes.append(
            f"{cut_off} of {calls} replies were cut off, and would not be trained. Raise sampling.max_tokens."
        )
    findings.pass_unless_failed("replies", parsed)


async def _pilot_rows(pools: Environments, settings: Settings, pilot: Pilot, findings: Findings) -> float:
    """Estimate the rows that the pilot's trees would give at full size, by the run's own judge."""
    like_steps, expected = LikeSteps(), 0.0
    for tree in pilot.trees:
        like_steps.add(tree)
    if settings.splice.judge == "actor":
        findings.notes.append("The forecast of samples cuts by the trees' values, and asks no model.")
    for tree in pilot.trees:
        alphas = [least_good(pools[tree.env], alpha) for alpha in settings.splice.alpha]
        splice = settings.splice.model_copy(update={"alpha": alphas})
        splicer = Splicer(tree, splice, 1, settings.seed)
        judge: Judge = ValueJudge(tree, splice)
        if splice.judge == "measured":
            judge = MeasuredJudge(tree, like_steps, splicer.alpha)
        elif splice.judge == "end":
            judge = EndJudge()
        kinds = Counter[str](row.kind for row in (await tree_rows(splicer, judge)).samples)
        scale = pilot.scale(settings.search)
        expected += min(splice.max_pairs, (kinds["revision"] + kinds["correction"]) * scale)
        expected += min(splice.max_good, kinds["good"] * scale)
    return expected


def _no_samples(pools: Environments, settings: Settings, pilot: Pilot) -> str:
    """Say why the pilot's trees gave no row, and what to do."""
    best = max(tree.best_outcome for tree in pilot.trees)
    alpha = scheduled(settings.splice.alpha, 1)
    if all(tree.best_outcome < least_good(pools[tree.env], alpha) for tree in pilot.trees):
        why = f"No pilot tree reached alpha {alpha} (best {best:.2f}), and training needs successes."
        if settings.warm_start.demonstrations or settings.warm_start.data:
            return f"{why} The warm start may change that."
        return f"{why} Add easier tasks, and check the reward with agentr play. {_warm_start_advice(pools)}"
    if pilot.counts["replies_truncated"]:
        return "The pilot's successes hold replies that were cut off, and so give no row. Raise sampling.max_tokens."
    return "The pilot's successes gave no row. Run build-trees and splice on a few tasks: splice counts the reasons."


async def forecast(
    pools: Environments, settings: Settings, pilot: Pilot, tasks: int, findings: Findings
) -> dict[str, Any]:
    """Scale the pilot's means to the full search. Judging and training come on top."""
    search = settings.search
    per_tree = pilot.scale(search) / pilot.started
    if search.max_calls and pilot.counts["model_calls"]:
        per_tree = min(per_tree, search.max_calls / pilot.counts["model_calls"])
    samples = await _pilot_rows(pools, settings, pilot, findings) / max(1, len(pilot.trees))
    if pilot.trees and not samples:
        findings.notes.append(f"Expect few samples. {_no_samples(pools, settings, pilot)}")
    if len(pilot.trees) < pilot.started:
        findings.notes.append(
            f"Only {len(pilot.trees)} of {pilot.started} pilot trees finished: the forecast is a floor."
        )
    trees = tasks * max(1, settings.iters)
    figures = {
        key: pilot.counts[key] for key in ("model_calls", "prompt_tokens", "completion_tokens", *ENVIRONMENT_WORK)
    }
    scaled = {key: round(value * per_tree * trees) for key, value in (figures | {"seconds": pilot.seconds}).items()}
    return {"iterations": max(1, settings.iters), "trees": trees, **scaled, "samples": round(samples * trees)}
