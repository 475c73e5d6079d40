"""An agent for the kill test. Unlike most, it says the same on every run, so that two runs can be compared by bytes."""

import json
import os
from urllib.request import Request, urlopen


def ask(messages):
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    body = json.dumps({"model": "actor", "messages": messages}).encode()
    with urlopen(Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]


def play(task):
    messages = [{"role": "user", "content": f"Room {task['id']} is dark."}]
    for _ in range(3):
        messages.append({"role": "assistant", "content": (reply := ask(messages))})
        if reply.endswith("strike") and messages[-2]["content"] == "Taken.":
            return 1
        messages.append({"role": "user", "content": "Taken." if reply.endswith("take") else "Nothing happens."})
    return 0


if __name__ == "__main__":
    print(play(json.loads(os.environ["AGENTR_TASK"])))
