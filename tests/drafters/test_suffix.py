from hypothesis import given
from hypothesis import strategies as st

from magnitude_plugins.drafters import suffix


def guess(text, limit=5, create=None):
    guesser = (create or suffix.start())()
    guesser.extend(list(text))
    return guesser.guess(limit)


def test_it_follows_the_longest_match_rather_than_the_latest():
    assert bytes(guess(b"the red fox. a red hen. the red").tokens) == b" fox."


def test_it_follows_the_commonest_continuation_and_doubts_a_disputed_one():
    result = guess(b"1ab-x.2ab-y.3ab-x.4ab-z.5ab", 3)
    assert bytes(result.tokens) == b"-x."
    assert result.confidence[1] < result.confidence[0] < result.confidence[2]


def test_a_repetition_goes_on_beyond_what_was_seen():
    assert bytes(guess(b"-abcabc", 8).tokens) == b"abcabcab"


def test_new_text_gets_no_guess():
    assert not guess(b"a").tokens and not guess(b"abcdb").tokens


def test_earlier_output_is_remembered_but_not_its_prompt_and_not_for_ever():
    def serve(prompt, output):
        guesser = create()
        guesser.extend(list(prompt))
        guesser.extend(list(output))
        guesser.close()

    create = suffix.start()
    serve(b"secret words", b"import os")
    serve(b"?", b"next")
    assert bytes(guess(b"> imp", 12, create).tokens) == b"ort os"
    assert not guess(b"> secr", 12, create).tokens
    serve(b"?", b"." * suffix.REMEMBERED_TOKENS)
    assert not guess(b"> imp", 12, create).tokens


@given(st.lists(st.lists(st.sampled_from([0, 1, 250_000]), min_size=1, max_size=200), min_size=1))
def test_a_guess_continues_a_longest_match_found_by_brute_force(pieces):
    guesser, text = suffix.start()(), []
    for piece in pieces:
        guesser.extend(piece)
        text += piece

    def matched(end):
        reach = range(min(end, suffix.LONGEST_MATCH) + 1)
        return max(n for n in reach if text[end - n : end] == text[len(text) - n :])

    lengths = {end: matched(end) for end in range(1, len(text))}
    longest = max(lengths.values(), default=0)
    tokens = guesser.guess(1).tokens
    if longest < 2:
        assert not tokens
    else:
        assert tokens[0] in {text[end] for end, length in lengths.items() if length == longest}
