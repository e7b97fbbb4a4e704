"""An MCP server on stdio."""

import os

from mcp.server.mcpserver import Audio, Image, MCPServer

server = MCPServer("shop", log_level="CRITICAL")
charges = []


@server.tool()
def charge(order_id: str, cents: int = 100) -> str:
    """Charge an order."""
    charges.append(order_id)
    if order_id == "fails":
        raise RuntimeError("The receipt could not be sent.")
    if order_id == "exits":
        os._exit(1)
    return f"charge {len(charges)}: {cents}"


@server.tool(name="shop.logo")
def get_logo():
    return Image(data=b"png", format="png")


@server.tool()
def get_jingle():
    return Audio(data=b"wav", format="wav")


server.run()
