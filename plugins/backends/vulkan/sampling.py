"""The kernels that sample tokens on the GPU (kernels/summarize.glsl and kernels/sample.glsl)."""

from magnitude.api import Value, ceil_div, round_up

from ..gpu import MAX_SPANS, SAMPLED
from .chip import Chip
from .program import Dispatch, Waves
from .source import Kernel

SUMMARIES = "a summary of each chunk of logits"
_MOST_CHUNKS = 1024
SUMMARIES_BYTES = 16 * _MOST_CHUNKS * MAX_SPANS


def sampling_waves(logits: Value, chip: Chip) -> Waves:
    chunk = round_up(ceil_div(logits.width, _MOST_CHUNKS), 256)
    chunks = ceil_div(logits.width, chunk)
    threads = min(2 * chip.threads, chip.most_threads)
    first, second = Kernel("summarize", chip, 64), Kernel("sample", chip, threads)
    for kernel in first, second:
        kernel.point(LOGITS=logits, SUMMARIES=SUMMARIES, SAMPLED=SAMPLED)
        kernel.define(WIDTH=logits.width, CHUNK=chunk)
    launches = first.finish(lambda rows: rows * chunks), second.finish(lambda rows: rows)
    return [[Dispatch(launch)] for launch in launches]
