"""OpenHands' events: a list of them, a folder with a file for each, or the `history` of an evaluation's output.jsonl.

An event's own `message` is a label for the screen, and its `args` are a translation of the call, so the reply is read
from the model's response. The events of the agent SDK, which have a `kind`, hold the call itself.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentr.files import read_json
from agentr.importers.exchanges import object_in
from agentr.importers.fields import Fields, number_of, one_of, word
from agentr.importers.logs import Format, LogFile, Logged, Part
from agentr.importers.rewards import reported

_EVENT_FILE = re.compile(r"(?:event-)?(\d+)(?:-[\w-]+)?\.json")
_NO_CALLS = ("change_agent_state", "recall", "null", "condensation_request")
_STILL_RUNNING = -1


def _recognises(row: Fields, _: Path) -> bool:
    if "instance_id" in row and "history" in row:
        return not any(isinstance(item, dict) and "role" in item for item in row["history"] or [])
    return row.keys() >= {"id", "source"} and bool(row.keys() & {"action", "observation", "kind"})


def _read(file: LogFile) -> Iterator[Logged]:
    for row in file.rows:
        if "history" in row:
            yield _evaluated(row, file.path)
        elif file.path.parent.name != "events" or not (numbered := _EVENT_FILE.fullmatch(file.path.name)):
            yield replace(_episode([row, *file.rows]), id=file.path.stem)
        elif int(numbered[1]) == 0:  # the first file stands for its folder
            found = filter(None, (_EVENT_FILE.fullmatch(path.name) for path in file.path.parent.iterdir()))
            episode = _episode(
                read_json(file.path.with_name(each[0])) for each in sorted(found, key=lambda m: int(m[1]))
            )
            episode.task = file.path.absolute().parent.parent.name
            yield episode


def _evaluated(row: Fields, path: Path) -> Logged:
    pairs = (item if isinstance(item, list) else [item] for item in row["history"] or [])  # older ones come in pairs
    episode = _episode(event for pair in pairs for event in pair)
    result = object_in(row.get("test_result"))
    episode.task = row["instance_id"]
    episode.scores = row | result | object_in(result.get("report")) | object_in(row.get("report"))
    episode.reward = episode.scores.get("resolved", reported(path, episode.task))
    return episode


def _episode(events: Iterable[Fields]) -> Logged:
    dialogue = _Dialogue()
    for event in events:
        if "kind" in event:
            dialogue.add_sdk_event(event)
        elif "action" in event:
            dialogue.add_action(event)
        else:
            dialogue.add_observation(event)
    dialogue.episode.parts = [Part(dialogue.messages, dialogue.tools)]
    return dialogue.episode


class _Dialogue:
    def __init__(self) -> None:
        self.episode = Logged()
        self.messages: list[Fields] = []
        self.tools: Any = None
        self._calls: dict[Any, str] = {}  # an action's id to that of its call
        self._waiting: list[str] = []  # the last reply's calls that have no result yet
        self._response: Any = None
        self._condensed = False

    def add_action(self, event: Fields) -> None:
        action, arguments = word(event["action"]), event.get("args") or {}
        source = one_of(event["source"], ("agent", "user", "environment"), "the source of an event")
        metadata = event.get("tool_call_metadata") or {}
        if action == "system":
            self.tools = arguments.get("tools")
            self._say({"role": "system", "content": arguments["content"]})
        elif action == "condensation":
            self._condensed = True
        elif metadata:
            self._calls[event["id"]] = metadata["tool_call_id"]
            if metadata["tool_call_id"] not in self._waiting and metadata["model_response"] != self._response:
                self._response = metadata["model_response"]
                self._reply(self._response["choices"][0]["message"])
        elif action == "message" and source == "agent":
            self._reply({"content": arguments["content"]})
        elif action == "message":
            self._say({"role": "user", "content": arguments["content"]})
        elif source == "agent" and action not in _NO_CALLS:
            self.episode.notes["changed: action written as a call, since the log lacks the model's reply"] += 1
            id = self._calls[event["id"]] = str(event["id"])
            call = {"id": id, "name": action, "arguments": {k: v for k, v in arguments.items() if k != "thought"}}
            self._reply({"content": arguments.get("thought"), "tool_calls": [call]})

    def add_observation(self, event: Fields) -> None:
        extras = event.get("extras") or {}
        code = number_of((extras.get("metadata") or extras).get("exit_code") or 0)
        failed = event["observation"] == "error" or bool(code) or event.get("success") is False
        id = (event.get("tool_call_metadata") or {}).get("tool_call_id") or self._calls.get(event.get("cause"))
        if id in self._waiting and event["observation"] not in ("null", "agent_state_changed"):
            self._result(id, event.get("content"), failed=failed and code != _STILL_RUNNING)
        elif event["observation"] == "error" and not self._waiting:  # of a reply that was not kept
            self._say({"role": "user", "content": event["content"]})

    def add_sdk_event(self, event: Fields) -> None:
        match event:
            case {"kind": "SystemPromptEvent"}:
                self.tools = [tool for tool in event.get("tools") or [] if "function" in tool]
                parts = filter(None, (event["system_prompt"], event.get("dynamic_context")))
                self._say({"role": "system", "content": "\n\n".join(part["text"] for part in parts)})
            case {"kind": "MessageEvent", "llm_message": {"role": "assistant"} as message}:
                self._reply(message)
            case {"kind": "MessageEvent", "llm_message": message}:
                self._say({"role": "user", "content": [*message["content"], *(event.get("extended_content") or [])]})
            case {"kind": "ActionEvent", "tool_call": call} if (
                self._waiting and event["llm_response_id"] == self._response
            ):
                self._waiting.append(call["id"])
                next(each for each in reversed(self.messages) if each["role"] == "assistant")["tool_calls"].append(call)
            case {"kind": "ActionEvent", "tool_call": call}:
                self._response = event["llm_response_id"]
                self._reply(event | {"content": event.get("thought"), "tool_calls": [call]})
            case {"kind": "ObservationEvent", "observation": seen}:
                failed = seen.get("is_error") or number_of(seen.get("exit_code") or 0) not in (0, _STILL_RUNNING)
                self._result(event["tool_call_id"], seen.get("content") or seen.get("output"), failed=failed)
            case {"kind": "AgentErrorEvent", "error": text} | {
                "kind": "UserRejectObservation",
                "rejection_reason": text,
            }:
                self._result(event["tool_call_id"], text, failed=True)
            case {"kind": "Condensation"}:
                self._condensed = True

    def _say(self, message: Fields) -> None:
        for id in list(self._waiting):  # such as `finish`, when the user writes again
            self.episode.notes["changed: call with no result of its own was given an empty one"] += 1
            self._result(id, "", failed=False)
        self.messages.append(message)

    def _reply(self, message: Fields) -> None:
        self.episode.notes["not trained: reply to a summarised prompt that the log lacks"] += self._condensed
        own = {key: message.get(key) for key in ("content", "reasoning_content", "tool_calls")}
        self._say(own | {"role": "assistant", "weight": not self._condensed})
        self._waiting = [call["id"] for call in message.get("tool_calls") or []]

    def _result(self, id: str, content: Any, *, failed: bool) -> None:
        if id in self._waiting:
            self._waiting.remove(id)
            self.messages.append({"role": "tool", "tool_call_id": id, "content": content or "", "is_error": failed})


FORMAT = Format("openhands", _recognises, _read)
