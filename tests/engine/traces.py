import numpy as np

RUN = 6
"""Tokens in a row: enough not to occur by chance."""


def traces(folder, ids, text=None):
    """The files whose name or content holds the text, or a run of the ids in a usual encoding."""
    needles = [text.encode(encoding) for encoding in ("utf-8", "utf-16-le")] if text else []
    for start in range(0, len(ids) - RUN + 1, RUN):
        run = [int(token) for token in ids[start : start + RUN]]
        needles += [np.array(run, kind).tobytes() for kind in ("<u2", "<i4", ">i4", "<i8", "<f4")]
        needles += [separator.join(map(str, run)).encode() for separator in (",", ", ", " ", "-")]
    contents = {path: path.name.encode() + path.read_bytes() for path in folder.iterdir()}
    assert needles and contents
    return [path for path, data in contents.items() if any(each in data for each in needles)]
