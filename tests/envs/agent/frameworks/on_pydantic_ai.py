import json
import os

from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry

task = json.loads(os.environ["AGENTR_TASK"])


class Cost(BaseModel):
    coins: int


agent = Agent("openai:gpt-4.1", instructions="Be brief.", output_type=Cost)


@agent.tool_plain
def price(item: str) -> str:
    """What an item costs."""
    if item != "tea":
        raise ModelRetry("There is no such item.")
    return "3 coins"


print(float(agent.run_sync(task["question"]).output.coins == task["answer"]))
