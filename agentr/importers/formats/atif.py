"""Harbor's Agent Trajectory Interchange Format. The task and the reward are in the result.json of a trial's folder."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from agentr.files import read_json
from agentr.importers.fields import Fields, first_value, one_of
from agentr.importers.logs import Format, LogFile, Logged, Part
from agentr.importers.messages import plain_text
from agentr.importers.rewards import named_reward

_PLAN = re.compile(r"(?:Analysis: (?P<analysis>.*?))?(?:(?:^|\n)Plan: (?P<plan>.*))?", re.DOTALL)
_UNPARSED = "Previous response had parsing errors"
_SUMMARY = "Performed context summarization"


def _read(file: LogFile) -> Iterator[Logged]:
    trial = _trial(file.path)
    scores = (trial.get("verifier_result") or {}).get("rewards") or {}
    reward = next(iter(scores.values())) if len(scores) == 1 else named_reward(scores)
    for row in file.rows:
        episode = Logged(task=trial.get("task_name"), id=row.get("session_id"), reward=reward, scores=scores)
        episode.parts = [_part(each, episode) for each in _with_continuations(row, file.path)]
        yield episode


def _trial(path: Path) -> Fields:
    result = path.absolute().parent.parent / "result.json"
    return dict(read_json(result)) if path.absolute().parent.name == "agent" and result.is_file() else {}


def _with_continuations(row: Fields, path: Path) -> Iterator[Fields]:
    """Follow a trajectory into the files beside it in which it goes on, after its context was summarised."""
    seen = {path.name}
    yield row
    while (name := Path(row.get("continued_trajectory_ref") or path).name) not in seen and path.with_name(
        name
    ).is_file():
        seen.add(name)
        row = read_json(path.with_name(name))
        yield row


def _part(row: Fields, episode: Logged) -> Part:
    agent, steps = row.get("agent") or {}, row["steps"]
    messages: list[Fields] = []
    summarised = False
    for step in steps:
        source = one_of(step["source"], ("system", "user", "agent"), "the source of a step")
        if source == "agent":
            if agent.get("name") == "terminus-2":
                step = _as_terminus_wrote_it(step, plain_text(steps[0]["message"]), episode)
            own = not step.get("is_copied_context") and step.get("llm_call_count") != 0
            episode.notes["not trained: reply to a summarised prompt that the log lacks"] += own and summarised
            messages += _reply_and_results(step, episode, trained=own and not summarised, last=step is steps[-1])
        elif source == "user" or all(message["role"] == "system" for message in messages):
            messages.append({"role": source, "content": step["message"]})
        else:
            episode.notes["left out: system step after the opening, which is a line of the log"] += 1
            summarised |= plain_text(step["message"]).startswith(_SUMMARY)
    return Part(messages, agent.get("tool_definitions"))


def _reply_and_results(step: Fields, episode: Logged, *, trained: bool, last: bool) -> Iterator[Fields]:
    calls = [
        {"id": call.get("tool_call_id"), "name": call["function_name"], "arguments": call.get("arguments") or {}}
        for call in step.get("tool_calls") or []
    ]
    reply = {"content": step.get("message"), "reasoning_content": step.get("reasoning_content"), "tool_calls": calls}
    yield reply | {"role": "assistant", "weight": trained}
    results = list((step.get("observation") or {}).get("results") or [])
    if len(results) < len(calls) and (results or not last):
        episode.notes["changed: call with no result of its own was given an empty one"] += len(calls) - len(results)
        results += [{}] * (len(calls) - len(results))
    for index, result in enumerate(results):
        content, extra = result.get("content") or "", (step.get("extra") or {}) | (result.get("extra") or {})
        failed = first_value(extra, "is_error", "tool_result_is_error") or plain_text(content).startswith(_UNPARSED)
        role = "tool" if index < len(calls) else "user"
        yield {"role": role, "content": content, "tool_call_id": result.get("source_call_id"), "is_error": bool(failed)}


def _as_terminus_wrote_it(step: Fields, prompt: str, episode: Logged) -> Fields:
    """Undo Terminus 2's rewriting of a reply into a message and calls, so that it has the form that its prompt asks."""
    calls, said = step.get("tool_calls") or [], _PLAN.fullmatch(plain_text(step.get("message")))
    if not said or not (calls or said[0]):
        return step
    if '"analysis"' not in prompt:
        if "<analysis>" in prompt:
            episode.skipped = "Terminus episode whose XML replies were rewritten (log them with raw_content)"
        return step
    reply: dict[str, Any] = said.groupdict("")
    reply["commands"] = [call["arguments"] for call in calls if call["function_name"] == "bash_command"]
    reply["task_complete"] = any(call["function_name"] == "mark_task_complete" for call in calls)
    episode.notes["changed: Terminus reply written as JSON again"] += 1
    return step | {"message": json.dumps(reply, indent=2, ensure_ascii=False), "tool_calls": None}


FORMAT = Format("atif", lambda row, _: str(row.get("schema_version")).upper().startswith("ATIF"), _read)
