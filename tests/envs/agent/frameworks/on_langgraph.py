import json
import os

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from pydantic import BaseModel

task = json.loads(os.environ["AGENTR_TASK"])


class Cost(BaseModel):
    coins: int


def price(item: str) -> str:
    """What an item costs."""
    return {"tea": "3 coins"}[item]


model = ChatOpenAI(model="gpt-4.1", streaming=True).bind_tools([price], response_format=Cost, strict=True)
graph = StateGraph(MessagesState)
graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
graph.add_node("tools", ToolNode([price], handle_tool_errors=True))
graph.add_edge(START, "model")
graph.add_conditional_edges("model", tools_condition)
graph.add_edge("tools", "model")
result = graph.compile().invoke({"messages": [("user", task["question"])]})
print(float(result["messages"][-1].additional_kwargs["parsed"].coins == task["answer"]))
