"""The kernels that sample tokens on the GPU: summarize.glsl, sample.glsl and top_logprobs.glsl."""

from collections.abc import Hashable

from magnitude.api import Value, ceil_div, round_up

from ..gpu import MAX_SPANS, SAMPLED
from .chip import Chip
from .program import Dispatch, Waves
from .source import Kernel, Number

_ADJUSTED = "the logits after biases, penalties and masks"
_SUMMARIES = "a summary of each chunk of logits"
_MOST_CHUNKS = 1024


def sampling_sizes(logits: Value) -> dict[Hashable, int]:
    return {_ADJUSTED: 4 * logits.width * MAX_SPANS, _SUMMARIES: 16 * _MOST_CHUNKS * MAX_SPANS}


def sampling_waves(logits: Value, chip: Chip) -> tuple[Waves, Waves]:
    """The waves that sample, and those that then report log-probabilities."""
    chunk = round_up(ceil_div(logits.width, _MOST_CHUNKS), 256)
    chunks = ceil_div(logits.width, chunk)

    def wave(name: str, threads: int, blocks: int, **places: Hashable) -> list[Dispatch]:
        kernel = Kernel(name, chip, threads)
        kernel.point(LOGITS=logits, ADJUSTED=_ADJUSTED, SUMMARIES=_SUMMARIES, SAMPLED=SAMPLED)
        kernel.point(**places)
        kernel.define(WIDTH=logits.width, CHUNK=chunk)
        return [Dispatch(kernel.finish(lambda rows: rows * blocks))]

    adjusted, raw = (wave("summarize", 64, chunks, RAW=Number(raw)) for raw in (0, 1))
    sample = wave("sample", min(2 * chip.threads, chip.most_threads), 1)
    return [adjusted, sample], [raw, wave("top_logprobs", chip.threads, 1)]
