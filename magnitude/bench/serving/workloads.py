"""What each server is asked, and the figures that one run of it gives."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from random import Random
from statistics import fmean, median

from attrs import frozen

from magnitude.bench.serving.client import Client, TimedReply
from magnitude.bench.serving.servers import watching
from magnitude.checkpoint.tokenizer import Tokenizer
from magnitude.errors import OptionError

TURN_TOKENS = 128
"""The new text in each of an agent's turns, as a tool's result would be."""
TEMPERATURE = 0.8
_FEWEST_TIMED_TOKENS = 8
_RUN_WORDS = 6
_MOST_CHARACTERS_A_TOKEN = 16
_TOPICS = ("a lighthouse", "a baker", "the desert", "a violin", "two sisters", "a train", "bees")

Figures = dict[str, float | None]
Run = Callable[[Client], Figures]


@frozen(kw_only=True)
class Sizes:
    generate: int
    agents: int
    turns: int


class Workloads:
    """Each method makes one run, which every server then gets word for word."""

    def __init__(self, text: str, tokenizer: Tokenizer, sizes: Sizes, longest: int) -> None:
        self._text, self._tokenizer, self._sizes = " ".join(text.split()), tokenizer, sizes
        self._random = Random(0)
        if (count := len(self._tokens(0, longest))) < longest:
            raise OptionError(f"the text has {count} tokens, too few for a context of {longest}")

    def repeat(self, context: int) -> Run:
        passage = self._passage(context)
        start = " ".join(passage.split()[:8])
        ask = f'Repeat the whole passage above, word for word. Begin with "{start}".'
        return self._alone(passage, ask, 0)

    def prose(self, context: int) -> Run:
        ask = f"Now write a long, new story about {self._random.choice(_TOPICS)}."
        return self._alone(self._passage(context), ask, TEMPERATURE)

    def agents(self, context: int) -> Run:
        sizes, seed = self._sizes, self._random.randrange(2**30)
        shared = {"role": "system", "content": f"{_mark()}{self._passage(context)}"}
        scripts = [
            [self._passage(TURN_TOKENS) for _ in range(sizes.turns)] for _ in range(sizes.agents)
        ]

        def talk(client: Client, script: Sequence[str]) -> list[TimedReply]:
            messages, replies = [shared], []
            for passage in script:
                messages.append(
                    {"role": "user", "content": f"{passage}\n\nDiscuss this at length."}
                )
                replies.append(reply := client.chat(messages, TEMPERATURE, sizes.generate, seed))
                messages.append({"role": "assistant", "content": reply.answer})
            return replies

        def run(client: Client) -> Figures:
            pool = ThreadPoolExecutor(sizes.agents)
            try:
                with watching(client.server.process) as memory:
                    started = time.perf_counter()
                    talks = list(pool.map(lambda script: talk(client, script), scripts))
                    seconds = time.perf_counter() - started
            finally:
                pool.shutdown(wait=False)
            replies = [reply for each in talks for reply in each]
            return _of_replies(replies) | {
                "first_token_s": _median([each[0].first_token_seconds for each in talks]),
                "later_first_token_s": _median(
                    [reply.first_token_seconds for each in talks for reply in each[1:]]
                ),
                "total_tok_s": sum(reply.output_tokens for reply in replies) / seconds,
                "peak_memory_bytes": max(memory, default=None),
                "memory_per_agent_bytes": (max(memory) - memory[0]) / sizes.agents
                if memory
                else None,
            }

        return run

    def _alone(self, passage: str, ask: str, temperature: float) -> Run:
        messages = [{"role": "user", "content": f"{_mark()}{passage}\n\n{ask}"}]
        seed = self._random.randrange(2**30)

        def run(client: Client) -> Figures:
            reply = client.chat(messages, temperature, self._sizes.generate, seed)
            waited, new = reply.first_token_seconds, reply.prompt_tokens - reply.cached_tokens
            return _of_replies([reply]) | {
                "first_token_s": waited,
                "prefill_tok_s": new / waited if waited else None,
                "copied_share": copied_share(passage, reply.text),
            }

        return run

    def _passage(self, count: int) -> str:
        """A passage from a new place each time, since drafters remember what they have seen."""
        last = max(len(self._text) - _MOST_CHARACTERS_A_TOKEN * count, 0)
        place = self._random.randint(0, last)
        sentence = self._text.rfind(". ", max(place - 500, 0), place)
        return self._tokenizer.decode(self._tokens(place if sentence < 0 else sentence + 2, count))

    def _tokens(self, place: int, count: int) -> list[int]:
        text = self._text[place : place + _MOST_CHARACTERS_A_TOKEN * count]
        return self._tokenizer.encode(text, add_special=False, parse_special=False)[:count]


WORKLOADS: Mapping[str, Callable[[Workloads, int], Run]] = {
    "repeat": Workloads.repeat,
    "prose": Workloads.prose,
    "agents": Workloads.agents,
}


def _mark() -> str:
    """Keeps a server from finding the prompt in its cache, even from an earlier comparison."""
    return f"Document {10**7 + secrets.randbelow(9 * 10**7)}:\n"


def _of_replies(replies: Sequence[TimedReply]) -> Figures:
    return {
        "prompt_tokens": fmean(reply.prompt_tokens for reply in replies),
        "cached_tokens": fmean(reply.cached_tokens for reply in replies),
        "output_tokens": fmean(reply.output_tokens for reply in replies),
        "decode_tok_s": decode_rate(replies),
    }


def decode_rate(replies: Sequence[TimedReply]) -> float | None:
    """Tokens a second, over the tokens after each reply's first."""
    tokens, seconds = 0, 0.0
    for reply in replies:
        if reply.first_token_seconds is not None and reply.output_tokens >= _FEWEST_TIMED_TOKENS:
            tokens += reply.output_tokens - 1
            seconds += reply.seconds - reply.first_token_seconds
    return tokens / seconds if seconds else None


def copied_share(passage: str, output: str) -> float | None:
    """The share of the output's runs of words that stand in the passage or earlier in the output.
    It shows whether a model did its task, and how much a drafter had to copy."""
    words, given = f"{passage} {output}".split(), len(passage.split())
    seen: set[tuple[str, ...]] = set()
    copied = []
    for start in range(len(words) - _RUN_WORDS + 1):
        run = tuple(words[start : start + _RUN_WORDS])
        if start >= given:
            copied.append(run in seen)
        seen.add(run)
    return fmean(copied) if copied else None


def _median(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
