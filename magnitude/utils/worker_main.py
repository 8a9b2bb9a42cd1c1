"""The main loop of a `WorkerProcess`. It is run by path, and imports nothing of Magnitude.

Its arguments are a program, whose `answer` takes a request and gives the reply, and the folders
that the program imports from.
"""

import faulthandler
import marshal
import runpy
import sys
from typing import IO, Any

ORPHAN_SECONDS = 60
UNSHARED = 2
"""With this version of `marshal`, a list or dict that appears twice is read as two."""


def send(stream: IO[bytes], message: object) -> None:
    """Unlike JSON, `marshal` only copies text, which is most of a long conversation."""
    marshal.dump(marshal.dumps(message, UNSHARED), stream)  # type: ignore[arg-type]
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """Raises `EOFError` once the other process has gone."""
    return marshal.loads(marshal.load(stream))


def main(program: str, *folders: str) -> None:
    sys.path += folders
    answer = runpy.run_path(program)["answer"]
    while True:
        request = receive(sys.stdin.buffer)
        # The parent enforces the limits. This ends runaway work whose parent has died.
        faulthandler.dump_traceback_later(ORPHAN_SECONDS, exit=True)
        send(sys.stdout.buffer, answer(request))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
