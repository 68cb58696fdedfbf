"""An MCP server with one tool, which answers the demo's questions."""

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:  # mcp 1
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("numbers", log_level="WARNING")


@server.tool()
def largest(numbers: list[int]) -> int:
    """Finds the largest of some numbers."""
    return max(numbers)


if __name__ == "__main__":
    server.run()
