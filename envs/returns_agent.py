"""An agent on the plain `openai` client, which knows nothing of Agent-R. It takes back what a customer has ordered.

Train it with: agentr self-train --config configs/agent-cpu.toml
"""

import json
import os

from openai import OpenAI

MAX_TURNS = 4
INSTRUCTIONS = """Take back the customer's order. End each reply with one command:
find NAME
status ORDER
cancel ORDER (if packed)
recall ORDER (if shipped)
refund ORDER (if delivered)"""
NEEDS = {"cancel": "packed", "recall": "shipped", "refund": "delivered"}


class Shop:
    def __init__(self, task: dict) -> None:
        self.customer, self.order, self.status = task["customer"], task["order"], task["status"]
        self.checked = self.taken_back = False

    def run(self, command: str) -> str:
        verb, _, argument = command.partition(" ")
        if verb == "find":
            return f"{argument} has order {self.order}." if argument == self.customer else "Error: no such customer."
        if verb != "status" and verb not in NEEDS:
            return "Error: no such command."
        if argument != self.order:
            return "Error: no such order."
        if verb == "status":
            self.checked = True
            return f"Order {self.order} is {self.status}."
        if not self.checked:
            return "Error: check its status first."
        if self.status != NEEDS[verb]:
            return f"Error: order {self.order} is {self.status}."
        self.taken_back = True
        return "Done."


def opening(task: dict) -> list[dict]:
    request = f"{task['customer']} does not want the {task['item']}."
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": request}]


def run(task: dict, base_url: str | None = None, api_key: str | None = None) -> float:
    """One episode. The reward is 1 if the order was taken back."""
    shop, messages = Shop(task), opening(task)
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            answer = client.chat.completions.create(model="actor", messages=messages, temperature=0, max_tokens=32)
            reply = answer.choices[0].message.content or ""
            result = shop.run(reply.strip().rpartition("\n")[2].strip())
            if shop.taken_back:
                break
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
    return float(shop.taken_back)


if __name__ == "__main__":  # the client finds OPENAI_BASE_URL and OPENAI_API_KEY by itself
    print(run(json.loads(os.environ["AGENTR_TASK"])))
