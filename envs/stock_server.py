"""An MCP server and its reward, to copy. docs/own-env.md has the commands."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("stock", instructions="You keep a shop's stock.")
START = {"rope": 3, "nails": 40, "tar": 0, "cloth": 12, "oars": 7}
stock = dict(START)


@server.tool()
def count(item: str) -> int:
    """How many of an item are in stock."""
    if item not in stock:
        raise ToolError(f"The items are {', '.join(stock)}.")
    return stock[item]


@server.tool()
def order(item: str, amount: int) -> str:
    """Add to the stock of an item."""
    stock[item] = count(item) + amount
    return f"Ordered {amount}."


@server.tool()
def reset() -> str:
    """Put the stock back as it was. With `envs.mcp.reset`, only Agent-R sees this tool."""
    stock.update(START)
    return "Done."


def reward(task, call):
    """It runs in Agent-R's process, and asks the episode's server for its state."""
    return int(call("count", item=task["item"])) == task["wanted"]


if __name__ == "__main__":
    server.run()
