import logging

import pytest

from magnitude.graph.state import Paged, Recurrent
from magnitude.utils.log import log
from tests.server.conftest import THINKING_TEMPLATE, serve, talk_to
from tests.support.fake_model import fake_model

__all__ = ["serve", "talk_to"]

HYBRID = (Paged(), Recurrent())
"""Such state cannot be cut back, so a snapshot in the wrong place shows."""


def speaker(reply, **options):
    """A model that says `reply(prompt)`, and keeps the prompts that it was given."""
    prompts = []

    def script(prompt):
        prompts.append(prompt)
        return reply(prompt) if callable(reply) else reply

    settings = {"context": 4096, "max_rows": 512, "chat_template": THINKING_TEMPLATE} | options
    model = fake_model(script, **{"retentions": HYBRID} | settings)
    model.executor.prompts = prompts
    return model


def computed(executor):
    """The position of each token that went through the model."""
    spans = [span for step in executor.steps for span in step]
    return [span.start + index for span in spans for index in range(len(span.tokens))]


@pytest.fixture
def logged(caplog, monkeypatch):
    """All that any library logs, down to debugging."""
    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, log.name)
    return caplog
