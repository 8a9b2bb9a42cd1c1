"""Times what the disk cache costs streams, and how fast it restores a prefix. Prints JSON.

    python -m benchmarks.disk_cache MODEL [--depth 180000] [--generate 384] [ENGINE OPTIONS]

It serves the model twice. The first server reads a long conversation, and then answers it again and
again, before and while it saves it. The second restores it beside a stream. On Linux, the files are
first dropped from the system's page cache. It leaves its files in the cache under `MAGNITUDE_HOME`.
"""

import argparse
import json
import os
import re
import sys
import time
from functools import partial
from statistics import median

from benchmarks.served import CHARACTERS_A_TOKEN, CLIENT, Json, beside_a_stream, history, stream
from benchmarks.serving import serving
from benchmarks.text import long_text
from magnitude.kvcache import disk_folder
from magnitude.kvcache.prefix_cache import SAVE_AFTER_SECONDS

SAVING_SECONDS = 6


def saved_bytes(url: str) -> float:
    found = re.search(
        r"^magnitude_disk_cache_bytes\S* (\S+)", CLIENT.get(f"{url}/metrics").text, re.M
    )
    return float(found[1]) if found else sys.exit("the server reports no disk cache")


def while_saving(url: str, chat: list[Json], generate: int) -> Json:
    cold = stream(url, chat, 2)
    rates: dict[bool, list[float]] = {False: [], True: []}
    first = before = saved_bytes(url)
    while time.perf_counter() < cold.end + SAVE_AFTER_SECONDS + SAVING_SECONDS:
        rate, now = stream(url, chat, generate).rate, saved_bytes(url)
        rates[now != before].append(rate)
        before = now
    if not (rates[True] and rates[False]):
        sys.exit("there were no replies both with and without saving")
    return {
        "prompt_tokens": cold.prompt_tokens,
        "cold_wait": round(cold.wait, 3),
        "saved_mb": round((before - first) / 1e6),
        "decode": round(median(rates[False])),
        "decode_while_saving": [round(rate) for rate in rates[True]],
    }


def drop_from_page_cache() -> None:
    if sys.platform == "linux":
        os.sync()
        for file in disk_folder.listing(disk_folder.location()):
            with (disk_folder.location() / file.name).open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--depth", type=int, default=180_000)
    parser.add_argument("--generate", type=int, default=384)
    args, options = parser.parse_known_args()
    text = long_text(int(args.depth * CHARACTERS_A_TOKEN) + 10_000)
    chat = history(text, args.depth)
    with serving(args.model, options) as (port, _):
        stream(url := f"http://127.0.0.1:{port}", history(text, 600), 16)
        figures = while_saving(url, chat, args.generate)
    drop_from_page_cache()
    with serving(args.model, options) as (port, _):
        stream(url := f"http://127.0.0.1:{port}", history(text, 600), 16)
        restored, kept = beside_a_stream(url, text, args.generate, partial(stream, url, chat, 2))
    print(json.dumps(figures | {"restored_wait": round(restored.wait, 3), "stream_keeps": kept}))


if __name__ == "__main__":
    main()
