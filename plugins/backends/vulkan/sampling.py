"""The kernels that choose tokens on the GPU (kernels/summarize.glsl and kernels/choose.glsl)."""

from magnitude.api import Value
from magnitude.api import gpu as planning

from .chip import Chip
from .lowering.task import CHOSEN
from .program import Dispatch, Waves
from .source import Kernel

SUMMARIES = "a summary of each chunk of logits"
_MOST_CHUNKS = 1024
SUMMARIES_BYTES = 16 * _MOST_CHUNKS * planning.MAX_SPANS


def sampling_waves(logits: Value, chip: Chip) -> Waves:
    chunk = planning.round_up(planning.ceil_div(logits.width, _MOST_CHUNKS), 256)
    chunks = planning.ceil_div(logits.width, chunk)
    threads = min(2 * chip.threads, chip.most_threads)
    first, second = Kernel("summarize", chip, 64), Kernel("choose", chip, threads)
    for kernel in first, second:
        kernel.point(LOGITS=logits, SUMMARIES=SUMMARIES, CHOSEN=CHOSEN)
        kernel.define(WIDTH=logits.width, CHUNK=chunk)
    launches = first.finish(lambda rows: rows * chunks), second.finish(lambda rows: rows)
    return [[Dispatch(launch)] for launch in launches]
