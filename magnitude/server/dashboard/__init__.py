"""The page at the server's root. Its routes are private: they change with the page."""
