"""A comparison's speeds against context, as a picture."""

import os
from importlib.util import find_spec
from pathlib import Path

from magnitude.bench.serving.compare import Comparison
from magnitude.bench.serving.servers import ON
from magnitude.errors import MagnitudeError, OptionError

_PANELS = (
    ("repeat", "decode_tok_s", "Decode, repeating a passage"),
    ("prose", "decode_tok_s", "Decode, fresh prose"),
    ("agents", "total_tok_s", "Agents: output over all their time"),
)


def check_plot(path: Path) -> None:
    """Checks `--plot` before the measurements, which take minutes."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise OptionError("--plot must name a file that ends in .svg, .png or .pdf")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise OptionError(f"cannot write {path}")
    if not find_spec("matplotlib"):
        raise OptionError("--plot needs matplotlib: pip install matplotlib")


def plot(comparison: Comparison, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    tasks = [*dict.fromkeys(each.task for each in comparison.results)]
    panels = [(task, "prefill_tok_s", "Prefill") for task in tasks if task != "agents"][:1]
    panels += [panel for panel in _PANELS if panel[0] in tasks]
    contexts = sorted({each.context for each in comparison.results})
    names = [*dict.fromkeys(server.name for server in comparison.servers)]
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "font.size": 9}):
        figure = Figure(figsize=(max(3.1 * len(panels), 6), 3.6), layout="constrained")
        for place, (task, name, title) in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), place, title=title, xscale="log")
            for server in comparison.servers:
                points = [
                    (each.context, spread.median, spread.low, spread.high)
                    for each in comparison.results
                    if (each.task, each.server) == (task, server.label)
                    and (spread := each.figures[name])
                ]
                x, middle, low, high = zip(*points, strict=True) if points else ((),) * 4
                colour = f"C{names.index(server.name)}"
                style = "s--" if server.speculation == ON else "o-"
                axes.plot(x, middle, style, color=colour, markersize=4, label=server.label)
                axes.vlines(x, low, high, color=colour, alpha=0.35, linewidth=3)
            axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
            axes.minorticks_off()
            axes.set(xlabel="tokens of context", ylim=(0, None))
        figure.axes[0].set_ylabel("tokens a second")
        handles = figure.axes[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside lower center", ncols=len(panels), frameon=False)
        figure.suptitle(f"{comparison.model}: median and range of {comparison.settings['rounds']}")
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise MagnitudeError(f"cannot write {path}: {error.strerror or error}") from error
