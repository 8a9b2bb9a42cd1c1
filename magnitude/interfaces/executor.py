"""The step contract: how the engine runs a backend's compiled model.

A step is a ragged batch of spans, one for each sequence. A span brings its own inputs and sampling,
and gets its own outputs back, so one request never decides how another runs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from magnitude.graph.graph import Graph
from magnitude.graph.state import Recurrent, Retention, Window
from magnitude.interfaces.tuner import Choice
from magnitude.weights.formats import Bytes, Floats

MAX_LOGPROBS = 20
MAX_BIASES = 16384
"""The most biases and penalties together in one `RowSampling`."""
NO_TOKEN = -1
"""What a device samples from a row whose best logit is not a finite number."""
NOISE_COLUMNS = 512
"""Tokens whose ids are equal modulo this form a column, and share one value of a row's noise."""


@frozen(kw_only=True)
class Capabilities:
    """What a backend can do beyond `Executor.run`. A device declares them, and its executors repeat
    them. The engine asks for nothing that is not declared."""

    inputs: bool = False
    """The backend takes `Span.inputs` and `Span.bidirectional`, and can give an output for every
    token, as images and pipeline stages need."""
    sampling: bool = False
    """`Executor.start` takes `Span.samples`."""
    overlap: bool = False
    """A step may start while the one before runs, and read its tokens by `pending_token`."""
    draft_graphs: bool = False
    """`Executor.draft` runs `Graph.draft`."""
    expert_offloading: bool = False
    """`Device.load_offloaded` keeps only some experts on the device."""


@frozen
class PageTable:
    """One sequence's pages in one state group.

    Paged and window groups: `pages[i]` holds the positions from `(first + i) * page_tokens`, and
    the table covers every position that the span reads or writes.

    Recurrent groups: `pages[0]` holds the state before the span. The state after its last certain
    token is written there, and the state after speculative token i (from 1) to `pages[i]`.
    """

    pages: Sequence[int]
    first: int = 0


@frozen(eq=False)
class Biases:
    """Amounts to add to the logits of distinct tokens."""

    tokens: NDArray[np.intp]
    amounts: Floats


@frozen(kw_only=True, eq=False)
class RowSampling:
    """How to sample a token from a row of logits. The default is greedy.

    Add `biases`. Divide the positive logits of `repeated` tokens by `repetition_penalty`, and
    multiply their others. Add `penalties`, and drop the tokens that `mask` does not allow.

    At a `temperature` of 0, take the first of the best. Otherwise keep the `top_k` best (all if 0)
    and their ties; of those, the fewest best that hold `top_p` of the weight, and weigh at least
    `min_p` of the best. Choose the first of the `NOISE_COLUMNS` whose weight times exp(`noise`) is
    largest. In it, take the token, in order of id, at which the running weight passes `fraction` of
    the column's.

    With Gumbel noise and a uniform fraction, a token's chance is exactly its share of the weight.
    Likely tokens seldom share a column, so a drafter that has the noise mostly draws the same one.
    """

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    noise: Floats = field(default=np.zeros(NOISE_COLUMNS, np.float32), repr=False)
    fraction: float = 0
    biases: Biases | None = None
    repetition_penalty: float = 1
    repeated: NDArray[np.bool_] | None = None
    penalties: Biases | None = None
    mask: NDArray[np.bool_] | None = None
    logprobs: int | None = None
    """How many alternatives to report beside the token's log-probability, or None for neither."""


@frozen
class TokenLogprob:
    """A token's log-probability in the model's own distribution, before bias, penalties and
    temperature."""

    token: int
    logprob: float
    top: Sequence[tuple[int, float]]


@frozen
class Span:
    """The new tokens of one sequence. No other span of the step touches a page that it writes."""

    tokens: Sequence[int]
    start: int
    """The position of `tokens[0]`: how many tokens the state already holds."""
    outputs: int
    """How many of the last tokens need outputs; 0 in the middle of a chunked prefill."""
    tables: Sequence[PageTable]
    """One table for each of `Executor.pools`."""
    speculative: int = 0
    """How many of the last tokens are a draft, which may be taken back. Never all of them."""
    inputs: Mapping[str, Floats] = field(factory=dict)
    """Values of `Graph.inputs`, with a row for each token. One that is left out is zeros."""
    samples: bool = False
    """Whether the device samples its output rows. Otherwise they come back."""
    bidirectional: bool = False
    """Whether its tokens all see each other, in the layers with `Attention.bidirectional`."""
    preceding: Sequence[int] = field(default=(), eq=False)
    """The last few tokens before `start`, for `host_embed`. No backend reads them."""


@frozen
class SpanOutput:
    """What a step gives one span: sampled tokens, or else its rows of the graph's outputs."""

    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprob] = ()
    rows: Mapping[str, Floats] = field(factory=dict)


