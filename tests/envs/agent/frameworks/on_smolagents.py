import json
import os

from smolagents import OpenAIModel, ToolCallingAgent, tool

task = json.loads(os.environ["AGENTR_TASK"])


@tool
def price(item: str) -> str:
    """What an item costs.

    Args:
        item: Its name.
    """
    return {"tea": "3 coins"}[item]


result = ToolCallingAgent([price], OpenAIModel("gpt-4.1")).run(task["question"])
print(float(str(result) == task["answer"]))
