"""`--env mcp`: the tools of an MCP server as an environment. It needs the extra `mcp`."""
