"""An MCP server with awkward tools. Run as a script, it speaks stdio."""

import json
import os
import subprocess
import sys
import time

from mcp import MCPError, types
from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("odd")


@server.tool(name="task.read")
def read_task() -> str:
    return json.dumps([os.getpid(), *map(os.environ.get, ("AGENTR_TASK", "AGENTR_SEED", "SHOP_KEY", "OPENAI_API_KEY"))])


@server.tool()
def photo() -> Image:
    return Image(data=b"not a real picture", format="png")


@server.tool()
def internal() -> str:
    raise MCPError(types.INTERNAL_ERROR, "The database is locked.")


@server.tool()
def both() -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text="One row.")], structured_content={"total": 42})


@server.tool()
def names() -> list[str]:
    return ["Ann", "Bo"]


@server.tool()
def query() -> str:
    return "no such table: users"


@server.tool()
def crash() -> str:
    print("The disk is on fire. Key:", os.environ.get("SHOP_KEY"), file=sys.stderr, flush=True)
    os._exit(3)


@server.tool()
def start_helper() -> str:
    return str(subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).pid)


@server.tool()
async def hang() -> str:
    time.sleep(600)  # the whole server stands still, so it cannot see its input close
    return "Done."


if __name__ == "__main__":
    server.run()
