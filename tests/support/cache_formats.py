"""What a quantized cache costs on a native backend, against what it costs on `reference`.

A value near a step's edge rounds either way, so only the sizes of the two errors can be compared.
`reference` rounds keys and values. A native backend may also round queries to 8 bits, and attention
weights to 127 steps of the largest in their page. Independent roundings add their variances:

- A query is rounded as a key is, which at most doubles the variance of a score.
- Rounding a value of RMS 1 errs by PEAK / (127 sqrt(12)), and weights w mix that into |w| times as
  much. Rounding a weight errs by max(w) / (127 sqrt(12)), for each of a page's entries. As
  max(w) <= |w|, that adds at most PAGE_ENTRIES / PEAK**2 times the variance of 8-bit values.

So with 8-bit values no variance grows by more than the larger of those two factors. With 4-bit
values, whose steps are 16 times as wide, neither addition shows.
"""

import numpy as np

from magnitude.api import PAGE_ENTRIES
from magnitude.catalog.resolve import open_checkpoint
from tests.support.full_size import build_graph
from tests.support.graphs import compiled, run_chunks

PEAK = 3
"""Of 256 normal values, over their RMS. Larger heads have a higher one."""
CHANCE = 0.2
"""How far two draws of the same rounding may differ."""
MOST = {"k8v4": 1 + CHANCE, "k8v8": max(2, 1 + PAGE_ENTRIES / PEAK**2) ** 0.5}


def check_cache_format(tiny, backend, kv):
    """For heads of 256 values or more. Returns the backend's error over that of `reference`."""
    graph, errors = build_graph(open_checkpoint(tiny.folder)), []
    for name in (backend, "reference"):
        with compiled(name, graph, kv=kv, threads=None) as executor:
            logits = run_chunks(executor, tiny.tokens, sizes=(37, 1, 1, 5))["logits"]
            errors.append(np.linalg.norm(logits - tiny.logits))
    ratio = errors[0] / errors[1]
    assert 1 - CHANCE <= ratio <= MOST[kv]
    return ratio
