import json
import os

from pydantic import BaseModel
from smolagents import OpenAIModel, ToolCallingAgent, tool

task = json.loads(os.environ["AGENTR_TASK"])


class Cost(BaseModel):
    coins: int


@tool
def price(item: str) -> str:
    """What an item costs.

    Args:
        item: Its name.
    """
    return {"tea": "3 coins"}[item]


result = ToolCallingAgent([price], OpenAIModel("gpt-4.1")).run(task["question"])
print(float(Cost.model_validate(result).coins == task["answer"]))
