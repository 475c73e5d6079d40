"""A refund desk as a user's agent, and a model that makes silent mistakes at its second step.

The prompt holds example replies. With the task's `keep`, the agent trims its history to that many exchanges.
"""

import json
import random
from urllib.request import Request, urlopen

PROMPT = [
    {"role": "system", "content": "You work at a refund desk. Look the order up, then refund it in cents."},
    {"role": "user", "content": "Are you open on Sundays?"},
    {"role": "assistant", "content": "Yes, from ten to four."},
    {"role": "user", "content": "Thanks!"},
    {"role": "assistant", "content": "You are welcome."},
]
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    for name, properties in (
        ("find_order", {"order": {"type": "string"}}),
        ("refund", {"order": {"type": "string"}, "cents": {"type": "number"}}),
    )
]


def agent(task, base_url, api_key):
    opening = [*PROMPT, {"role": "user", "content": f"Order {task['id']} arrived broken. Please refund it."}]
    exchanges, refund = [], None
    for _ in range(5):
        messages = opening + [message for exchange in exchanges[-task["keep"] :] for message in exchange]
        body = json.dumps({"model": "actor", "messages": messages, "tools": TOOLS}).encode()
        with urlopen(Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})) as answer:
            reply = json.load(answer)["choices"][0]["message"]
        if not reply.get("tool_calls"):
            return float(refund == {"order": task["id"], "cents": task["cents"]})
        (call,) = reply["tool_calls"]
        result = {"order": task["id"], "paid": task["cents"] / 100, "status": "delivered"}
        if call["function"]["name"] == "refund":
            refund = json.loads(call["function"]["arguments"])
            result = {"status": "refunded", **refund}
        exchanges.append([reply, {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)}])
    return 0.0


def model(request):
    """It refunds dollars for cents in two of five tries, and leaves out the order in one."""
    from agentr.chat.messages import Call
    from agentr.samplers.base import Completion

    last = request.messages[-1]
    if last.role == "user":
        return Completion("", calls=(Call("find_order", {"order": last.content.split()[1]}),))
    result = json.loads(last.content)
    if "paid" not in result:
        return "Your refund is on its way."
    right = {"order": result["order"], "cents": round(100 * result["paid"])}
    dollars, nameless = right | {"cents": result["paid"]}, {"cents": right["cents"]}
    arguments = random.Random(f"{request.seed} {right}").choice([right, right, dollars, dollars, nameless])
    return Completion("", calls=(Call("refund", arguments),))


def flags(folder, keep=0, tasks=3):
    rows = [
        {"id": f"{split[:2].upper()}{4100 + n}", "split": split, "cents": 1250 + 325 * n, "keep": keep}
        for split in ("train", "validation", "test")
        for n in range(tasks)
    ]
    path = folder / f"tasks-{keep}.jsonl"
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    program = f"envs.agent.function={__file__}:agent"
    return ["--env", "agent", "--set", program, "--set", f"envs.agent.tasks={path}"]
