"""magnitude serve"""

import signal
from contextlib import ExitStack, suppress
from typing import Annotated

from typer import Option

from magnitude.cli.engine_options import Model
from magnitude.options import EngineOptions
from magnitude.report import log


def serve(
    model: Model,
    options: EngineOptions,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=0, max=65535, help="0 takes a free one.")] = 10100,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="MAGNITUDE_API_KEY", help="The key that clients must send."),
    ] = None,
) -> None:
    """Serve a model over the OpenAI API."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        from magnitude.server import Server

        # Listening comes first, so that a busy port fails before a long download.
        server = stack.enter_context(Server(host, port, api_key))
        from magnitude.engine.runner import Runner
        from magnitude.loading import load_model

        runner = stack.enter_context(Runner(load_model(model, options)))
        # Open requests hear why they are ending before the engine goes.
        stack.callback(server.close)
        server.serve(runner)
        log.info("Serving %s at %s/v1", runner.model.name, server.url)
        server.wait()
