"""`magnitude eval`: KL divergence, perplexity and retrieval scores of a model against its 16-bit
baseline, on the same tokens. The results' fields are the names that `--json` gives."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from itertools import cycle, islice, pairwise, product
from statistics import fmean, stdev

import numpy as np
from attrs import evolve, frozen

from magnitude.bench.retrieval import DEPTHS, FILLER, TASKS, RetrievalTest, ScorePair, questions
from magnitude.catalog.resolve import open_checkpoint
from magnitude.checkpoint.tokenizer import Tokenizer
from magnitude.checkpoint.weights import is_quantized
from magnitude.engine.core import EngineCore
from magnitude.engine.model import LoadedModel
from magnitude.errors import CheckpointError, OptionError
from magnitude.interfaces.registry import installed
from magnitude.loader.load import load_model
from magnitude.loader.options import EngineOptions
from magnitude.loader.tuning.divergence import Scored, score_steps
from magnitude.loader.tuning.kv_auto import SAMPLE
from magnitude.utils.log import notice, progress

_MOST_CHARACTERS_A_TOKEN = 16


@frozen(kw_only=True)
class Divergence:
    """KL divergence and perplexity over the text's tokens from `start` up to `end`."""

    start: int
    end: int
    kl: float
    kl_p99: float
    top_token_agreement: float
    perplexity: float
    baseline_perplexity: float


@frozen(kw_only=True)
class Retrieval:
    """Scores are in percent. None stands for all tasks, lengths or depths together."""

    task: str | None
    length: int | None
    depth: float | None
    samples: int
    score: float
    baseline_score: float
    standard_error: float | None
    """The error of the difference between the two models, which answered the same questions."""


def divergence(scored: Sequence[Scored], start: int, end: int) -> Divergence:
    rows = scored[start:end]
    divergences = [row.divergence for row in rows]
    return Divergence(
        start=start,
        end=end,
        kl=fmean(divergences),
        kl_p99=float(np.quantile(divergences, 0.99)),
        top_token_agreement=fmean(row.agrees for row in rows),
        perplexity=_perplexity([row.logprob for row in rows]),
        baseline_perplexity=_perplexity([row.baseline_logprob for row in rows]),
    )


def _perplexity(logprobs: Sequence[float | None]) -> float:
    return math.exp(min(-fmean(each for each in logprobs if each is not None), 700))


def retrieval(
    asked: Sequence[ScorePair], task: str | None, length: int | None, depth: float | None = None
) -> Retrieval:
    differences = [each.score - each.baseline_score for each in asked]
    error = 100 * stdev(differences) / math.sqrt(len(asked)) if len(asked) > 1 else None
    return Retrieval(
        task=task,
        length=length,
        depth=depth,
        samples=len(asked),
        score=100 * fmean(each.score for each in asked),
        baseline_score=100 * fmean(each.baseline_score for each in asked),
        standard_error=error,
    )


@frozen(kw_only=True)
class EvalSettings:
    text: str | None
    lengths: Sequence[int]
    """The context lengths, ascending."""
    tasks: Sequence[str]
    samples: int
    seed: int


@frozen(kw_only=True)
class Evaluation:
    version: str
    model: str
    settings: Mapping[str, str | int]
    baseline: str
    baseline_settings: Mapping[str, str | int]
    seed: int
    divergence: Sequence[Divergence]
    retrieval: Sequence[Retrieval]


