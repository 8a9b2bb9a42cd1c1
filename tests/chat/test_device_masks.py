"""A grammar's masks on a device, with overlap and under drafts, give the host's reply."""

from random import Random

import numpy as np
import pytest
from attrs import evolve

from magnitude import Engine
from magnitude.engine.model import SpeculativeConfig
from tests.chat.families import ASK
from tests.chat.test_reasoning import THINKING
from tests.engine.test_overlap import SamplingFake
from tests.engine.test_speculation import drafter
from tests.support.fake_model import ALL_RETENTIONS, IM_END, fake_model

SCHEMA = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 12} for name in ("first", "second")},
    "required": ["first", "second"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "note", "strict": True, "parameters": SCHEMA}}]
ASKED = {"answer": {"schema": SCHEMA}, "call": {"tools": TOOLS, "tool_choice": "required"}}


def restless_model():
    """It writes random letters, and often wants to end the turn, which the guide must deal with."""
    model = fake_model(
        chat_template=THINKING,
        retentions=ALL_RETENTIONS,
        context=4096,
        max_rows=256,
        max_outputs=32,
    )
    hashed = model.executor._logits
    model.executor._logits = lambda views: hashed(views) + 31 * (np.arange(264) == IM_END)
    return model


@pytest.mark.parametrize("asked", ASKED)
@pytest.mark.parametrize("seed", range(4))
def test_the_reply_is_the_hosts(asked, seed):
    options = {
        "temperature": 0,
        "reasoning_budget": 10 * seed + 1,
        "max_tokens": 400,
        **ASKED[asked],
    }
    messages = [*ASK, {"role": "user", "content": str(seed)}]
    with Engine(restless_model()) as engine:
        want = engine.chat(messages, **options)
    random, model = Random(seed), restless_model()
    model.executor.__class__ = SamplingFake

    def guess(history, limit):
        return [*want.tokens[len(history) - want.prompt_tokens :][: random.randrange(9)], 0][:limit]

    with Engine(evolve(model, drafting=SpeculativeConfig([drafter(guess)]))) as engine:
        assert engine.chat(messages, **options).tokens == want.tokens
    spans = [span for step in model.executor.steps for span in step if span.outputs]
    assert want.finish_reason == "stop" and all(span.samples for span in spans)
    assert any(span.speculative for span in spans)
