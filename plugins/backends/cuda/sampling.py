"""The kernels that choose tokens on the GPU (kernels/sample.cuh)."""

from magnitude.api import Value
from magnitude.api import gpu as planning

from .lowering.task import BATCH, CHOSEN
from .source import BLOCK, KernelWriter, Launch, call, ceil_div, instance, round_up

SUMMARIES = "a summary of each chunk of logits"
REPORTED = "the chosen tokens, in the host's memory"
_CHUNK = 256


def summaries_bytes(logits: Value) -> int:
    return 16 * planning.MAX_SPANS * ceil_div(logits.width, _CHUNK)


def sampling_launches(logits: Value) -> list[Launch]:
    chunks = ceil_div(logits.width, _CHUNK)
    first = KernelWriter("summarize_logits")
    places = map(first.address, (logits, SUMMARIES))
    code = call(instance("summarize", logits.width), BLOCK, BATCH, *places)
    first.job("sample", lambda rows: rows * ceil_div(chunks, first.threads // 32), code)
    second = KernelWriter("choose_tokens", threads=512)
    places = map(second.address, (logits, SUMMARIES, CHOSEN, REPORTED))
    code = call(instance("choose", logits.width), BLOCK, BATCH, *places)
    second.job("sample", lambda rows: rows, code, shared_bytes=2048 + 24 * round_up(chunks, 2))
    return [kernel.finish(overlaps=True) for kernel in (first, second)]