def evaluate(
    name: str, baseline_name: str, options: EngineOptions, settings: EvalSettings
) -> Evaluation:
    if unknown := [task for task in settings.tasks if task not in TASKS]:
        raise OptionError(f"there is no task {unknown[0]!r}: choose from {', '.join(TASKS)}")
    opened, opened_baseline = open_checkpoint(name), open_checkpoint(baseline_name)
    if is_quantized(opened_baseline, installed().formats):
        notice(f"The baseline {opened_baseline.name} has quantized weights, and a 16-bit cache.")
    options = evolve(options, context=settings.lengths[-1], draft="none")
    with ExitStack() as running, ExitStack() as loaded:
        loaded.callback((model := load_model(opened, options)).close)
        exact = evolve(options, kv="f16", quantize="none")
        loaded.callback((baseline := load_model(opened_baseline, exact)).close)
        text = settings.text or SAMPLE.read_text("utf-8")
        tokenizer, tokens = _tokens(model, baseline, text, settings.lengths[-1])
        divergences = list(_divergences(model, baseline, tokens, settings.lengths))
        loaded.pop_all()  # From here on, the engine cores own them.
        core, other = (running.enter_context(EngineCore(each)) for each in (model, baseline))
        haystack = _haystack(tokenizer, settings.text or FILLER, settings.lengths[-1])
        answers = _answers(RetrievalTest(core, other, tokenizer, haystack), settings)
    return Evaluation(
        version=version("magnitude-engine"),
        model=model.name,
        settings=dict(model.settings),
        baseline=baseline.name,
        baseline_settings=dict(baseline.settings),
        seed=settings.seed,
        divergence=divergences,
        retrieval=list(_retrievals(answers)),
    )


def _tokens(
    model: LoadedModel, baseline: LoadedModel, text: str, most: int
) -> tuple[Tokenizer, list[int]]:
    if not (model.tokenizer and baseline.tokenizer):
        raise CheckpointError(f"{(baseline if model.tokenizer else model).name} has no tokenizer")
    text = text[: _MOST_CHARACTERS_A_TOKEN * most]
    tokens, others = (
        each.encode(text, parse_special=False)[:most]
        for each in (model.tokenizer, baseline.tokenizer)
    )
    if tokens != others or model.vocabulary != baseline.vocabulary:
        raise OptionError(f"{baseline.name} is no baseline for {model.name}: their tokens differ")
    if len(tokens) < 2:
        raise OptionError("the text must have at least 2 tokens")
    return baseline.tokenizer, tokens


def _haystack(tokenizer: Tokenizer, text: str, length: int) -> list[int]:
    """The text on one line, repeated if it is short."""
    words = " ".join(text[: _MOST_CHARACTERS_A_TOKEN * length].split())
    tokens = tokenizer.encode(f" {words}", add_special=False, parse_special=False)
    return list(islice(cycle(tokens), length))


def _divergences(
    model: LoadedModel, baseline: LoadedModel, tokens: Sequence[int], lengths: Sequence[int]
) -> Iterator[Divergence]:
    """The divergence between each two lengths, and last over the whole text."""
    scored: list[Scored] = []
    with progress(f"Comparing {len(tokens)} tokens", len(tokens)) as advance:
        for step in score_steps(model.executor, baseline.executor, tokens):
            scored += step
            advance(len(step))
    if cuts := [length for length in lengths if length < len(tokens) - 1]:
        yield from (divergence(scored, *band) for band in pairwise([0, *cuts, len(tokens)]))
    yield divergence(scored, 0, len(tokens))


def _answers(test: RetrievalTest, settings: EvalSettings) -> dict[tuple[str, int], list[ScorePair]]:
    answers: dict[tuple[str, int], list[ScorePair]] = {}
    for task, length in product(settings.tasks, settings.lengths) if settings.samples else ():
        with progress(f"Asking {task} at {length} tokens", settings.samples) as advance:
            for together in questions(task, length, settings.samples, settings.seed):
                answers.setdefault((task, length), []).extend(test.ask(together, length))
                advance(len(together))
    return answers


def _retrievals(answers: Mapping[tuple[str, int], Sequence[ScorePair]]) -> Iterator[Retrieval]:
    for (task, length), asked in answers.items():
        yield retrieval(asked, task, length)
        for depth in DEPTHS:
            if there := [each for each in asked if each.depth == depth]:
                yield retrieval(there, task, length, depth)
    if answers:
        yield retrieval([each for asked in answers.values() for each in asked], None, None)
