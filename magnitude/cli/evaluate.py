"""magnitude eval"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from attrs import asdict
from typer import Option

from magnitude.cli import prompt
from magnitude.cli.options import AsJson, Model, names, token_counts
from magnitude.cli.terminal import write, write_json, write_table
from magnitude.loader.options import EngineOptions

if TYPE_CHECKING:
    from magnitude.bench.quality import Divergence, Retrieval

Row = Sequence[str]


def evaluate(
    model: Model,
    options: EngineOptions,
    baseline: Annotated[
        str | None, Option(metavar="MODEL", help="The 16-bit weights, if MODEL is quantized.")
    ] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="A long text to predict, and to hide needles in.")
    ] = None,
    lengths: Annotated[str, Option(metavar="LIST", help="Context lengths.")] = "1024,4096",
    tasks: Annotated[
        str, Option(metavar="LIST", help="Kinds of retrieval question.")
    ] = "single,multi-key,multi-value,variables",
    samples: Annotated[
        int, Option(metavar="N", min=0, max=10_000, help="For each task and length; 0 skips.")
    ] = 10,
    seed: Annotated[int, Option(metavar="N", help="Chooses the questions.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Measure what --kv and --quantize cost in quality, against 16 bits.

    It prints KL divergence, top-token agreement and perplexity on the text, for each band of
    positions. Then both models answer the same questions, with needles at several depths.
    """
    from magnitude.bench import quality

    exam = quality.EvalSettings(
        text=prompt.saved(text) if text else None,
        lengths=token_counts(lengths, "--lengths"),
        tasks=names(tasks),
        samples=samples,
        seed=seed,
    )
    result = quality.evaluate(model, baseline or model, options, exam)
    if as_json:
        write_json(asdict(result), indent=None)
        return
    write(f"{_described(result.model, result.settings)}\n")
    write(f"against {_described(result.baseline, result.baseline_settings)}\n\n")
    write_table(list(_divergence_rows(result.divergence)), align="<>>>>>")
    if result.retrieval:
        write("\n")
        write_table(list(_retrieval_rows(result.retrieval)), align="<>>>>><")


def _described(name: str, settings: Mapping[str, str | int]) -> str:
    return f"{name} (kv {settings['kv']}, quantize {settings['quantize']}, {settings['backend']})"


def _divergence_rows(bands: "Sequence[Divergence]") -> Iterator[Row]:
    yield "tokens", "mean KL", "99% KL", "same top token", "perplexity", "baseline"
    for band in bands:
        yield (
            f"{band.start}-{band.end}",
            *(f"{band.kl:.5f}", f"{band.kl_p99:.4f}", f"{band.top_token_agreement:.1%}"),
            *(f"{band.perplexity:.3f}", f"{band.baseline_perplexity:.3f}"),
        )


def _retrieval_rows(cells: "Sequence[Retrieval]") -> Iterator[Row]:
    yield "task", "length", "samples", "score", "baseline", "difference", "by depth, 0 to 100%"
    for cell in (cell for cell in cells if cell.depth is None):
        place = cell.task, cell.length
        depths = [c for c in cells if (c.task, c.length) == place and c.depth is not None]
        error = "" if cell.standard_error is None else f" +-{cell.standard_error:.1f}"
        yield (
            *(cell.task or "all", str(cell.length or ""), str(cell.samples)),
            *(f"{cell.score:.1f}", f"{cell.baseline_score:.1f}"),
            f"{cell.score - cell.baseline_score:+.1f}{error}",
            " ".join(f"{c.score:.0f}/{c.baseline_score:.0f}" for c in depths),
        )
