from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from magnitude.engine.detokenizer import Detokenizer, TextStream
from tests.support.fake_model import IM_END, IM_START, FakeTokenizer

FRAGMENTS = [b"a", b"b", b" ", "é".encode(), "🙂".encode(), b"\xff", b"\xe4\xb8"]


def pushed(pieces, stop=()):
    """What each piece releases, then what the end does."""
    tokenizer = FakeTokenizer(pieces)
    stream = TextStream(tokenizer, stop)
    tokens = range(tokenizer.size - len(pieces), tokenizer.size)
    return [*map(stream.push, tokens), stream.flush()], stream.stop_string is not None


def cut_at_stop(text, stop):
    for end in range(len(text) + 1):
        if found := [string for string in stop if text[:end].endswith(string)]:
            return text[: end - max(map(len, found))], True
    return text, False


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map(b"".join),
    st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=3),
    st.sets(st.integers(0, 30)),
)
def test_any_division_into_tokens_gives_the_text_before_the_first_stop(data, stop, cuts):
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    texts, stopped = pushed(pieces, stop)
    assert ("".join(texts), stopped) == cut_at_stop(data.decode(errors="replace"), stop)


@given(st.text("abc", max_size=12), st.lists(st.text("abc", min_size=2, max_size=4), max_size=2))
def test_only_what_could_become_a_stop_string_is_held(text, stop):
    texts, stopped = pushed([letter.encode() for letter in text], stop)
    if not stopped:
        endings = [text[start:] for start in range(len(text))]
        possible = [end for end in endings if any(string.startswith(end) for string in stop)]
        assert texts[-1] == max(possible, key=len, default="")


def test_a_character_is_released_with_its_last_byte():
    pieces = [b"x\xf0", b"\x9f\x99", b"\x82y"]
    assert pushed(pieces)[0] == ["x", "", "🙂y", ""]


def test_only_a_new_text_loses_the_space_before_its_first_word():
    def words(continues_text, strips):
        text = Detokenizer(tokenizer := FakeTokenizer([b" Hi", b" there"], strips), continues_text)
        return [text.push(tokenizer.size - 2), text.push(tokenizer.size - 1)]

    assert words(continues_text=False, strips=True) == ["Hi", " there"]
    assert words(continues_text=True, strips=True)[0] == " Hi"
    assert words(continues_text=False, strips=False)[0] == " Hi"


def test_special_and_padding_tokens_add_no_text_but_can_be_named_as_stops():
    tokenizer = FakeTokenizer()
    stream = TextStream(tokenizer, ["<|im_start|>"])
    assert [stream.push(token) for token in (IM_END, tokenizer.size, ord("<"))] == ["", "", ""]
    assert stream.stop_string is None
    assert stream.push(IM_START) == "<"
    assert stream.stop_string == "<|im_start|>"
