"""Measures the throttle of `magnitude serve` from outside.

    python -m benchmarks.throttle MODEL [--rounds 5] [--seconds 2] [--level L]... [ENGINE OPTIONS]

A client keeps the server decoding, or reading new prompts, while the level changes. A computer's
speed drifts, so each throttled stretch is compared with the unthrottled ones on both sides of it.
A busy host is slow to give a virtual machine its cores back after a pause, so see the stolen time.
"""

import argparse
import json
import random
import threading
import time
from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import pairwise

import psutil

from benchmarks.serving import serving, summary
from magnitude.utils.client import ask

LEVELS = (0.75, 0.5, 0.25, 0.1)
SETTLING_SECONDS = 0.3
PROMPT_TOKENS, LONG_PROMPT_TOKENS = 64, 1536
RESPONSE_WINDOW_SECONDS = 0.4
"""One of the throttle's cycles: over less, a rate shows only the run or the pause."""


class Load:
    """The moments at which tokens arrived, and how many had come by each."""

    def __init__(self, port: int, pid: int) -> None:
        self.port, self.server = port, psutil.Process(pid)
        self.times: list[float] = []
        self.totals: list[int] = []

    def note(self, tokens: int) -> None:
        self.totals.append(tokens + (self.totals[-1] if self.totals else 0))
        self.times.append(time.perf_counter())

    def post(self, **fields: object) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=600)
        body = json.dumps({"temperature": 0, "ignore_eos": True, **fields})
        connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
        return connection

    def decode(self) -> None:
        """Short answers, so that the depth is alike in every stretch. The bias makes each token a
        whole character, and so an event."""
        fields = {"prompt": [100], "max_tokens": 100, "logit_bias": {"100": 100}}
        with closing(self.post(stream=True, **fields)) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    self.note(1)

    def prefill(self) -> None:
        prompt = random.choices(range(100, 1000), k=PROMPT_TOKENS)
        with closing(self.post(prompt=prompt, max_tokens=1)) as connection:
            self.note(json.load(connection.getresponse())["usage"]["prompt_tokens"])

    @contextmanager
    def running(self, work: Callable[[], None]) -> Iterator[None]:
        stop = threading.Event()

        def repeat() -> None:
            while not stop.is_set():
                work()

        work()
        with ThreadPoolExecutor(1) as pool:
            client = pool.submit(repeat)
            try:
                yield
            finally:
                self.set_level(1)
                stop.set()
            client.result()

    def set_level(self, level: float) -> float:
        asked = time.perf_counter()
        ask(f"http://127.0.0.1:{self.port}", "/throttle", None, {"level": level})
        return asked

    def total_at(self, moment: float) -> float:
        """Tokens come in bursts, so this waits for the next and interpolates."""
        while self.times[-1] <= moment:
            time.sleep(0.02)
        at = bisect(self.times, moment)
        late = (moment - self.times[at - 1]) / (self.times[at] - self.times[at - 1])
        return self.totals[at - 1] + late * (self.totals[at] - self.totals[at - 1])

    def rate(self, since: float, seconds: float) -> float:
        return (self.total_at(since + seconds) - self.total_at(since)) / seconds

    def cores_over(self, seconds: float) -> float:
        used = sum(self.server.cpu_times()[:2])
        time.sleep(seconds)
        return (sum(self.server.cpu_times()[:2]) - used) / seconds

    def stretch(self, level: float, seconds: float) -> tuple[float, float]:
        """Tokens a second, and cores in use."""
        self.set_level(level)
        time.sleep(SETTLING_SECONDS)
        self.total_at(time.perf_counter())  # waits out a prompt that began at the last level
        since, cores = time.perf_counter(), self.cores_over(seconds)
        return self.rate(since, seconds), cores


def proportions(
    load: Load, name: str, levels: Sequence[float], rounds: int, seconds: float
) -> None:
    psutil.cpu_times_percent()
    full = [load.stretch(1, seconds / 3)]
    shares: dict[float, list[tuple[float, float]]] = {level: [] for level in levels}
    for level in [*levels] * rounds:
        rate, cores = load.stretch(level, seconds)
        full.append(load.stretch(1, seconds / 3))
        rates, used = zip(*full[-2:], strict=True)
        shares[level].append((2 * rate / sum(rates), 2 * cores / sum(used)))
    rates, used = map(list, zip(*full, strict=True))
    print(f"{name}, unthrottled: {summary(rates, 0)} tok/s on {summary(used, 2)} cores")
    print(f"  stolen by the host: {getattr(psutil.cpu_times_percent(), 'steal', 0):.0f}%")
    for level, pairs in shares.items():
        rates, used = map(list, zip(*pairs, strict=True))
        print(f"  {level}: throughput {summary(rates, 3)}, processor time {summary(used, 3)}")


def response(load: Load, rounds: int) -> None:
    """From the request until a window ends whose rate has gone 90% of the way."""
    low, window = 0.25, RESPONSE_WINDOW_SECONDS
    delays: dict[tuple[float, float], list[float]] = {(1, low): [], (low, 1): []}
    for before, after in pairwise([1, *[low, 1] * rounds]):
        if before == 1:  # anew, since the speed drifts by more than the last 10% of the way
            full = load.stretch(1, 1)[0]
        asked = load.set_level(after)
        time.sleep(1.5 + random.random() / 5)
        ends = (step / 100 for step in range(150))
        ways = ((end, load.rate(asked + end - window, window) / full - before) for end in ends)
        reached = (end for end, way in ways if way / (after - before) >= 0.9)
        delays[before, after].append(next(reached, float("inf")))
    for (before, after), seconds in delays.items():
        print(f"from {before} to {after}: {summary(seconds, 2)} s")


def response_within_a_prompt(load: Load, rounds: int) -> None:
    """By processor time, since a prompt shows no tokens until it ends."""
    shares = []
    for _ in range(rounds):
        load.set_level(1)
        prompt = random.choices(range(100, 1000), k=LONG_PROMPT_TOKENS)
        with closing(load.post(prompt=prompt, max_tokens=1)) as connection:
            time.sleep(0.1)
            full = load.cores_over(RESPONSE_WINDOW_SECONDS)
            load.set_level(0.25)
            shares.append(load.cores_over(2 * RESPONSE_WINDOW_SECONDS) / full)
            load.set_level(1)
            connection.getresponse().read()
    print(f"processor time in the 0.8 s after 1 to 0.25 within a prompt: {summary(shares, 2)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--level", type=float, action="append")
    args, options = parser.parse_known_args()
    sizes = args.level or LEVELS, args.rounds, args.seconds
    with serving(args.model, ["--draft=none", "--disk-cache=off", *options]) as (port, pid):
        load = Load(port, pid)
        with load.running(load.decode):
            proportions(load, "decode", *sizes)
            response(load, args.rounds)
        with load.running(load.prefill):
            proportions(load, "prefill", *sizes)
        response_within_a_prompt(load, args.rounds)


if __name__ == "__main__":
    main()
