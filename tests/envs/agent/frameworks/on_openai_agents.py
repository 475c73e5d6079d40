import json
import os

from agents import Agent, Runner, function_tool
from pydantic import BaseModel

task = json.loads(os.environ["AGENTR_TASK"])


class Cost(BaseModel):
    coins: int


@function_tool
def price(item: str) -> str:
    """What an item costs."""
    return {"tea": "3 coins"}[item]


result = Runner.run_sync(
    Agent(name="clerk", instructions="Be brief.", tools=[price], output_type=Cost), task["question"]
)
print(float(result.final_output.coins == task["answer"]))
