"""magnitude plugins"""

import json
from typing import Annotated

from typer import Option

from magnitude.cli.terminal import write, write_table


def plugins(as_json: Annotated[bool, Option("--json", help="Print a JSON list.")] = False) -> None:
    """List the installed plugins and what each provides."""
    from magnitude.interfaces.registry import installed

    found = installed().plugins
    if as_json:
        listing = [
            {
                "name": plugin.name,
                "distribution": plugin.distribution,
                "version": plugin.version,
                "provides": {kind: list(names) for kind, names in plugin.provides.items()},
                "error": plugin.error,
            }
            for plugin in found
        ]
        write(json.dumps(listing, indent=2) + "\n")
        return
    rows = [("plugin", "from", "provides")]
    for plugin in found:
        source = " ".join(filter(None, (plugin.distribution, plugin.version)))
        provides = "; ".join(
            f"{kind}: {', '.join(names)}" for kind, names in plugin.provides.items() if names
        )
        rows.append((plugin.name, source, f"failed: {plugin.error}" if plugin.error else provides))
    write_table(rows, align="<<<")
