"""Inputs on which a GEMM's results do not depend on whether it rounds them to int8.

That rounding moves a result by about as much as a tuner tolerates. It is taken out of a trial's
inputs, so that the tolerance need not grow and a wrong kernel is still found.
"""

from collections.abc import Iterator

from magnitude.api import ceil_div

from .driver import Call
from .executor import CudaExecutor
from .library import Library
from .lowering.context import CudaGridOp
from .program import Kernel, Program
from .source import Source

_THREADS, _BLOCK_BYTES = 256, 64
SOURCE = Source(
    "byte_exact",
    f"""constexpr int THREADS = {_THREADS};
#include "byte_exact.cuh"
struct Arguments {{ Address operand; u64 blocks; }};
KERNEL(THREADS, 1) byte_exact(const Arguments a) {{ make_byte_exact(a.operand, a.blocks); }}
""",
    _THREADS,
)


def byte_exact_calls(
    library: Library, executor: CudaExecutor, program: Program, kernel: Kernel, rows: int
) -> Iterator[Call]:
    """The calls to make just before the kernel's own, in a step of `rows` rows."""
    for op in kernel.ops:
        if isinstance(op, CudaGridOp) and (operand := op.int8_operand):
            blocks = operand.nbytes // program.context.rows * rows // _BLOCK_BYTES
            words = executor.address_of(program, operand), blocks
            yield library[SOURCE], SOURCE, ceil_div(blocks, _THREADS), words
