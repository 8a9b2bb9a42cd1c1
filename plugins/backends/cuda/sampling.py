"""The kernels that sample tokens on the GPU (kernels/sample.cuh)."""

from magnitude.api import Value, ceil_div, round_up

from ..gpu import MAX_SPANS, SAMPLED
from .lowering.context import BATCH
from .source import BLOCK, KernelWriter, Launch, call, instance

SUMMARIES = "a summary of each chunk of logits"
REPORTED = "the sampled tokens, in the host's memory"
_CHUNK = 256


def summaries_bytes(logits: Value) -> int:
    return 16 * MAX_SPANS * ceil_div(logits.width, _CHUNK)


def sampling_launches(logits: Value) -> list[Launch]:
    chunks = ceil_div(logits.width, _CHUNK)
    first = KernelWriter("summarize_logits")
    places = map(first.address, (logits, SUMMARIES))
    code = call(instance("summarize", logits.width), BLOCK, BATCH, *places)
    first.section("sample", lambda rows: rows * ceil_div(chunks, first.threads // 32), code)
    second = KernelWriter("sample_tokens", threads=512)
    places = map(second.address, (logits, SUMMARIES, SAMPLED, REPORTED))
    code = call(instance("sample_token", logits.width), BLOCK, BATCH, *places)
    second.section("sample", lambda rows: rows, code, shared_bytes=2048 + 24 * round_up(chunks, 2))
    return [kernel.finish(pdl=True) for kernel in (first, second)]
