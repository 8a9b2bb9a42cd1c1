"""Decode speed with and without drafting on real text.

    python benchmarks/drafting.py MODEL.gguf BOOK.txt [--llama-server PROGRAM] [--rounds 3]

Every round has other text, since a drafter remembers earlier output. Prompts are token ids, the
same for both engines, computed before the clock starts. "Copied" is the share of the output's
8-token runs that stood earlier in the prompt or the output: it shows that the model did its task.
"""

import argparse
import inspect
import json
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.conversation import Conversation, Message
from magnitude.engine.core import EngineCore
from magnitude.engine.model import LoadedModel
from magnitude.engine.request import Request, SamplingParams
from magnitude.engine.speculation.policy import Policy
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions

CONTEXT, GENERATE, PIECE, AGENTS, RUN = 4000, 256, 32, 8, 8
TOPICS = ("a lighthouse", "a baker", "the desert", "a violin", "two sisters", "a train", "bees")
SOURCES = (argparse, subprocess, socket, textwrap, inspect)
Tokens = list[int]
Name = tuple[str, str]


class Engine(NamedTuple):
    prepare: Callable[[Tokens], object]
    """Computes a prompt."""
    complete: Callable[[Tokens, float, int, int], Tokens]
    """(prompt, temperature, seed, count) -> output"""


class Tasks:
    """Each gives the prompts that run together, and their temperature."""

    def __init__(self, model: LoadedModel, book: str) -> None:
        assert model.tokenizer
        self._tokenizer, self._chat = model.tokenizer, ChatFormat(model)
        self._book = " ".join(book.split())

    def repeat(self, round: int) -> tuple[list[Tokens], float]:
        passage = self._cut(self._book[50_000 * (round + 1) :])
        ask = f"{passage}\n\nRepeat the passage above, word for word."
        return [self._prompt(ask, " ".join(passage.split()[:12]))], 0

    def edit(self, round: int) -> tuple[list[Tokens], float]:
        source = inspect.getsource(SOURCES[round % len(SOURCES)])
        source = self._cut(source[source.index("\nclass ") + 1 :])
        ask = f"```python\n{source}\n```\n\nRename `self` to `this`, and write out the whole file."
        start = source[: source.index("self")] + "this"
        return [self._prompt(ask, f"```python\n{start}")], 0

    def prose(self, round: int) -> tuple[list[Tokens], float]:
        return self._stories(round, 1)

    def agents(self, round: int) -> tuple[list[Tokens], float]:
        return self._stories(round, AGENTS)

    def _stories(self, round: int, count: int) -> tuple[list[Tokens], float]:
        passage = self._cut(self._book[50_000 * (round + 1) :])
        topics = (TOPICS[(round + agent + count) % len(TOPICS)] for agent in range(count))
        asks = (f"{passage}\n\nNow write a long, new story about {topic}." for topic in topics)
        return [self._prompt(ask, "Once") for ask in asks], 0.8

    def _cut(self, text: str) -> str:
        tokens = self._tokenizer.encode(text[: 8 * CONTEXT], add_special=False)
        return self._tokenizer.decode(tokens[:CONTEXT])

    def _prompt(self, ask: str, start: str) -> Tokens:
        messages = [Message("user", ask), Message("assistant", start)]
        return list(
            self._chat.prepare(Conversation(messages=messages, continues_reply=True)).tokens
        )


def ours(core: EngineCore, policy: Policy | None) -> Engine:
    """`--draft none` only leaves out the policy. One loaded model serves as both, because two
    differ in speed by where their memory happens to lie."""

    def complete(prompt: Tokens, temperature: float, seed: int, count: int) -> Tokens:
        core._stepper.speculator.policy = policy
        sampling = SamplingParams(temperature=temperature, top_k=40, seed=seed)
        request = Request(prompt=prompt, sampling=sampling, max_tokens=count, ignore_eos=True)
        return [token for delta in core.complete(request) for token in delta.tokens]

    return Engine(lambda prompt: complete(prompt, 0, 0, 1), complete)


