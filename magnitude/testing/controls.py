"""Checks inline tools, logits processors and throttle policies."""

import asyncio
import json
import re
import time
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np

from magnitude.interfaces.controls import Adjust, InlineTool, LogitsProcessor, ThrottlePolicy
from magnitude.server.controls.inline_tools import ToolRunner
from magnitude.server.controls.throttle_policies import ask
from magnitude.testing.comparison import ConformanceError, require
from magnitude.weights.formats import Floats

SPELLINGS = (
    *(bytes([byte]) for byte in range(256)),
    *(word.encode() for word in (" the", "The", "\n\n", "é", "—", " 🌍", "<|end|>", "")),
)
_OUTPUT_LENGTHS = (0, 1, 2, 3, 8, 40, 300)
_WRONG_VALUES: Sequence[object] = (None, -1, "", [], {})


def check_inline_tool(tool: InlineTool, samples: Sequence[tuple[Mapping[str, Any], str]]) -> None:
    """`samples` pairs arguments with the result that they should get. The tool is also called with
    missing and mistyped arguments, for which it may raise but must not hang."""
    require(re.fullmatch("[A-Za-z0-9_-]{1,64}", tool.name), f"models cannot call {tool.name!r}")
    require(tool.description.strip(), "a model needs a description to know when to call a tool")
    require(tool.parameters.get("type") == "object", "parameters must be the schema of an object")
    try:
        json.dumps(tool.parameters, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ConformanceError(f"parameters must be JSON: {error}") from error
    require(samples, "give at least one sample")
    for arguments, expected in samples:
        result = _timely_result(tool, arguments)
        require(result == expected, f"{arguments} gave {result!r}, not {expected!r}")
    names = tool.parameters.get("properties", ())
    for arguments in ({}, *(dict.fromkeys(names, value) for value in _WRONG_VALUES)):
        _timely_result(tool, arguments)


def check_logits_processor(
    processor: LogitsProcessor, spellings: Sequence[bytes] = SPELLINGS
) -> None:
    """Requests take turns, and a preempted one resumes, so order must make no difference."""
    dice = Random(0)
    few = dice.choices(range(len(spellings)), k=3)
    cases = [
        (dice.choices(tokens, k=dice.randint(1, 50)), dice.choices(tokens, k=length))
        for tokens in (range(len(spellings)), few)
        for length in _OUTPUT_LENGTHS
    ]
    logits = np.random.default_rng(0).standard_normal(len(spellings), np.float32)
    adjust = processor.start(spellings)
    results = [_adjusted(adjust, *case, logits) for case in cases]
    changes = any(not np.array_equal(result, logits) for result in results)
    require(changes, "it never changed the logits: it must do that in place")
    for case, result in reversed(list(zip(cases, results, strict=True))):
        same = np.array_equal(_adjusted(adjust, *case, logits), result)
        require(same, "the same arguments gave other logits: it must not remember earlier calls")


def check_throttle_policy(policy: ThrottlePolicy) -> None:
    limit = policy.start()
    for _ in range(4):
        started = time.monotonic()
        try:
            ask(limit)
        except Exception as error:
            raise ConformanceError(f"asking {policy.name} failed: {error!r}") from error
        require(time.monotonic() - started < 1, "a policy must answer within a second")


def _timely_result(tool: InlineTool, arguments: Mapping[str, Any]) -> str:
    started = time.monotonic()
    result = asyncio.run(ToolRunner(tool).call(json.dumps(arguments)))
    timely = time.monotonic() - started < tool.seconds
    require(timely, f"{arguments} took over the tool's {tool.seconds:g} s")
    return result


def _adjusted(adjust: Adjust, prompt: list[int], output: list[int], logits: Floats) -> Floats:
    result, given = logits.copy(), list(output)
    adjust(tuple(prompt), given, result)
    require(given == output, "it changed the output that it was given")
    require(np.isfinite(result.max()), f"it made the best logit {result.max()}")
    return result
