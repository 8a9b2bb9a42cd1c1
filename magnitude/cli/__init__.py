"""The `magnitude` command. Each command imports what it needs only once it runs."""

import os
import sys

from magnitude.errors import MagnitudeError


def main() -> None:
    # Otherwise importing numpy starts a thread for each core, to compete with the kernels.
    # An agent must not inherit this: it would slow every program that the agent runs.
    if sys.argv[1:2] != ["connect"]:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from magnitude.cli import terminal

    terminal.set_up()
    try:
        from magnitude.cli.app import app

        app(prog_name="magnitude")
    except MagnitudeError as error:
        terminal.show_error(error)
        sys.exit(1)
    except OSError as error:  # such as output to a full disk
        terminal.drop_unwritable_output()
        where = f": {error.filename}" if error.filename else ""
        terminal.show_error(f"{error.strerror or error}{where}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
