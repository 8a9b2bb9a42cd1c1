"""What becomes of a sequence's outputs: generated tokens, or the logits themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

import numpy as np
from attrs import frozen

from magnitude.engine.detokenizer import TextStream
from magnitude.engine.line_limit import LineCutter
from magnitude.engine.model import LoadedModel
from magnitude.engine.request import Delta, FinishReason, Listener, Request, Usage, check_vocabulary
from magnitude.engine.sampler import Sampler, log_softmax, token_logprob
from magnitude.engine.sequence import TokenSequence, token_array
from magnitude.errors import ContextOverflowError, MagnitudeError, RequestError
from magnitude.interfaces.executor import NO_TOKEN, RowSampling, SpanOutput, TokenLogprob
from magnitude.kvcache.state import Snapshot
from magnitude.utils.log import log
from magnitude.weights.formats import Floats

_Sampled = tuple[int, Sequence[TokenLogprob]]


@frozen(eq=False)
class Prefix:
    """Tokens with their computed state. Holds its pages until `EngineCore.release`."""

    tokens: Sequence[int]
    snapshot: Snapshot


class Job(ABC):
    """A request inside the engine. It is built and checked on the caller's thread. After that, only
    `cancel` is for other threads."""

    def __init__(self, sequence: TokenSequence, on_error: Callable[[MagnitudeError], None]) -> None:
        self.sequence = sequence
        self.usage = Usage()
        self.cancelled = False
        self._on_error = on_error

    @property
    def may_overlap(self) -> bool:
        """Whether its next step may start before its last token is known."""
        return False

    @property
    def samples_on_device(self) -> bool:
        return False

    def row_sampling(self) -> Sequence[RowSampling]:
        """How the device is to sample its rows, once all of its earlier tokens are known."""
        return ()

    def cancel(self) -> None:
        """Stop reporting, and free the job's pages before the next step. Harmless once done."""
        self.cancelled = True

    @abstractmethod
    def advance(self, output: SpanOutput) -> bool:
        """Take this job's output of one step. Returns whether it is finished."""

    @abstractmethod
    def report(self) -> None:
        """Pass on what `advance` produced. A finished job's pages are free by now."""

    def fail(self, error: MagnitudeError) -> None:
        self._tell(self._on_error, error)

    def _tell(self, listener: Callable[..., None], event: object) -> None:
        if self.cancelled:
            return
        try:
            listener(event)
        except BaseException as error:  # Such as asyncio's CancelledError.
            log.warning("cancelled a request whose listener raised %r", error)
            self.cancel()


