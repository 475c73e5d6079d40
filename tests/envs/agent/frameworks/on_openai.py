import json
import os

from openai import OpenAI
from pydantic import BaseModel


class Cost(BaseModel):
    coins: int


task = json.loads(os.environ["AGENTR_TASK"])
parameters = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
parameters["additionalProperties"] = False
tools = [{"type": "function", "function": {"name": "price", "parameters": parameters, "strict": True}}]
client, messages = OpenAI(), [{"role": "user", "content": task["question"]}]
while True:
    answer = client.chat.completions.parse(model="gpt-4.1", messages=messages, tools=tools, response_format=Cost)
    reply = answer.choices[0].message
    if not reply.tool_calls:
        break
    messages.append(reply)
    for call in reply.tool_calls:
        result = "3 coins" if json.loads(call.function.arguments)["item"] == "tea" else "Error: no such item."
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
print(float(reply.parsed.coins == task["answer"]))
