"""A stand-in for a model server, so that `agentr diagnose` can be tried without a model.

It plays envs/refund_agent.py, and makes two mistakes that cause no error: it gives dollars where cents are wanted, and
it refunds orders that are too old. Start it with: python envs/scripted_clerk.py [PORT]
"""

import json
import random
import sys

from aiohttp import web


def call(name: str, **arguments: object) -> dict:
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"content": None, "tool_calls": [{"id": name, "type": "function", "function": function}]}


def reply(last: dict, seed: int | None) -> dict:
    if last["role"] == "user":
        return call("find_order", order=last["content"].split()[1])
    found = json.loads(last["content"])
    if "order" not in found:
        return {"content": "I have dealt with your order."}
    order, dollars = found["order"], found["dollars"]
    careful = random.Random(f"{seed} {order}").random() < 0.5
    if found["days_old"] <= 30:
        return call("refund", order=order, cents=round(100 * dollars) if careful else dollars)
    return call("decline", order=order) if careful else call("refund", order=order, cents=round(100 * dollars))


async def complete(request: web.Request) -> web.Response:
    body = await request.json()
    seed = body.get("seed") if body.get("temperature") else None
    message = {"role": "assistant", **reply(body["messages"][-1], seed)}
    return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]) if sys.argv[1:] else 8765, print=None)
