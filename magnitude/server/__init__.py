"""The HTTP server. `serve.py` runs it, and `app.py` lists the routes.

A request is admitted and read in `http/`, declared and worded in `protocols/` with the shared
fields of `params/`, given a model by `models/`, and run by `generation/`, or else by `remote/`.
"""
