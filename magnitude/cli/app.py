"""The list of commands."""

from typing import Annotated

import typer

from magnitude.cli.bench import bench
from magnitude.cli.catalog import catalog
from magnitude.cli.connect import connect
from magnitude.cli.evaluate import evaluate
from magnitude.cli.inspect import inspect
from magnitude.cli.models import hardware, models
from magnitude.cli.options import with_engine_options
from magnitude.cli.plugins import plugins
from magnitude.cli.pull import pull, remove
from magnitude.cli.report import report
from magnitude.cli.run import run
from magnitude.cli.serve import serve
from magnitude.cli.terminal import write
from magnitude.cli.throttle import throttle
from magnitude.cli.tune import tune

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        write(f"magnitude {version('magnitude-engine')}\n")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Run open-weight language models on kernels tuned for this computer."""


for command in (serve, run, pull, bench, tune):
    defaults = {"draft": "none"} if command is bench else {}
    app.command()(with_engine_options(command, **defaults))
app.command()(with_engine_options(models, ("backend", "devices", "kv", "threads", "memory")))
app.command()(with_engine_options(hardware, ("threads",)))
app.command()(with_engine_options(report, draft="none", quantize="none"))
app.command("eval")(
    with_engine_options(evaluate, ("backend", "kv", "quantize", "threads", "chat_template"))
)
app.command()(remove)
app.command()(connect)
app.command()(throttle)
app.command()(with_engine_options(inspect, ("chat_template",)))
app.command()(plugins)
app.add_typer(catalog, name="catalog")
