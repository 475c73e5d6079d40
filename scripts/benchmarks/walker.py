"""One small agent as a function, as a command and as an MCP server. It must walk six steps, and one way is a wall.

It uses the standard library alone, so that no client library hides what Agent-R adds.
"""

import json
import os
import sys
from typing import Any

STEPS = 6
PROMPT = "Walk six steps, and then say that you are there."
PARAMETERS = {"type": "object", "properties": {"way": {"type": "string"}}, "required": ["way"]}
TOOLS = [{"type": "function", "function": {"name": "walk", "description": "Take a step.", "parameters": PARAMETERS}}]


def choose(turn: int, seed: int) -> str | None:
    """Return the scripted model's way, or None for its answer. About half of its episodes succeed."""
    if turn >= STEPS:
        return None
    return "south" if seed % 10 == 0 else ("north", "east")[seed % 2]


def walk(way: str) -> str:
    return "A wall is in the way." if way == "south" else f"You walk {way}."


def reward(messages: list[dict[str, Any]]) -> float:
    return float(sum(each["role"] == "tool" and each["content"].startswith("You walk") for each in messages) >= STEPS)


def play(task: dict[str, Any], base_url: str, api_key: str) -> float:
    from http.client import HTTPConnection

    _, _, host, path = base_url.split("/", 3)
    connection, headers = HTTPConnection(host), {"Authorization": f"Bearer {api_key}"}
    messages = [{"role": "user", "content": task["prompt"]}]
    try:
        while True:
            body = json.dumps({"model": "actor", "messages": messages, "tools": TOOLS}).encode()
            connection.request("POST", f"/{path}/chat/completions", body, headers)
            messages.append(reply := json.load(connection.getresponse())["choices"][0]["message"])
            if not reply.get("tool_calls"):
                return reward(messages)
            call = reply["tool_calls"][0]
            result = walk(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    finally:
        connection.close()


def serve_tools() -> None:
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        given, answer = request.get("params", {}), {"jsonrpc": "2.0", "id": request["id"]}
        if request["method"] == "initialize":
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "walker", "version": "1"}}
            answer["result"] = {"protocolVersion": given["protocolVersion"], **about}
        elif request["method"] == "tools/list":
            answer["result"] = {"tools": [{"name": "walk", "description": "Take a step.", "inputSchema": PARAMETERS}]}
        elif request["method"] == "tools/call":
            answer["result"] = {"content": [{"type": "text", "text": walk(**given["arguments"])}]}
        else:
            answer["error"] = {"code": -32601, "message": "Method not found"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["mcp"]:
        serve_tools()
    else:
        print(play(json.loads(os.environ["AGENTR_TASK"]), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]))
