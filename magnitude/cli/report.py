"""magnitude report"""

import logging
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

from typer import Option

from magnitude.cli.options import Model
from magnitude.cli.terminal import write
from magnitude.errors import MagnitudeError, OptionError, UnsupportedError
from magnitude.loader.options import EngineOptions
from magnitude.utils.log import log, progress, size_text

if TYPE_CHECKING:
    from magnitude.checkpoint.base import Checkpoint
    from magnitude.interfaces.backend import Backend

REPEAT = 3


def report(
    model: Model,
    options: EngineOptions,
    cases: Annotated[
        str, Option(metavar="TEXT", help="Check only the cases with this in their names.")
    ] = "",
    prompt: Annotated[int, Option(metavar="N", min=1, help="Tokens to prefill.")] = 512,
    generate: Annotated[int, Option(metavar="N", min=1, help="Tokens to decode.")] = 64,
    depth: Annotated[
        int, Option(metavar="N", min=0, help="Also measure after so many tokens; 0 skips that.")
    ] = 4096,
) -> None:
    """Check this computer's backend, measure it, and print a report to send in.

    It times the model, and on a Mac mlx-lm too, and runs the conformance cases against the
    `reference` backend. It needs torch, sends nothing, and exits with 1 if anything failed.
    """
    from importlib.metadata import version

    from magnitude.catalog.resolve import open_checkpoint
    from magnitude.interfaces.backend import Backend
    from magnitude.interfaces.registry import installed
    from magnitude.loader.selection import kv_format, open_device
    from magnitude.testing import backend_cases
    from magnitude.utils.system import total_memory

    if options.devices != "auto":
        raise OptionError("a report is on one device: name it with --backend, not --devices")
    if not find_spec("torch"):
        raise UnsupportedError("the checks compare results with PyTorch's: pip install torch")
    with _collected_notices() as notices:
        name, device = open_device(installed(), options)
        kv_format(device, options.kv)
        formats = [format.name for format in device.kv_formats]
        chosen = [case for case in backend_cases(formats) if cases in case]
        if not chosen:
            raise OptionError(f"no conformance case has {cases!r} in its name")
        checkpoint = open_checkpoint(model)
        _line("magnitude", f"{version('magnitude-engine')}, Python {platform.python_version()}")
        _line("system", f"{platform.platform()}, {size_text(total_memory())}")
        _line("device", f"{name}: {device.name}, {size_text(device.available_memory())} usable")
        # Speed first, while memory is clean and before the checks have warmed the computer.
        measured = _measure(checkpoint, options, prompt, generate, depth)
        if "mlx.core" in sys.modules:  # mlx-lm is the peer of a backend that runs on MLX.
            _compare(checkpoint, prompt, generate)
        passed = _check(Backend(name=name, open=lambda threads: device), chosen)
    for notice in dict.fromkeys(notices):
        _line("notice", notice)
    if not (measured and passed):
        raise MagnitudeError("something failed: the report says what")


def _line(label: str, text: str) -> None:
    write(f"{label:<12} {' '.join(text.split())}\n")


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:500]


@contextmanager
def _collected_notices() -> Iterator[list[str]]:
    heard: list[str] = []

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            heard.append(record.getMessage())

    log.addHandler(listener := Listener(logging.WARNING))
    try:
        yield heard
    finally:
        log.removeHandler(listener)


def _rates(prompt: int, prefill: float | None, generate: int, decode: float | None) -> str:
    return f"prefill {prompt}: {prefill:.1f} tok/s, decode {generate}: {decode:.1f} tok/s"


def _measure(
    checkpoint: "Checkpoint", options: EngineOptions, prompt: int, generate: int, depth: int
) -> bool:
    from magnitude.bench.speed import run_benchmark
    from magnitude.engine.core import EngineCore
    from magnitude.loader.load import load_model

    try:
        with EngineCore(load_model(checkpoint, options)) as core:
            settings = (f"{key} {core.model.settings[key]}" for key in ("kv", "quantize", "draft"))
            _line("model", ", ".join([checkpoint.name, *settings]))
            room = max(core.model.context - max(prompt, generate), 0)
            for cached in dict.fromkeys([0, min(depth, room)]):
                got = run_benchmark(
                    core, prompt=prompt, generate=generate, depth=cached, repeat=REPEAT
                )
                rates = _rates(prompt, got.prefill_tok_s, generate, got.decode_tok_s)
                _line(f"depth {cached}", f"{rates} ({got.bandwidth_share:.0%} of bandwidth)")
            _line("peak memory", size_text(got.peak_device_bytes or got.peak_memory_bytes))
    except Exception as error:  # whatever breaks on unknown hardware belongs in the report
        _line("FAILED", f"benchmark: {_reason(error)}")
        return False
    return True


def _compare(checkpoint: "Checkpoint", prompt: int, generate: int) -> None:
    from magnitude.bench.mlx_lm_peer import time_mlx_lm

    try:
        peer = time_mlx_lm(checkpoint, prompt, generate, REPEAT)
    except MagnitudeError as error:
        _line("mlx-lm", f"not compared: {error}")
    else:
        rates = _rates(prompt, peer.prefill_tok_s, generate, peer.decode_tok_s)
        _line("mlx-lm", f"{rates} (version {peer.version}, depth 0, its own cache)")


def _check(backend: "Backend", cases: Sequence[str]) -> bool:
    from magnitude.testing import check_backend

    failures = {}
    with progress(f"Checking {len(cases)} cases", len(cases)) as advance:
        level = log.level
        log.setLevel(max(level, logging.WARNING))  # every case loads weights, and would say so
        try:
            for case in cases:
                try:
                    check_backend(backend, case)
                except Exception as error:
                    failures[case] = _reason(error)
                advance(1)
        finally:
            log.setLevel(level)
    _line("conformance", f"{len(cases) - len(failures)} of {len(cases)} cases passed")
    for case, reason in failures.items():
        _line("FAILED", f"{case}: {reason}")
    return not failures
