import openai
import pytest

from tests.server.conftest import ALLOW_COMPLETIONS, REPLY
from tests.support.fake_model import fake_model

pytestmark = ALLOW_COMPLETIONS


def greedy(site, prompt, count):
    return bytes(site.model.executor.expected_greedy(prompt, count)).decode()


@pytest.mark.parametrize("prompt", ["ab", ["ab"], [97, 98], [[97, 98]]])
def test_every_shape_of_prompt(babbling, prompt):
    answer = babbling.complete(prompt, temperature=0)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (greedy(babbling, b"ab", 16), "length")
    assert (answer.object, answer.usage.total_tokens) == ("text_completion", 18)


def test_choices_are_numbered_prompt_by_prompt(babbling):
    options = {"prompt": ["a", "bc"], "n": 2, "temperature": 0, "max_tokens": 5}
    expected = [greedy(babbling, prompt, 5) for prompt in (b"a", b"a", b"bc", b"bc")]
    answer = babbling.complete(**options)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 20)

    *chunks, last = babbling.complete(
        **options, stream=True, stream_options={"include_usage": True}
    )
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert (texts, last.usage) == (expected, answer.usage)


def test_logprobs(scripted):
    whole = scripted.complete(logprobs=2, max_tokens=99).choices[0].logprobs
    assert whole.tokens[4:8] == ["w", "\\xc3", "\\xb6", "r"]
    assert whole.text_offset[4:8] == [4, 5, 5, 6]
    assert whole.text_offset[-1] == len(REPLY)
    for token, logprob, top in zip(
        whole.tokens, whole.token_logprobs, whole.top_logprobs, strict=True
    ):
        assert len(top) == 2 and top[token] == logprob
    parts = [
        c.choices[0].logprobs for c in scripted.complete(logprobs=2, max_tokens=99, stream=True)
    ]
    for name, values in whole.to_dict().items():
        assert [value for part in parts for value in getattr(part, name)] == values


def test_a_token_that_the_tokenizer_lacks_is_named_by_its_id(babbling):
    answer = babbling.complete(logit_bias={"263": 100}, logprobs=0, max_tokens=1)
    assert answer.choices[0].logprobs.tokens == ["token_id:263"]


def test_a_model_without_a_tokenizer_takes_token_ids(serve):
    site = serve(fake_model(tokenizer=None))
    tokens = site.complete([1], temperature=0, max_tokens=2, logprobs=0).choices[0].logprobs.tokens
    assert tokens == [f"token_id:{token}" for token in site.model.executor.expected_greedy([1], 2)]
    for request in (site.complete, site.chat):
        with pytest.raises(openai.BadRequestError, match="no tokenizer"):
            request()
