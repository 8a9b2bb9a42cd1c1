"""Puts each retrieval question to two engines, in a prompt of a given length."""

from collections.abc import Iterator, Sequence

from attrs import frozen

from magnitude.bench.evaluation.tasks import Question
from magnitude.chat.conversation import Conversation, Message
from magnitude.chat.format import ChatFormat
from magnitude.checkpoint.tokenizer import Tokenizer
from magnitude.engine.core import EngineCore
from magnitude.engine.request import Request, SamplingParams
from magnitude.errors import OptionError

TOKENS_FOR_AN_ANSWER = 16


@frozen
class Asked:
    depth: float | None
    score: float
    baseline_score: float


class Examiner:
    """Every prompt starts with the same text, so the prefix cache saves all before its first
    needle."""

    def __init__(
        self, core: EngineCore, baseline: EngineCore, tokenizer: Tokenizer, haystack: Sequence[int]
    ) -> None:
        self._runners, self._tokenizer, self._haystack = (core, baseline), tokenizer, haystack
        self._chat = ChatFormat(baseline.model) if baseline.model.chat_template else None

    def ask(self, questions: Sequence[Question], length: int) -> Iterator[Asked]:
        """About one text. A prompt and the longest reply together have at most `length` tokens."""
        reply = TOKENS_FOR_AN_ANSWER * len(questions[0].answers)
        for question, prompt in zip(
            questions, self._fitted(questions, length - reply), strict=True
        ):
            request = Request(
                prompt=prompt, sampling=SamplingParams(temperature=0), max_tokens=reply
            )
            replies = ("".join(d.text for d in each.complete(request)) for each in self._runners)
            yield Asked(question.depth, *map(question.score, replies))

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
