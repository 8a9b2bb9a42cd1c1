"""Uses an executor in the least convenient ways that its contract allows."""

from collections.abc import Mapping, Sequence

import numpy as np

from magnitude.interfaces.executor import Executor, PagePool, Span
from magnitude.testing.comparison import require
from magnitude.weights.formats import Floats


class StrictExecutor(Executor):
    def __init__(self, executor: Executor) -> None:
        self.pools = [_StrictPool(pool) for pool in executor.pools]
        self.max_rows, self.max_outputs = executor.max_rows, executor.max_outputs
        self._executor = executor

    def close(self) -> None:
        self._executor.close()

    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """A caller may overwrite the outputs, so the next step must not depend on them."""
        outputs = self._executor.run(spans)
        copies = {name: rows.copy() for name, rows in outputs.items()}
        for rows in outputs.values():
            rows.fill(float("nan"))
        return copies


class _StrictPool(PagePool):
    def __init__(self, pool: PagePool) -> None:
        self.retention, self.page_bytes = pool.retention, pool.page_bytes
        self._pool = pool

    def release(self, page: int) -> None:
        self._pool.release(page)

    def read(self, page: int) -> bytes:
        return self._pool.read(page)

    def write(self, page: int, data: bytes) -> None:
        self._pool.write(page, data)

    def commit(self, page: int) -> None:
        """A new page may hold anything, and these bytes are NaN in every float type."""
        self._pool.commit(page)
        self.write(page, b"\xff" * self.page_bytes)

    def copy(self, source: int, target: int) -> None:
        """Also sends the copy through the host in both ways, as saving it to disk would."""
        self._pool.copy(source, target)
        data = self.read(target)
        require(len(data) == self.page_bytes, f"read {len(data)} of {self.page_bytes} page bytes")
        self.write(target, b"\xff" * self.page_bytes)
        self.write(target, data)
        rows = np.empty((2, 4 + self.page_bytes), np.uint8)[:, 4:]
        self._pool.start_read([target, target], rows)()
        require(rows.tobytes() == 2 * data, "start_read and read gave different bytes")
        self.write(target, b"\xff" * self.page_bytes)
        self._pool.start_write([target], rows[1:])()
