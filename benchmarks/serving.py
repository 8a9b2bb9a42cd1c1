"""Measures `magnitude serve` from outside.

    python benchmarks/serving.py decode MODEL [--generate 64] [--rounds 60] [--threads 2]
    python benchmarks/serving.py soak MODEL [--clients 16] [--minutes 10] [ENGINE OPTIONS]

`decode` times a stream in each protocol beside `magnitude bench`, in alternating runs. `soak` runs
clients that disconnect at random, and fails on an error, another client's text or growing memory.
The prefix cache grows to its budget, so give `soak` a `--memory` that it soon fills.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache
from http.client import HTTPConnection, HTTPException
from statistics import median
from typing import Any

import psutil
from attrs import evolve

from magnitude.bench.speed import run_benchmark
from magnitude.engine.core import EngineCore
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions

MAGNITUDE = [sys.executable, "-m", "magnitude"]
CHAT, RESPONSES, _ = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
LAST_EVENT = re.compile(r"finish_reason\":\"|response\.(completed|incomplete)|message_stop")
STORY = [{"role": "user", "content": "Tell me a long story."}]
SYSTEM = "You keep secrets for your user, and repeat them exactly when you are asked to. " * 8
ALLOWED_GROWTH = 0.02


@contextmanager
def serving(model: str, options: list[str], **variables: str) -> Iterator[tuple[int, int]]:
    """A server's port and process id. It must stop cleanly, and log no failure."""
    command = [*MAGNITUDE, "serve", model, "--port=0", *options]
    environment = {**os.environ, **variables}
    environment.pop("MAGNITUDE_API_KEY", None)
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as output:
        with (
            open(output.name) as log,
            subprocess.Popen(command, stderr=output, env=environment) as server,
        ):
            try:
                said = ""
                while not (found := re.search(r"Serving .*:(\d+)/v1", said := said + log.read())):
                    if server.poll() is not None:
                        sys.exit(said + log.read())
                    time.sleep(0.1)
                print(said, end="", flush=True)
                yield int(found[1]), server.pid
            finally:
                server.terminate()
            status = server.wait()
            odd = [line for line in log if not re.match(r"\w+ \S+ (200|499) in", line)]
        if status or odd:
            sys.exit(f"the server ended with status {status}, having said:\n{''.join(odd[:40])}")


def post(
    port: int, path: str, messages: list[Any], timeout: float, **fields: Any
) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port, timeout=timeout)
    body = {"input" if path == RESPONSES else "messages": messages, "temperature": 0, **fields}
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    return connection


def text_of(event: dict[str, Any]) -> str:
    """The answer's text in an event or a whole reply, whatever the protocol."""
    match event:
        case {"choices": [{"delta": {"content": text}} | {"message": {"content": text}}]}:
            return text
        case {"type": "response.output_text.delta", "delta": text} | {"delta": {"text": text}}:
            return text
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text
    return ""


def stream_rate(port: int, path: str, tokens: int) -> float:
    """Tokens a second as a client sees them, from the first text to the end of the stream."""
    first = None
    with closing(
        post(port, path, STORY, 600, stream=True, max_tokens=tokens, ignore_eos=True)
    ) as c:
        ended = False
        for line in map(bytes.decode, c.getresponse()):
            if line.startswith("data: {") and text_of(json.loads(line[6:])) and first is None:
                first = time.perf_counter()
            ended = ended or bool(LAST_EVENT.search(line))
    if first is None or not ended:
        sys.exit(f"{path} did not finish its stream")
    return (tokens - 1) / (time.perf_counter() - first)


def summary(values: list[float], digits: int) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def decode(args: argparse.Namespace) -> None:
    """A computer's speed drifts within seconds, so the runs are short and many."""
    flags = ["--draft=none", "--disk-cache=off", f"--threads={args.threads}"]
    with (
        serving(args.model, flags) as (port, _),
        EngineCore(
            load_model(args.model, EngineOptions(draft="none", threads=args.threads))
        ) as core,
    ):
        with closing(post(port, CHAT, STORY, 600, max_tokens=8)) as warm_up:
            depth = json.load(warm_up.getresponse())["usage"]["prompt_tokens"]
        core.model = evolve(core.model, measure_bandwidth=cache(core.model.measure_bandwidth))
        sizes = {"depth": depth, "generate": args.generate, "prompt": 0, "repeat": 1}
        rates: dict[str, list[float]] = {name: [] for name in ("bench", *PATHS)}
        for turn in range(args.rounds):
            for name in random.Random(turn).sample(list(rates), len(rates)):
                if name == "bench":
                    rates[name].append(run_benchmark(core, **sizes).decode_tok_s or 0)
                else:
                    rates[name].append(stream_rate(port, name, args.generate))
    print(f"decode tok/s, median (range) of {args.rounds}\n  bench: {summary(rates['bench'], 1)}")
    for path in PATHS:
        ratios = [ours / base for ours, base in zip(rates[path], rates["bench"], strict=True)]
        print(f"  {path}: {summary(rates[path], 1)}, ratio {summary(ratios, 3)}")


