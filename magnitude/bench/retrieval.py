"""Needle-in-a-haystack questions in the manner of RULER (Hsieh et al., 2024), in words of our own,
and the test that puts them to two engines."""

import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from random import Random

from attrs import frozen

from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.conversation import Conversation, Message
from magnitude.checkpoint.tokenizer import Tokenizer
from magnitude.engine.core import EngineCore
from magnitude.engine.request import Request, SamplingParams
from magnitude.errors import OptionError

DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
NEEDLES, HOPS = 4, 4
FILLER = "The river runs on. The hills stay put. The day is long. Night comes after. "
"""The haystack's text when the user gives no text."""

_ADJECTIVES = "amber brave calm dusty eager faint gentle hollow icy jolly keen lofty".split()  # noqa: SIM905
_NOUNS = "anchor badger candle drum engine falcon garden hammer island jacket kettle".split()  # noqa: SIM905
_NUMBERS = "Some secret codes are hidden in this text. Remember them, as I will ask about them."
_SENTENCE_END = re.compile(r"(?<=[.!?]) ")
TOKENS_FOR_AN_ANSWER = 16


@frozen
class Question:
    introduction: str
    needles: Sequence[tuple[float, str]]
    """Each sentence, with its depth in the text from 0 to 1."""
    asked: str
    reply_start: str
    answers: Sequence[str]
    depth: float | None
    """The answer's depth, if it stands in one place."""

    def within(self, text: str) -> str:
        sentences = _SENTENCE_END.split(text)
        if len(sentences) < 2 * len(DEPTHS):  # Code, or a language with other full stops
            sentences = text.split(" ")
        count = len(sentences)
        for earlier, (depth, needle) in enumerate(sorted(self.needles, key=lambda each: each[0])):
            sentences.insert(round(depth * count) + earlier, needle)
        return f"{self.introduction}\n\n{' '.join(sentences)}\n\n{self.asked}"

    def score(self, reply: str) -> float:
        return sum(answer.lower() in reply.lower() for answer in self.answers) / len(self.answers)


def _keys(random: Random, count: int) -> list[str]:
    words = zip(random.sample(_ADJECTIVES, count), random.sample(_NOUNS, count), strict=True)
    return ["-".join(pair) for pair in words]


def _codes(random: Random, count: int) -> list[str]:
    return [str(code) for code in random.sample(range(10**6, 10**7), count)]


def _among(random: Random, depths: Sequence[float]) -> list[Question]:
    keys, codes = _keys(random, len(depths)), _codes(random, len(depths))
    sentences = map("The secret code for {} is {}.".format, keys, codes)
    needles = list(zip(depths, sentences, strict=True))
    asked, reply_start = "What is the secret code for {}?", "The secret code for {} is"
    return [
        Question(_NUMBERS, needles, asked.format(key), reply_start.format(key), [code], depth)
        for key, code, depth in zip(keys, codes, depths, strict=True)
    ]


def _multi_value(random: Random) -> Question:
    (key,), codes = _keys(random, 1), _codes(random, NEEDLES)
    return Question(
        _NUMBERS,
        [(random.random(), f"One secret code for {key} is {code}.") for code in codes],
        f"What are all the secret codes for {key}?",
        f"The {NEEDLES} secret codes for {key} are",
        codes,
        None,
    )


def _variables(random: Random) -> Question:
    initials = random.sample(string.ascii_uppercase, HOPS + 1)
    names = [first + "".join(random.choices(string.ascii_uppercase, k=4)) for first in initials]
    (value,) = _codes(random, 1)
    sources = [value, *(f"VAR {name}" for name in names)]
    sentences = map("VAR {} = {}.".format, names, sources)
    return Question(
        "Assignments to variables are hidden in this text. Follow them, as I will ask about them.",
        list(zip(sorted(random.random() for _ in names), sentences, strict=True)),
        f"Which variables end up with the value {value}?",
        f"The {len(names)} variables with the value {value} are",
        names,
        None,
    )


TASKS: Mapping[str, Callable[[Random, Iterator[float]], list[Question]]] = {
    "single": lambda random, depths: _among(random, [next(depths)]),
    "multi-key": lambda random, depths: _among(random, list(islice(depths, NEEDLES))),
    "multi-value": lambda random, _: [_multi_value(random)],
    "variables": lambda random, _: [_variables(random)],
}


def questions(task: str, length: int, count: int, seed: int) -> Iterator[list[Question]]:
    """Lists of questions, each about one text. A larger `count` keeps those of a smaller one."""
    random, depths = Random(f"{task} {length} {seed}"), cycle(DEPTHS)
    while count > 0:
        yield (together := TASKS[task](random, depths)[:count])
        count -= len(together)


@frozen
class ScorePair:
    depth: float | None
    score: float
    baseline_score: float


class RetrievalTest:
    """Every prompt starts with the same text, so the prefix cache saves all before its first
    needle."""

    def __init__(
        self, core: EngineCore, baseline: EngineCore, tokenizer: Tokenizer, haystack: Sequence[int]
    ) -> None:
        self._cores, self._tokenizer, self._haystack = (core, baseline), tokenizer, haystack
        self._chat = ChatFormat(baseline.model) if baseline.model.chat_template else None

    def ask(self, questions: Sequence[Question], length: int) -> Iterator[ScorePair]:
        """Scores both engines on questions about one text. A prompt and the longest reply together
        have at most `length` tokens."""
        reply = TOKENS_FOR_AN_ANSWER * len(questions[0].answers)
        for question, prompt in zip(
            questions, self._fitted(questions, length - reply), strict=True
        ):
            request = Request(
                prompt=prompt, sampling=SamplingParams(temperature=0), max_tokens=reply
            )
            replies = ("".join(d.text for d in each.complete(request)) for each in self._cores)
            yield ScorePair(question.depth, *map(question.score, replies))

    def _fitted(self, questions: Sequence[Question], length: int) -> list[Sequence[int]]:
        kept = length - len(self._prompt(questions[0], 0))
        while kept > 0:
            prompts = [self._prompt(question, kept) for question in questions]
            if (excess := max(map(len, prompts)) - length) <= 0:
                return prompts
            kept -= excess
        raise OptionError("the shortest of --lengths leaves no room for text around a question")

    def _prompt(self, question: Question, kept: int) -> Sequence[int]:
        text = question.within(self._tokenizer.decode(self._haystack[:kept]))
        if not self._chat:
            return self._tokenizer.encode(f"{text}\n{question.reply_start}", parse_special=False)
        messages = [Message("user", text), Message("assistant", question.reply_start)]
        conversation = Conversation(messages=messages, continues_reply=True, thinking=False)
        return self._chat.prepare(conversation).tokens
