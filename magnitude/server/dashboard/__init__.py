"""The page at the server's root. Its routes are private: they change with the page."""

from magnitude.server.dashboard.routes import routes

__all__ = ["routes"]
