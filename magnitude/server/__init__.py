"""The HTTP server. `app.py` lists the routes, and `serve.py` runs them."""
