"""The tables of `magnitude bench --text`."""

from collections.abc import Callable

from magnitude.bench.serving.result import Comparison, Spread
from magnitude.cli.terminal import write, write_table

Column = tuple[str, str, Callable[[Spread], str]]


def _ranged(digits: int) -> Callable[[Spread], str]:
    return lambda s: f"{s.median:.{digits}f} ({s.low:.{digits}f}-{s.high:.{digits}f})"


_COLUMNS: tuple[Column, ...] = (
    ("first_token_s", "first token, s", _ranged(2)),
    ("later_first_token_s", "in later turns", _ranged(2)),
    ("prefill_tok_s", "prefill, tok/s", _ranged(0)),
    ("decode_tok_s", "decode, tok/s", _ranged(1)),
    ("total_tok_s", "all, tok/s", _ranged(1)),
    ("output_tokens", "tokens", lambda s: f"{s.median:.0f}"),
    ("copied_share", "copied", lambda s: f"{s.median:.0%}"),
    ("memory_per_agent_bytes", "MB an agent", lambda s: f"{s.median / 1e6:.0f}"),
    ("peak_memory_bytes", "peak MB", lambda s: f"{s.high / 1e6:.0f}"),
)


def write_comparison(comparison: Comparison) -> None:
    write(f"{comparison.model}: median (range) of {comparison.settings['rounds']} rounds\n")
    for server in comparison.servers:
        how = server.settings.get("loaded") or server.settings.get("command") or ""
        write(f"  {server.label}; version {server.version or 'unknown'}; {how}".rstrip("; ") + "\n")
    for task in dict.fromkeys(each.task for each in comparison.results):
        results = [each for each in comparison.results if each.task == task]
        columns = [column for column in _COLUMNS if column[0] in results[0].figures]
        rows = [("context", task, *(title for _, title, _ in columns))]
        for each in results:
            spreads = ((each.figures[name], shown) for name, _, shown in columns)
            cells = (shown(spread) if spread else "-" for spread, shown in spreads)
            rows.append((str(each.context), each.server, *cells))
        write("\n")
        write_table(rows, align="><" + ">" * len(columns))
