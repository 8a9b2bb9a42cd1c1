"""One request neither holds up the others nor leaves the server broken."""

import errno
import re

import pytest

from magnitude.utils import worker
from tests.server.conftest import CHAT, COMPLETIONS, body_for
from tests.support.fake_model import fake_model

COUNT = "/v1/messages/count_tokens"


@pytest.mark.parametrize(
    ("path", "turns"), [(CHAT, 1), (CHAT, 101), (COUNT, 101), (COMPLETIONS, 1)]
)
def test_a_huge_prompt_is_judged_by_its_start(serve, monkeypatch, path, turns):
    site, size, read = serve(fake_model()), 6_000_000, []
    encode = site.model.tokenizer.encode
    monkeypatch.setattr(
        site.model.tokenizer,
        "encode",
        lambda text, **how: read.append(len(text)) or encode(text, **how),
    )
    texts = [f"{turn} ".ljust(size // turns, "x") for turn in range(turns)]
    body = body_for(path, texts[0])
    if turns > 1:
        roles = ["user", "assistant"] * turns
        body["messages"] = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
    response = site.http.post(path, json=body)
    assert response.status_code == (200 if path == COUNT else 400)
    tokens = int(re.search(r'(?:too long: |"input_tokens":)(\d+)', response.text)[1])
    assert tokens == pytest.approx(size, rel=0.01) and sum(read) < size / 4


@pytest.mark.parametrize(("deaths", "status"), [(1, 200), (2, 500)])
def test_a_renderer_that_is_killed_mid_render_is_not_the_requests_fault(
    site, monkeypatch, deaths, status
):
    ask, left = worker._Child.ask, [*range(deaths)]

    def dying(child, *arguments):
        if left:
            left.pop()
            child._process.kill()
        return ask(child, *arguments)

    monkeypatch.setattr(worker._Child, "ask", dying)
    assert site.http.post(CHAT, json=body_for(CHAT)).status_code == status and not left
    assert site.chat().choices[0].message.content == "ok"


def test_a_renderer_that_cannot_start_is_tried_again(serve, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(worker, "_Child", refuse)
        site = serve(fake_model("ok"))
        response = site.http.post(CHAT, json=body_for(CHAT))
    assert response.status_code == 500 and "did not start: Cannot allocate" in response.text
    assert site.chat().choices[0].message.content == "ok"
