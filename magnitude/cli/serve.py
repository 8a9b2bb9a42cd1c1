"""magnitude serve"""

import signal
from contextlib import suppress
from typing import Annotated

from attrs import evolve
from typer import Argument, Option

from magnitude.errors import OptionError
from magnitude.loader.options import TORCHRUN, EngineOptions, parse_size


def serve(
    options: EngineOptions,
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="[MODEL]...",
            help="Catalog ids, hub repositories, files or folders. Default: the recommended model.",
            show_default=False,
        ),
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback needs a key.")
    ] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes a free port.")
    ] = 10100,
    api_key: Annotated[
        str | None,
        Option(metavar="KEY", envvar="MAGNITUDE_API_KEY", help="The key that clients must send."),
    ] = None,
    disk_cache: Annotated[
        str, Option(metavar="SIZE", help="The prefix cache on disk; off or 0 keeps none.")
    ] = "10GB",
    unload_after: Annotated[
        int, Option(metavar="SECONDS", min=0, help="When an idle model leaves memory. 0 is never.")
    ] = 1800,
    reasoning_budget: Annotated[
        int | None,
        Option(
            metavar="TOKENS",
            min=-1,
            help="The most that a reply reasons, unless its request says. 0 is none; -1 only "
            "leaves room for an answer. Default: 16384.",
        ),
    ] = None,
    throttle: Annotated[
        float, Option(metavar="LEVEL", help="The share of the time to compute, from 0.05 to 1.")
    ] = 1,
    max_temp: Annotated[
        float | None,
        Option(metavar="CELSIUS", help="Throttle to keep the CPU and GPUs below this."),
    ] = None,
    enable: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A plugin's inline tool, logits processor or throttle policy."),
    ] = None,
    remote: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL=URL[,key-env=VARIABLE]",
            help="Another server's model, for requests that name remote:MODEL.",
        ),
    ] = None,
) -> None:
    """Serve models over the OpenAI and Anthropic APIs.

    The first MODEL loads at once, and takes any --chat-template; others load when asked for.
    Without a MODEL, it takes or offers the recommended one. The `Serving` line shows the port.
    """
    disk_bytes = _disk_bytes(disk_cache)
    if options.devices == TORCHRUN:
        from magnitude.loader.rank_worker import work_unless_first

        if work_unless_first(models or (), options):
            return
    _stop_on_signals()
    with suppress(KeyboardInterrupt):
        from magnitude.cli.default_model import first_model
        from magnitude.estimates.downloads import warn_if_too_large
        from magnitude.server.controls.options import choose_controls
        from magnitude.server.models.library import ModelLibrary
        from magnitude.server.serve import Server

        controls = choose_controls(throttle, max_temp, enable or (), remote or ())
        if reasoning_budget is not None:
            controls = evolve(controls, reasoning_budget=reasoning_budget)
        # Listening comes first, so that a busy port fails before a long download.
        with Server(host, port, api_key, controls) as server:
            for name in models or ():
                warn_if_too_large(name, options)
            if advised := not (models or remote):  # It downloads all that the user agrees to.
                models, options = first_model(options)
            library = ModelLibrary.open(models or (), options, drafters=not advised)
            server.run(library, disk_bytes=disk_bytes, idle_seconds=unload_after)


def _stop_on_signals() -> None:
    numbers = [signal.SIGINT, signal.SIGTERM]
    # A terminal that closes sends this one, which `nohup` has asked to ignore.
    if (hangup := getattr(signal, "SIGHUP", None)) and signal.getsignal(hangup) != signal.SIG_IGN:
        numbers.append(hangup)
    for number in numbers:
        signal.signal(number, signal.default_int_handler)


def _disk_bytes(size: str) -> int:
    try:
        return 0 if size.strip().lower() == "off" else parse_size(size) or 0
    except OptionError:
        raise OptionError(
            f"--disk-cache must be off or a size such as 10GB, not {size!r}"
        ) from None
