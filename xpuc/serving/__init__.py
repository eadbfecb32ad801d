"""An HTTP server that speaks OpenAI's protocol. It needs the extra `serve`."""

from xpuc.support.extras import importing_server

with importing_server():
    from xpuc.serving.server import Server, serve

__all__ = ["Server", "serve"]
