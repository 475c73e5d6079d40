import json
import os

from openai import OpenAI

task = json.loads(os.environ["AGENTR_TASK"])
parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
tools = [{"type": "function", "function": {"name": "price", "parameters": parameters}}]
client, messages = OpenAI(), [{"role": "user", "content": task["question"]}]
while True:
    reply = client.chat.completions.create(model="gpt-4.1", messages=messages, tools=tools).choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        result = "3 coins" if json.loads(call.function.arguments)["item"] == "tea" else "Error: no such item."
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(float(reply.content == task["answer"]))