@contextmanager
def llama_server(program: str, model: str, threads: int, kind: str, saved: str) -> Iterator[Engine]:
    """llama.cpp takes minutes over a prompt, so its servers share what they computed in `saved`."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    def post(path: str, body: Mapping[str, object]) -> bytes:
        url, data = f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode()
        with urllib.request.urlopen(url, data) as response:
            return response.read()

    def complete(prompt: Tokens, temperature: float, seed: int, count: int) -> Tokens:
        body = {"prompt": prompt, "temperature": temperature, "seed": seed, "n_predict": count}
        body |= {"top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True, "return_tokens": True}
        return json.loads(post("completion", body))["tokens"]

    def prepare(prompt: Tokens) -> None:
        file = {"filename": f"{hash(tuple(prompt)):x}"}
        known = Path(saved, file["filename"]).exists()
        if known:
            post("slots/0?action=restore", file)
        complete(prompt, 0, 0, 1)
        if not known:
            post("slots/0?action=save", file)

    options = f"--port {port} -t {threads} -c 8192 -np 1 --spec-type {kind}".split()
    command = [program, "-m", model, "--slot-save-path", saved, *options]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    complete([1], 0, 0, 1)
                    break
                time.sleep(0.5)
            yield Engine(prepare, complete)
        finally:
            server.terminate()


def race(
    engines: Mapping[Name, Engine], prompts: Sequence[Tokens], temperature: float, seed: int
) -> Iterator[tuple[Name, float, float]]:
    """Each engine's tokens a second, and the share that it copied.

    Where drafting makes little difference, a computer's drift would hide it. So sampled text is
    written in short pieces, the engines taking turns. Each request is timed to its own end: the
    last to finish is one whose drafts failed, and it would show their cost and never their gain.
    """
    piece = PIECE if temperature else GENERATE
    texts = {name: [list(prompt) for prompt in prompts] for name in engines}
    seconds = dict.fromkeys(engines, 0.0)
    for engine, prompt in product(engines.values(), prompts):
        engine.prepare(prompt)
    with ThreadPoolExecutor(len(prompts)) as pool:
        for turn in range(GENERATE // piece):
            for name in list(engines)[:: -1 if (seed + turn) % 2 else 1]:
                complete = partial(timed, engines[name].complete, time.perf_counter())
                work = [
                    pool.submit(complete, text, temperature, 999 * seed + 9 * turn + at, piece)
                    for at, text in enumerate(texts[name])
                ]
                for text, output in zip(texts[name], work, strict=True):
                    tokens, took = output.result()
                    text += tokens
                    seconds[name] += took / len(prompts)
    for name, written in texts.items():
        outputs = [text[len(prompt) :] for prompt, text in zip(prompts, written, strict=True)]
        yield name, sum(map(len, outputs)) / seconds[name], median(map(copied, prompts, outputs))


def timed(complete: Callable[..., Tokens], since: float, *request: object) -> tuple[Tokens, float]:
    return complete(*request), time.perf_counter() - since


def copied(prompt: Tokens, output: Tokens) -> float:
    text, seen, repeats = prompt + output, set(), 0
    for end in range(RUN, len(text) + 1):
        run = tuple(text[end - RUN : end])
        repeats += end > len(prompt) and run in seen
        seen.add(run)
    return repeats / len(output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("book", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["edit", "repeat", "prose", "agents"])
    parser.add_argument("--llama-server")
    parser.add_argument("--llama-kinds", nargs="+", default=["ngram-simple", "ngram-mod"])
    parser.add_argument("--llama-prompts", help="a folder that keeps its prompts for a second run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()

    with ExitStack() as stack:
        options = EngineOptions(draft="suffix", threads=args.threads, memory="4GB")
        core = stack.enter_context(EngineCore(load_model(args.model, options)))
        engines: dict[Name, Engine] = {
            ("Magnitude", "none"): ours(core, None),
            ("Magnitude", "suffix"): ours(core, core._stepper.speculator.policy),
        }
        speculator = core._stepper.speculator
        stack.callback(setattr, speculator, "policy", speculator.policy)  # Closing keeps its costs.
        saved = args.llama_prompts or stack.enter_context(TemporaryDirectory())
        for kind in ["none", *args.llama_kinds] if args.llama_server else ():
            peer = llama_server(args.llama_server, args.model, args.threads, kind, saved)
            engines["llama.cpp", kind] = stack.enter_context(peer)
        tasks = Tasks(core.model, args.book.read_text("utf-8"))
        results = defaultdict(list)
        for round in range(args.rounds):
            for task in args.tasks:
                prompts, temperature = getattr(tasks, task)(round)
                able = {
                    n: e for n, e in engines.items() if n[0] == "Magnitude" or len(prompts) == 1
                }
                for name, *figures in race(able, prompts, temperature, round):
                    results[task, *name].append(figures)
                    print(f"round {round}, {task}, {name}: {figures[0]:.1f} tok/s", file=sys.stderr)
    for (task, name, draft), rounds in results.items():
        rates, shares = zip(*rounds, strict=True)
        plain = results[task, name, "none"]
        gains = [rate / base for rate, (base, _) in zip(rates, plain, strict=True)]
        print(f"{task}, {name}, {draft}: {median(rates):.1f} tok/s, {median(gains):.2f}x", end="")
        print(f" ({min(gains):.2f}-{max(gains):.2f}), {median(shares):.0%} copied")


if __name__ == "__main__":
    main()
