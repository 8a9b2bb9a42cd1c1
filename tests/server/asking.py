"""Sends any fields to each generating route, through its official client."""

import anthropic
import openai
import pytest

from magnitude.server.models.served import ServedModel
from tests.server.conftest import HELLO

CHATS = ["chat", "responses", "messages"]
ROUTES = [*CHATS, "completions"]
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)


def ask(site, route, **fields):
    if route == "messages":
        create, body = site.claude.messages.create, {"messages": HELLO, "max_tokens": 1000}
    elif route == "responses":
        create, body = site.client.responses.create, {"input": "Hello"}
    elif route == "chat":
        create, body = site.client.chat.completions.create, {"messages": HELLO}
    else:
        create, body = site.client.completions.create, {"prompt": "Once"}
    return create(model="m", **body, extra_body=fields)


def refusal(site, route, **fields):
    """The message of the 400 that these fields get."""
    with pytest.raises(REFUSED) as raised:
        ask(site, route, **fields)
    return raised.value.response.json()["error"]["message"]


def read_as(site, route, **fields):
    """What the model was asked, in terms that belong to no protocol."""
    requests, prepare = [], ServedModel.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ServedModel, "prepare", lambda *a: requests.append(a[1]) or prepare(*a))
        site.model.executor._rest_of_reply.clear()
        ask(site, route, **fields)
    return requests[0]
