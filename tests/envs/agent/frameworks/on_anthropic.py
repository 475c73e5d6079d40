import json
import os

from anthropic import Anthropic, beta_tool
from pydantic import BaseModel

task = json.loads(os.environ["AGENTR_TASK"])


class Cost(BaseModel):
    coins: int


@beta_tool
def price(item: str) -> str:
    """What an item costs."""
    return {"tea": "3 coins"}[item]


messages = [{"role": "user", "content": task["question"]}]
runner = Anthropic().beta.messages.tool_runner(
    model="claude-sonnet", max_tokens=1024, messages=messages, tools=[price], output_format=Cost, stream=True
)
print(float(runner.until_done().parsed_output.coins == task["answer"]))
