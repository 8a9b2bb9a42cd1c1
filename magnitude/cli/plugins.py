"""magnitude plugins"""

from magnitude.cli.options import AsJson
from magnitude.cli.terminal import write_json, write_table


def plugins(as_json: AsJson = False) -> None:
    """List the installed plugins and what each provides, or why it failed to load."""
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
        write_json(listing)
        return
    rows = [("plugin", "from", "provides")]
    for plugin in found:
        source = " ".join(filter(None, (plugin.distribution, plugin.version)))
        provides = "; ".join(
            f"{kind}: {', '.join(names)}" for kind, names in plugin.provides.items() if names
        )
        rows.append((plugin.name, source, f"failed: {plugin.error}" if plugin.error else provides))
    write_table(rows, align="<<<")