@frozen
class StartedStep:
    """A step whose forward pass is under way. How to sample it can be said as late as this, so that
    penalties and masks may depend on the tokens of the step before."""

    sample: Callable[[Sequence[RowSampling]], None]
    """Takes a `RowSampling` for each output row of the spans that sample, and keeps none of their
    arrays. It is called once, before `wait` and before any other step starts."""
    wait: Callable[[], Sequence[SpanOutput]]
    """Gives each span's output. It is called once, even if `sample` has failed."""
    draft_next: Callable[[Sequence[Span]], Callable[[], Mapping[str, Floats]]] | None = None
    """A step of one span that samples may offer this, to be called between `sample` and `wait`. It
    queues `Executor.draft` for span n of those given, if the sampled tokens confirm n speculative
    ones. The result waits for that draft, and may be called until the next step starts."""


def pending_token(row: int) -> int:
    """Stands in a span for the token that the step before is sampling from that output row."""
    return -1 - row


class PagePool(ABC):
    """The memory of one state group. The engine numbers pages from 0, lowest free first."""

    retention: Retention
    page_bytes: int

    @abstractmethod
    def commit(self, page: int) -> None:
        """Back a page with memory, of any content. May raise `InsufficientMemoryError`."""

    @abstractmethod
    def release(self, page: int) -> None:
        """Let the page's memory go back to the system."""

    @abstractmethod
    def copy(self, source: int, target: int) -> None: ...

    @abstractmethod
    def read(self, page: int) -> bytes: ...

    @abstractmethod
    def write(self, page: int, data: bytes) -> None: ...

    def start_read(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        """Starts to copy each page into one of `rows`. The result finishes that, and is called
        once, on any thread, while later steps run. Until it returns, the pages are neither written
        nor released, and no other such result is called. By default, all is done at once.

        Each row is contiguous, but `rows` as a whole need not be, nor aligned. Several copies may
        be started before the first is finished."""
        for page, row in zip(pages, rows, strict=True):
            row.data[:] = self.read(page)
        return lambda: None

    def start_write(self, pages: Sequence[int], rows: Bytes) -> Callable[[], None]:
        """The reverse of `start_read`. No later step uses the pages until it has finished."""
        for page, row in zip(pages, rows, strict=True):
            self.write(page, row.tobytes())
        return lambda: None

    def room(self) -> int | None:
        """The bytes that still fit, for a pool that may fill before the engine's budget does."""
        return None


class Executor(ABC):
    """A graph compiled for one device and cache format, which vLLM calls a model runner. It is used
    by one thread at a time."""

    capabilities = Capabilities()
    pools: Sequence[PagePool]
    max_rows: int
    """The most tokens in one step, over all spans."""
    chunk_rows: int | None = None
    """What `max_rows` would be without bidirectional spans. Other prompts keep to that."""
    max_outputs: int
    """The most output rows in one step, and the most spans."""

    @abstractmethod
    def run(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run one step that samples nothing. Returns the graph's outputs, such as `logits`, with
        the spans' rows in order. The caller may use and overwrite them until the next step."""

    def start(self, spans: Sequence[Span]) -> StartedStep:
        """Start one step.

        With `Capabilities.overlap`, one more step may start before it is waited for, unless this
        one `returns_rows`. Pools may be used meanwhile, and act after the steps that have started.
        """
        outputs = span_outputs(spans, (), {}, self.run(spans))
        return StartedStep(lambda sampling: None, lambda: outputs)

    def draft(self, spans: Sequence[Span]) -> Mapping[str, Floats]:
        """Run the draft graph on the same pools, as `run` does the main one. Every row is an
        output, so there are at most `max_outputs`, and none is speculative. The spans bring that
        graph's `inputs`."""
        raise ValueError("the executor has no draft graph")

    def pause_with(self, pause: Callable[[], None]) -> None:  # noqa: B027
        """Lets the throttle act within long prefill steps, which may then call `pause` several
        times a second with the device idle. It may block, and does not use the executor. A step
        with an output for every row must not call it, since drafting goes by the times of those."""

    def retune(self, choices: Mapping[str, Choice]) -> None:  # noqa: B027
        """Between steps: change to the kernels that `compile` would make of these choices, and keep
        all pages. An executor that cannot leaves them to the model's next load."""

    def expert_counts(self) -> tuple[int, int]:
        """How often a step needed an offloaded expert, and how often that had to be fetched. Any
        thread may ask, and it never waits."""
        return 0, 0

    def peak_device_bytes(self) -> int | None:
        """The most memory taken so far, on a device that has its own."""
        return None

    @abstractmethod
    def close(self) -> None: ...


def returns_rows(spans: Sequence[Span]) -> bool:
    return any(span.outputs and not span.samples for span in spans)


def step_sampling(
    spans: Sequence[Span], sampling: Sequence[RowSampling], vocabulary: int
) -> list[RowSampling]:
    """Checks the argument of `StartedStep.sample`. Returns how to sample every output row, with
    those that come back as greedy, or nothing if no span samples."""
    if len(sampling) != sum(span.outputs for span in spans if span.samples):
        raise ValueError("each row that is sampled needs one RowSampling")
    for row in sampling:
        ids = [each.tokens for each in (row.biases, row.penalties) if each and len(each.tokens)]
        if sum(map(len, ids)) > MAX_BIASES or not 0 <= (row.logprobs or 0) <= MAX_LOGPROBS:
            raise ValueError("a row has too many biases or log-probabilities")
        if any(each.min() < 0 or each.max() >= vocabulary for each in ids):
            raise ValueError("a bias is for a token that has no logit")
        if any(
            each is not None and each.shape != (vocabulary,) for each in (row.repeated, row.mask)
        ):
            raise ValueError("a mask needs one entry for each logit")
        if row.noise.shape != (NOISE_COLUMNS,):
            raise ValueError(f"a row's noise needs {NOISE_COLUMNS} values")
    given = iter(sampling)
    every = (span.samples for span in spans for _ in range(span.outputs))
    return [next(given) if samples else RowSampling() for samples in every] if sampling else []


def span_outputs(
    spans: Sequence[Span],
    tokens: Sequence[int],
    logprobs: Mapping[int, TokenLogprob],
    rows: Mapping[str, Floats],
) -> list[SpanOutput]:
    """Divides a step's tokens, their `logprobs` by row, and its output rows among its spans."""
    outputs, end = [], 0
    for span in spans:
        start, end = end, end + span.outputs
        if span.samples:
            own = [logprobs[row] for row in range(start, end) if row in logprobs]
            outputs.append(SpanOutput(tokens[start:end], own))
        else:
            outputs.append(SpanOutput(rows={name: each[start:end] for name, each in rows.items()}))
    return outputs


def step_inputs(
    graph: Graph, spans: Sequence[Span], names: Iterable[str] | None = None
) -> dict[str, Floats]:
    """Each of the graph's inputs, or of these, with a row for every token of the step."""
    for span in spans:
        for name, rows in span.inputs.items():
            if name not in graph.inputs:
                raise ValueError(f"the model has no input named {name}")
            if rows.shape != (shape := (len(span.tokens), graph.inputs[name].width)):
                raise ValueError(f"the input {name} must have the shape {shape}, not {rows.shape}")
    joined = {}
    for name in graph.inputs if names is None else names:
        value = graph.inputs[name]
        parts = [
            s.inputs[name] if name in s.inputs else np.zeros((len(s.tokens), value.width), "f4")
            for s in spans
        ]
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        joined[name] = np.ascontiguousarray(whole, np.float32)
    return joined


def split_inputs(spans: Sequence[Span], inputs: Mapping[str, Floats]) -> list[dict[str, Floats]]:
    """The reverse of `step_inputs`: each span's rows."""
    own, end = [], 0
    for span in spans:
        start, end = end, end + len(span.tokens)
        own.append({name: rows[start:end] for name, rows in inputs.items()})
    return own


def check_spans(
    spans: Sequence[Span], pools: Sequence[PagePool], max_rows: int, max_outputs: int, ids: range
) -> None:
    """Raise `ValueError` for a step that native code must not see."""
    rows = outputs = 0
    for span in spans:
        count = len(span.tokens)
        if not (span.start >= 0 and 0 <= span.outputs <= count and 0 <= span.speculative < count):
            raise ValueError("a span needs tokens, at least as many as its outputs, one certain")
        if min(span.tokens) < ids.start or max(span.tokens) >= ids.stop:
            raise ValueError(f"token ids must be from 0 to {ids.stop - 1}")
        for pool, table in zip(pools, span.tables, strict=True):
            if not _covers(table, pool.retention, span):
                raise ValueError("a page table does not cover its span")
        rows, outputs = rows + count, outputs + span.outputs
    if not 0 < rows <= max_rows or max(outputs, len(spans)) > max_outputs:
        raise ValueError(f"a step takes 1 to {max_rows} tokens and up to {max_outputs} outputs")


def _covers(table: PageTable, kind: Retention, span: Span) -> bool:
    if isinstance(kind, Recurrent):
        return table.first == 0 and len(table.pages) > span.speculative
    oldest = max(span.start - kind.tokens + 1, 0) if isinstance(kind, Window) else 0
    end = (table.first + len(table.pages)) * kind.page_tokens
    return table.first * kind.page_tokens <= oldest and span.start + len(span.tokens) <= end
