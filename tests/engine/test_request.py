import numpy as np
import pytest

from magnitude.engine.request import MAX_STOP_LENGTH, MAX_STOP_STRINGS, Request, SamplingParams
from magnitude.errors import RequestError

NAN, INF = float("nan"), float("inf")
BAD_SAMPLING = {
    "temperature": [-0.1, NAN, INF, True, "1", None, 10**5000],
    "top_k": [-1, 1.5, True, np.True_, 10**30, [10**5000]],
    "top_p": [-0.1, 1.1, NAN, np.True_],
    "min_p": [-0.1, 1.1],
    "repetition_penalty": [0, INF],
    "presence_penalty": [-2.1, NAN],
    "frequency_penalty": [2.1, []],
    "logit_bias": [[1], {"1": 1}, {True: 1}, {1: NAN}, {1: 101}, {1: "1"}],
    "seed": [1.5, True, 2**64, -(2**63) - 1],
}
BAD_REQUEST = {
    "prompt": [
        [],
        "text",
        b"text",
        None,
        5,
        {1},
        [1.0],
        [1, True],
        [[1]],
        np.zeros(3),
        np.array(1),
    ],
    "max_tokens": [0, 1.5, True],
    "stop": ["", [""], [1], 5, b"x", ["x"] * (MAX_STOP_STRINGS + 1), "x" * (MAX_STOP_LENGTH + 1)],
    "logprobs": [-1, 21, True],
    "ignore_eos": [1, "no"],
}


@pytest.mark.parametrize("name", [*BAD_SAMPLING, *BAD_REQUEST])
def test_bad_values_name_their_field(name):
    for value in (BAD_SAMPLING | BAD_REQUEST)[name]:
        with pytest.raises(RequestError, match=f"^{name} must") as caught:
            if name in BAD_SAMPLING:
                SamplingParams(**{name: value})
            else:
                Request(**{"prompt": [1], name: value})
        assert caught.value.param == name
        assert len(str(caught.value)) < 150


def test_a_request_keeps_its_own_plain_copies():
    tokens, bias = [np.int32(1), 2], {np.int64(3): np.float32(1)}
    request = Request(prompt=tokens, stop="end", sampling=SamplingParams(logit_bias=bias))
    tokens.clear()
    bias.clear()
    assert (request.prompt, request.stop) == ((1, 2), ("end",))
    assert set(map(type, request.prompt)) == {int}
    assert request.sampling.logit_bias == {3: 1.0}
    assert Request(prompt=np.arange(3)).prompt == (0, 1, 2)


@pytest.mark.parametrize("two", [2, 2.0, np.uint8(2)])
def test_a_whole_number_is_read_as_an_int(two):
    request = Request(prompt=[1], max_tokens=two, sampling=SamplingParams(seed=two))
    assert [repr(request.max_tokens), repr(request.sampling.seed)] == ["2", "2"]


@pytest.mark.parametrize("given", [{"temperature": "hot"}, {"logit_bias": {1: "hot"}}])
def test_an_error_quotes_the_value_as_it_was_given(given):
    with pytest.raises(RequestError, match="not 'hot'"):
        SamplingParams(**given)
