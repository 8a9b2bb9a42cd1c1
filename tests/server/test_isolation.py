"""One request neither holds up the others nor leaves the server broken."""

import re

import pytest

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
