"""Keeps track of the steps that a GPU has been given, as `ChoosingPlan` allows them."""

from collections.abc import Callable, Sequence

from magnitude.api.gpu.batch import BatchWriter
from magnitude.api.gpu.split_kv import Division
from magnitude.interfaces.executor import RowSampling, Span

BATCH_BYTES = 8 << 20


class Steps:
    def __init__(self, writer: BatchWriter) -> None:
        self.turn = 0
        """Of the last step: 0 or 1. A step is described while the one before it runs, so an
        executor has two of whatever the host writes or reads."""
        self._writer = writer
        self._chosen = self._unfinished = 0

    def describe(
        self,
        spans: Sequence[Span],
        divisions: Sequence[Division],
        draws: Sequence[RowSampling] | None,
    ) -> memoryview:
        """The next step's batch, of at most `BATCH_BYTES`. Without `draws`, it chooses nothing."""
        if draws is None:
            if self._unfinished:
                raise ValueError("the steps that were started must be finished first")
            self._chosen = 0
        elif self._unfinished == 2 or len(draws) != sum(span.outputs for span in spans):
            raise ValueError("two steps may be unfinished, each with a draw for every output")
        batch = memoryview(self._writer.write(spans, divisions, draws or (), self._chosen))
        if batch.nbytes > BATCH_BYTES:
            raise ValueError("the step's page tables and biases are too large")
        self.turn = 1 - self.turn
        return batch.cast("B")

    def started(self, count: int, wait: Callable[[], Sequence[int]]) -> Callable[[], Sequence[int]]:
        """What `start` returns, for a step that chooses `count` tokens."""
        self._chosen = count
        self._unfinished += 1

        def finish() -> Sequence[int]:
            self._unfinished -= 1
            return wait()

        return finish