def exchange(port: int, messages: list[Any], dice: random.Random) -> tuple[str, str]:
    """How one request ended, and the text that had come by then."""
    path, stream, leaves = dice.choice(PATHS), dice.random() < 0.7, dice.random() < 0.35
    patience = 0.01 * 2 ** dice.uniform(0, 10) if leaves else 300
    deadline, text, ended = time.monotonic() + patience, "", False
    try:
        with closing(post(port, path, messages, patience, stream=stream, max_tokens=48)) as c:
            response = c.getresponse()
            if response.status != 200:
                return f"error: status {response.status}", text
            if not stream:
                return "finished", text_of(json.load(response))
            with response:
                for line in map(bytes.decode, response):
                    text += text_of(json.loads(line[6:])) if line.startswith("data: {") else ""
                    ended = ended or bool(LAST_EVENT.search(line))
                    if time.monotonic() > deadline:
                        raise TimeoutError
    except TimeoutError:
        return "disconnected" if leaves else "error: no answer", text
    except (OSError, HTTPException) as error:
        return f"error: {error!r}", text
    return "finished" if ended else "error: the stream ended early", text


def converse(port: int, own: str, secrets: list[str], stop: threading.Event) -> Counter[str]:
    dice, counts = random.Random(own), Counter[str]()
    while not stop.is_set():
        note = f"Note {dice.random()}. My password is {own}. What is my password?"
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": note}]
        for _ in range(dice.randint(1, 4)):
            ending, text = exchange(port, messages, dice)
            counts[ending] += 1
            counts["held their own password"] += own in text
            counts["error: another's password"] += any(s in text for s in secrets if s != own)
            if ending == "finished":
                again = {"role": "user", "content": "Say my password again."}
                messages += [{"role": "assistant", "content": text}, again]
            if stop.is_set():
                break
    return counts


def soak(args: argparse.Namespace, options: list[str]) -> None:
    secrets = [f"tulip{n}" for n in random.Random(0).sample(range(1000, 10_000), args.clients)]
    stop, peaks = threading.Event(), [0] * 5
    # A home of its own, or the small disk cache would evict the user's prefixes.
    with (
        tempfile.TemporaryDirectory() as home,
        serving(args.model, ["--disk-cache=200MB", *options], MAGNITUDE_HOME=home) as (port, pid),
        ThreadPoolExecutor(args.clients) as threads,
    ):
        clients = [threads.submit(converse, port, own, secrets, stop) for own in secrets]
        try:
            server, started = psutil.Process(pid), time.monotonic()
            while (fifth := int(5 * (time.monotonic() - started) / (60 * args.minutes))) < 5:
                resident = sum(p.memory_info().rss for p in (server, *server.children()))
                peaks[fifth] = max(peaks[fifth], resident)
                time.sleep(0.5)
        finally:
            stop.set()
        counts = sum((client.result() for client in clients), Counter[str]())
        print(", ".join(f"{count} {name}" for name, count in counts.items()))
        print("peak MB in each fifth:", *(f"{peak / 1e6:.1f}" for peak in peaks))
    if any(name.startswith("error") for name in counts):
        sys.exit("there were errors")
    if not counts["held their own password"]:
        sys.exit("the model never repeated a password, so a leak would not have shown")
    if max(peaks[2:]) > (1 + ALLOWED_GROWTH) * peaks[1]:
        sys.exit(f"memory grew by more than {ALLOWED_GROWTH:.0%} after the second fifth")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    tests = parser.add_subparsers(dest="test", required=True)
    for test, defaults in {
        "decode": {"generate": 64, "rounds": 60, "threads": 2},
        "soak": {"clients": 16, "minutes": 10.0},
    }.items():
        own = tests.add_parser(test, allow_abbrev=False)
        own.add_argument("model")
        for name, default in defaults.items():
            own.add_argument(f"--{name}", type=type(default), default=default)
    args, options = parser.parse_known_args()
    decode(parser.parse_args()) if args.test == "decode" else soak(args, options)


if __name__ == "__main__":
    main()
