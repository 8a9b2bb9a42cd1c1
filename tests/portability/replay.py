"""Conformance cases for a Python without torch: the reference's answers are recorded beforehand."""

import pickle
import sys
from pathlib import Path
from unittest import mock

from magnitude.testing import backends


def record(cases, path):
    answers = {name: {} for name in cases}
    known = backends._cases(backends.KV_FORMATS)
    for name in cases:
        data = backends.Data(known[name].length)
        graph = backends.Graph(known[name].build(data), known[name].length)
        for kv in ("f32", known[name].kv):
            answers[name][kv] = backends._reference(graph, data, kv)
    path.write_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    for case, by_kv in pickle.loads(Path(sys.argv[1]).read_bytes()).items():
        with mock.patch.object(backends, "_reference", lambda _, __, kv, got=by_kv: got[kv]):
            backends.check_backend("cpu", case, threads=2)
        print(case)
