"""Records each request of an ASGI application as a range. See docs/servers.md."""

from profd.integrations.asgi import Middleware

__all__ = ["Middleware"]
