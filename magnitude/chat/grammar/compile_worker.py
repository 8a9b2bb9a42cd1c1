"""The `WorkerProcess` that tries a grammar before the serving process compiles it.

llguidance recurses over a schema, and a stack that overflows ends its whole process. This is run by
path and imports nothing of Magnitude. Each line in is a JSON object of `grammars`; each line out
says under `compiles` which of them do.
"""

import faulthandler
import json
import sys
import threading

ORPHAN_SECONDS = 60
# Less than Python's threads get on Linux, macOS and Windows, so what compiles here is safe there.
STACK_BYTES = 2**20


def serve() -> None:
    from llguidance import LLMatcher, LLTokenizer

    tokenizer = LLTokenizer("byte")

    def compiles(grammar: str) -> bool:
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        return not matcher.is_error()

    for line in sys.stdin.buffer:
        # The parent enforces the limits. This ends a runaway grammar whose parent has died.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        answers = [compiles(grammar) for grammar in json.loads(line)["grammars"]]
        print(json.dumps({"compiles": answers}), flush=True)
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    sys.path += sys.argv[1:]
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
