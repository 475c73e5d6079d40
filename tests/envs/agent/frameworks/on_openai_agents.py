import json
import os

from agents import Agent, Runner, function_tool

task = json.loads(os.environ["AGENTR_TASK"])


@function_tool
def price(item: str) -> str:
    """What an item costs."""
    return {"tea": "3 coins"}[item]


result = Runner.run_sync(Agent(name="clerk", instructions="Be brief.", tools=[price]), task["question"])
print(float(result.final_output == task["answer"]))