class GenerationJob(Job):
    """Generates at most `max_tokens`, all but perhaps the last of which enter the state.

    A benchmark says exactly what is cached: with `isolated`, the prefix cache plays no part. The
    start of the prompt that `origin` covers is then not computed again. With `keep_prefix`,
    `prefix` is set before the last delta, and whoever asked for it must release it.
    """

    def __init__(
        self,
        model: LoadedModel,
        request: Request,
        listener: Listener,
        max_tokens: int,
        *,
        isolated: bool = False,
        origin: Prefix | None = None,
        keep_prefix: bool = False,
    ) -> None:
        prompt = request.prompt
        if len(prompt) + max_tokens - 1 > model.context:
            raise ContextOverflowError(len(prompt), model.context - max_tokens + 1)
        check_vocabulary(prompt, model.vocabulary, "prompt")
        check_vocabulary(list(request.sampling.logit_bias), model.vocabulary, "logit_bias")
        if request.stop and model.tokenizer is None:
            raise RequestError(f"stop strings need a tokenizer, and {model.name} has none", "stop")
        if origin and tuple(origin.tokens) != tuple(prompt[:-1][: len(origin.tokens)]):
            raise ValueError("the prompt must continue its origin by at least one token")
        boundaries = None if isolated or origin or request.scores_prompt else request.boundaries
        sequence = TokenSequence(
            prompt,
            0 if request.scores_prompt else len(prompt) - 1,
            origin.snapshot if origin else None,
            boundaries,
            request.inputs,
        )
        super().__init__(sequence, listener)
        self.prefix: Prefix | None = None
        self.prompt_logprobs: list[TokenLogprob] = []
        """Those of the prompt's tokens after the first, if asked for. Whole by the first delta."""
        self._unscored = len(prompt) - 1 if request.scores_prompt else 0
        self._keep_prefix = keep_prefix
        self._listener = listener
        self.generated = 0
        self.known = len(prompt)
        """How many of the sequence's tokens are ids. Any other is a `pending_token`."""
        self._end = len(prompt) + max_tokens
        self._vocabulary = model.vocabulary
        self._foreseen: object = None
        """The guide's mode when the device was last given masks, or False if a token was forced."""
        self._alternatives = request.logprobs
        ends = model.stop_tokens | request.stop_tokens
        self._stop_tokens = frozenset() if request.ignore_eos else ends
        self._lines = LineCutter(request.line_limit) if request.line_limit else None
        self._sampler = Sampler(
            request.sampling, prompt, model.suppressed_tokens, request.processors
        )
        self._guide = request.guide(request, max_tokens) if request.guide else None
        self._text = TextStream(model.tokenizer, request.stop) if model.tokenizer else None
        self.rejected = False
        """Whether the sequence holds a token that the guide turned down. `restart` mends that."""
        self._deltas: list[Delta] = []

    @property
    def may_overlap(self) -> bool:
        return len(self.sequence.tokens) < self._end and self.samples_on_device

    @property
    def room(self) -> int:
        """How many tokens may follow those that are known."""
        return self._end - self.known

    @property
    def samples_on_device(self) -> bool:
        return self._sampler.runs_on_device and not self._unscored

    def row_sampling(self) -> Sequence[RowSampling]:
        guide, draft, logprobs = self._guide, self.sequence.draft, self._alternatives
        self._foreseen = guide and guide.forced is None and (guide.mode,)
        if guide and guide.forced is not None:
            only = np.zeros(self._vocabulary, np.bool_)
            only[guide.forced] = True
            return [RowSampling(mask=only, logprobs=logprobs)] * (1 + len(draft))
        masks = (guide.mask(), *(guide.draft_masks(draft) if draft else ())) if guide else ()
        return self._sampler.for_device(self.known, self._vocabulary, draft, masks, logprobs)

    def draft_noise(self, count: int) -> Floats | None:
        """The noise with which to draft that many tokens after those that are known."""
        return self._sampler.draft_noise(self.known, count)

    def advance(self, output: SpanOutput) -> bool:
        if not output.tokens:
            rows = self._score(output.rows["logits"])
            return len(rows) > 0 and self._take_all(self._sample(row) for row in rows)
        logprobs = zip(output.logprobs) if output.logprobs else repeat(())
        return self._take_all(zip(output.tokens, logprobs, strict=False), on_device=True)

    def restart(self) -> None:
        """Replace the sequence by one without the rejected token, which a later step may have
        read."""
        old, self.rejected = self.sequence, False
        self.sequence = TokenSequence(
            old.tokens[: self.known], self.known - 1, old.origin, old.boundaries, old.inputs
        )
        self.sequence.cached, self.sequence.diverged_at = old.cached, old.diverged_at

    def report(self) -> None:
        deltas, self._deltas = self._deltas, []
        for delta in deltas:
            self._tell(self._listener, delta)

    def _score(self, rows: Floats) -> Floats:
        """Takes the rows that predict tokens of the prompt, and gives the rest."""
        count = min(len(rows), self._unscored)
        for row in rows[:count]:
            token = self.sequence.tokens[len(self.prompt_logprobs) + 1]
            entry = token_logprob(log_softmax(row), token, self._alternatives or 0)
            self.prompt_logprobs.append(entry)
        self._unscored -= count
        return rows[count:]

    def _sample(self, row: Floats) -> _Sampled:
        if self._alternatives is None:
            return self._sample_guided(row), ()
        unadjusted = log_softmax(row)
        token = self._sample_guided(row)
        return token, (token_logprob(unadjusted, token, self._alternatives),)

    def _sample_guided(self, row: Floats) -> int:
        if not (guide := self._guide):
            return self._sampler.sample(row, self.known)
        while (token := guide.forced) is None:
            # Sampling overwrites its logits, and a copy costs too much to make for every token.
            logits = row.copy() if guide.may_resample else row
            if not guide.rejects(token := self._sampler.sample(logits, self.known, guide.mask())):
                break
        return token

    def _take_all(self, sampled: Iterator[_Sampled], on_device: bool = False) -> bool:
        """Each token is sampled as if there were no draft, so drafting cannot change the output.
        The next row is valid only if the draft had that very token."""
        sequence, before, finished = self.sequence, self.known, False
        draft, sequence.draft = sequence.draft, ()
        for drafted in (*draft, None):
            token, logprobs = next(sampled)
            if token == NO_TOKEN:
                raise self._sampler.failure(
                    self._vocabulary, self._guide.mask() if self._guide else None
                )
            as_sampled = token
            if on_device and self._guide and self._guide.rejects(token):
                # Once a later step has read the token, it cannot simply be replaced.
                read = len(sequence.tokens) > self.known + 1
                self.rejected = read or bool(logprobs) or self._guide.forced is None
                token = token if self.rejected else self._guide.forced or 0
            sequence.tokens[self.known : self.known + 1] = token_array([token])
            if self.rejected:
                break
            finished = self._take(token, logprobs)
            self.usage.accepted += token == drafted
            # A device that accepts drafts itself has gone on from the token that it sampled.
            agrees = token == drafted == as_sampled
            if finished or not agrees or (on_device and not self._as_foreseen()):
                break
        self.usage.drafted += len(draft)
        if draft and sequence.state:
            sequence.state.keep(self.known - before + self.rejected)
        if finished and self._keep_prefix and not self.cancelled and sequence.state:
            self.prefix = Prefix(
                tuple(sequence.tokens[: sequence.state.length]), sequence.state.snapshot()
            )
        return finished

    def _as_foreseen(self) -> bool:
        """Whether the masks that the device was given for the rest of a draft still hold."""
        return not (guide := self._guide) or (
            guide.forced is None and self._foreseen == (guide.mode,)
        )

    def _take(self, token: int, logprobs: Sequence[TokenLogprob]) -> bool:
        self.known += 1
        self.generated += 1
        self.usage.cached_tokens = self.sequence.cached or 0
        self.usage.diverged_at = self.sequence.diverged_at
        self._sampler.accept(token)
        if self._guide:
            delta = self._guide.read(token, logprobs, last=self.known == self._end)
            self.sequence.wants_snapshot |= self._guide.at_boundary
        else:
            text, reason = self._read(token)
            delta = Delta(tokens=(token,), text=text, logprobs=logprobs, finish_reason=reason)
        self._deltas.append(delta)
        return delta.finish_reason is not None

    def _read(self, token: int) -> tuple[str, FinishReason | None]:
        """The text that the token releases, and why it is the last, if it is."""
        reason: FinishReason | None = None
        if token in self._stop_tokens:
            reason = "stop"
        elif self.known == self._end:
            reason = "length"
        if self._text is None:
            return "", reason
        text = "" if reason == "stop" else self._text.push(token)
        if reason:
            text += self._text.flush()
        if self._lines:
            text = self._lines.release(text)
            if self._lines.ended:
                return text, "length"
        self.usage.stop_string = self._text.stop_string
        return text, reason if self._text.stop_string is None else "stop"


class ScoringJob(Job):
    """Collects the logits after every token."""

    def __init__(
        self,
        model: LoadedModel,
        tokens: Sequence[int],
        listener: Callable[[Floats | MagnitudeError], None],
    ) -> None:
        if len(tokens) > model.context:
            raise ContextOverflowError(len(tokens), model.context)
        check_vocabulary(tokens, model.vocabulary, "token_ids")
        super().__init__(TokenSequence(tokens, 0), listener)
        self._listener = listener
        self._logits = np.empty((len(tokens), model.vocabulary), np.float32)
        self._filled = 0

    def advance(self, output: SpanOutput) -> bool:
        logits = output.rows["logits"]
        self._logits[self._filled : self._filled + len(logits)] = logits
        self._filled += len(logits)
        return self._filled == len(self._logits)

    def report(self) -> None:
        if self._filled == len(self._logits):
            self._tell(self._listener, self._logits)
