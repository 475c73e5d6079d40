"""A chat server that calls tools only natively, and rejects what OpenAI's rejects."""

import json
import uuid

from aiohttp import web

from tests.samplers.fake_server import FakeServer, chat, error

FIELDS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "weight"}


def malformed(body):
    """What is wrong with a request or a fine-tuning row, or None."""
    waiting, seen = [], set()
    for message in body["messages"]:
        if unknown := message.keys() - FIELDS:
            return f"unknown fields {unknown}"
        if "<tool_" in (message.get("content") or "") and message.get("weight") != 0:  # a garbled call stays text
            return "a call or a result written as text"
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return "a result that answers no call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a call without its result"
        for call in message.get("tool_calls", []):
            if call["id"] in seen or not isinstance(json.loads(call["function"]["arguments"]), dict):
                return "a repeated id, or arguments that are no object"
            if call["function"]["name"] not in {tool["function"]["name"] for tool in body.get("tools", [])}:
                return "a call to a tool that is not listed"
            seen.add(call["id"])
            waiting.append(call["id"])
    return "a call without its result" if waiting else None


def calling(*calls, reasoning=None):
    """A reply with these (name, arguments), under ids that never repeat."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    wrapped = [{"id": uuid.uuid4().hex, "type": "function", "function": function} for function in functions]
    return chat(None, "tool_calls", tool_calls=wrapped, reasoning_content=reasoning)


class StrictServer(FakeServer):
    """Replies with `policy(body)`. Without `takes_tools`, it refuses them in vLLM's words."""

    def __init__(self, policy):
        super().__init__()
        self.policy, self.takes_tools, self.rejected = policy, True, []

    async def answer(self, request):
        body = await request.json()
        if "tools" in body and not self.takes_tools:
            return error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
        if "tools" in body and (problem := malformed(body)):
            self.rejected.append(problem)
            return error(400, problem)
        self.bodies.append(body)
        return web.json_response(self.policy(body))
