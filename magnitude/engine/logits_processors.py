"""Runs plugins' logits processors for one request."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from magnitude.engine.model import LoadedModel
from magnitude.errors import MagnitudeError
from magnitude.interfaces.controls import Adjust, LogitsProcessor
from magnitude.utils.log import log
from magnitude.weights.formats import Floats


class ProcessorError(MagnitudeError):
    """A logits processor's failure, which costs one request and says nothing of the model's
    health."""


def start_processors(
    processors: Sequence[LogitsProcessor], model: LoadedModel
) -> dict[str, Adjust]:
    if not processors:
        return {}
    tokenizer = model.tokenizer
    spellings = tuple(
        tokenizer.token_bytes(token) if tokenizer and token < tokenizer.size else b""
        for token in range(model.vocabulary)
    )
    started = {}
    for processor in processors:
        try:
            started[processor.name] = processor.start(spellings)
        except Exception as error:
            raise _failure(processor.name, f"cannot start: {error!r}") from error
    return started


class LogitsProcessors:
    def __init__(self, processors: Mapping[str, Adjust], prompt: Sequence[int]) -> None:
        self.output: list[int] = []
        self._processors = processors
        self._prompt = tuple(prompt)

    def apply(self, logits: Floats, mask: NDArray[np.bool_] | None) -> None:
        """A client relies on its grammar. So where the processors ban all that `mask` allows, the
        logits stay as they were."""
        before = None if mask is None else logits.copy()
        for name, adjust in self._processors.items():
            try:
                adjust(self._prompt, self.output, logits)
            except Exception as error:
                # Its message could quote the request, and this one is logged.
                log.debug("a logits processor failed", exc_info=True)
                raise _failure(name, f"raised {type(error).__name__}") from error
            if not np.isfinite(best := logits.max()):
                raise _failure(name, f"made the best logit {best}")
        if mask is not None and logits.max(where=mask, initial=-np.inf) == -np.inf:
            logits[:] = before


def _failure(name: str, what: str) -> ProcessorError:
    return ProcessorError(f"the logits processor {name} {what}")
