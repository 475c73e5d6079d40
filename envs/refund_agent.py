"""An agent with three tools, which refunds an order or declines to. It needs only the standard library.

Diagnose it with: agentr diagnose --config configs/refunds.toml, while envs/scripted_clerk.py stands in for a model.
"""

import json
from urllib.request import Request, urlopen

INSTRUCTIONS = "Look the order up. Refund it in cents if it is at most 30 days old, and otherwise decline."
ARGUMENTS = {
    "find_order": {"order": {"type": "string"}},
    "refund": {"order": {"type": "string"}, "cents": {"type": "number"}},
    "decline": {"order": {"type": "string"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    for name, properties in ARGUMENTS.items()
]


def ask(messages: list[dict], base_url: str, api_key: str) -> dict:
    body = json.dumps({"model": "clerk", "messages": messages, "tools": TOOLS}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    with urlopen(Request(f"{base_url}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]


def run(task: dict, base_url: str, api_key: str) -> float:
    """One episode. The reward is 1 if the customer was paid exactly what they are owed."""
    request = f"Order {task['id']} arrived broken. Please refund it."
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": request}]
    owed, paid = task["cents"] if task["days"] <= 30 else 0, 0
    for _ in range(6):
        reply = ask(messages, base_url, api_key)
        messages.append(reply)
        if not reply.get("tool_calls"):
            return float(paid == owed)
        for call in reply["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            result = {"status": "done"}
            if name == "find_order":
                result = {"order": task["id"], "dollars": task["cents"] / 100, "days_old": task["days"]}
            elif name == "refund":
                paid += arguments.get("cents", 0)
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return 0.0
