"""Divides memory between a model's weights and its state."""

from bisect import bisect_right

from attrs import frozen

from magnitude.errors import InsufficientMemoryError, OptionError
from magnitude.interfaces.backend import Footprint
from magnitude.kvcache.state import sequence_bytes
from magnitude.loader.options import EngineOptions
from magnitude.utils.log import size_text

DEFAULT_SHARE = 0.9
"""Of the memory available at start-up, when `--memory` is not given."""
SHORTEST_CONTEXT = 256
USEFUL_CONTEXT = 32768
"""What a coding agent needs, when `--context` is not given."""


@frozen
class Fit:
    context: int
    state_budget: int


def memory_limit(options: EngineOptions, available: int) -> int:
    if options.memory is not None and options.memory <= available:
        return options.memory
    return int(available * DEFAULT_SHARE)


def needed_bytes(footprint: Footprint, tokens: int, sequences: int = 1) -> int:
    state = sequence_bytes(footprint.pages, tokens, footprint.max_rows)
    return footprint.weights + footprint.workspace + sequences * state


def longest_context(footprint: Footprint, longest: int, limit: int, sequences: int = 1) -> int:
    return bisect_right(
        range(1, longest + 1), limit, key=lambda tokens: needed_bytes(footprint, tokens, sequences)
    )


def check_context(options: EngineOptions, longest: int) -> None:
    if options.context and options.context > longest:
        raise OptionError(f"context is {options.context}, but this model allows at most {longest}")


def fit(footprint: Footprint, longest: int, options: EngineOptions, available: int) -> Fit:
    """`longest` is the model's own limit on context."""
    check_context(options, longest)
    limit = memory_limit(options, available)
    source = "--memory allows" if limit == options.memory else "there is room for"
    fixed = footprint.weights + footprint.workspace
    fitting = longest_context(footprint, longest, limit)
    wanted = options.context or min(SHORTEST_CONTEXT, longest)
    if fitting < wanted:
        state = needed_bytes(footprint, wanted) - fixed
        advice = f"--context {fitting} would fit" if fitting > 1 else "try a smaller quantization"
        raise InsufficientMemoryError(
            f"not enough memory: the model needs {size_text(fixed)} and {wanted} tokens of context "
            f"{size_text(state)} more, but {source} {size_text(limit)}; {advice}"
        )
    return Fit(options.context or fitting, limit - fixed)
