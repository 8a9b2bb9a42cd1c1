"""Each check refuses what it says it does."""

import math
import threading

import pytest
from attrs import evolve

from magnitude.api import InlineTool, LogitsProcessor, ThrottlePolicy
from magnitude.testing import (
    ConformanceError,
    check_inline_tool,
    check_logits_processor,
    check_throttle_policy,
)

ECHO = InlineTool(
    name="echo",
    description="Repeats.",
    parameters={"type": "object", "properties": {"text": {"type": "string"}}},
    run=lambda arguments: arguments["text"],
)
SAMPLES = [({"text": "a"}, "a")]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"name": "two words"}, "cannot call"),
        ({"description": " "}, "description"),
        ({"parameters": {"text": "string"}}, "schema of an object"),
        ({"parameters": {"type": "object", "required": {"text"}}}, "must be JSON"),
        ({"run": lambda arguments: "b"}, "gave 'b', not 'a'"),
        (
            {"run": lambda a: a.get("text") or threading.Event().wait(2), "seconds": 0.3},
            "took over",
        ),
    ],
)
def test_inline_tools(change, complaint):
    check_inline_tool(ECHO, SAMPLES)
    with pytest.raises(ConformanceError, match=complaint):
        check_inline_tool(evolve(ECHO, **change), SAMPLES)


def test_a_tools_time_is_bounded():
    with pytest.raises(ValueError, match="at most 60"):
        evolve(ECHO, seconds=math.inf)


def remembering(prompt, output, logits, seen=[]):  # noqa: B006
    seen += output
    logits[seen] -= 1


@pytest.mark.parametrize(
    ("adjust", "complaint"),
    [
        (lambda prompt, output, logits: logits - 1, "in place"),
        (lambda prompt, output, logits: logits.fill(-math.inf), "best logit -inf"),
        (lambda prompt, output, logits: output.append(1), "changed the output"),
        (remembering, "must not remember"),
    ],
)
def test_logits_processors(adjust, complaint):
    with pytest.raises(ConformanceError, match=complaint):
        check_logits_processor(LogitsProcessor(name="bad", start=lambda spellings: adjust))


@pytest.mark.parametrize("share", [50, -0.1, math.nan, None, "0.5", True])
def test_throttle_policies(share):
    with pytest.raises(ConformanceError, match="from 0 to 1"):
        check_throttle_policy(ThrottlePolicy(name="bad", start=lambda: lambda: share))
