"""The `WorkerProcess` that tries a grammar before the serving process compiles it.

llguidance recurses over a schema, and a stack that overflows ends its whole process. This imports
nothing of Magnitude. A request has `grammars`, and the reply's `compiles` says which do.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLTokenizer

# Less than Python's threads get on Linux, macOS and Windows, so what compiles here is safe there.
STACK_BYTES = 2**20
_BYTES = LLTokenizer("byte")


def compiles(grammar: str) -> bool:
    matcher = LLMatcher(_BYTES, grammar, log_level=0)
    matcher.compute_bitmask()
    return not matcher.is_error()


def answer(request: dict[str, list[str]]) -> dict[str, list[bool]]:
    threading.stack_size(STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        return {"compiles": list(thread.map(compiles, request["grammars"]))}
