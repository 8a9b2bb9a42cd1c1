import re
from itertools import chain

import pytest

from magnitude.bench.quality import retrieval
from magnitude.bench.retrieval import DEPTHS, FILLER, TASKS, ScorePair, questions
from magnitude.cli.options import token_counts
from magnitude.errors import OptionError


def solved(prompt):
    """By a reader that sees only the prompt."""
    text, _, asked = prompt.rpartition("\n\n")
    if key := re.search(r"for ([a-z-]+)\?", asked):
        return re.findall(rf"code for {key[1]} is (\d+)", text)
    holders = [re.search(r"\d+", asked)[0]]
    for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
        if source in holders:
            holders.append(name)
    return holders[1:]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("text", [FILLER * 20, "no full stops here " * 50, "x"], ids=len)
def test_the_prompt_alone_gives_the_answers_and_nothing_else_does(task, text):
    for question in chain(*questions(task, 512, 50, seed=0)):
        found = solved(question.within(text))
        assert sorted(found) == sorted(question.answers)
        assert question.score(" ".join(found).lower()) == 1
        assert question.score(" ".join(found[1:])) == (len(found) - 1) / len(found)
        assert question.score(question.asked + question.reply_start) == 0


@pytest.mark.parametrize("task", ["single", "multi-key"])
def test_the_answer_stands_at_its_depth(task):
    asked = list(chain(*questions(task, 512, len(DEPTHS), seed=0)))
    prompts = [question.within(FILLER * 100) for question in asked]
    places = [p.index(q.answers[0]) / len(p) for p, q in zip(prompts, asked, strict=True)]
    assert places == pytest.approx(DEPTHS, abs=0.03) and [q.depth for q in asked] == [*DEPTHS]


def test_a_text_with_four_keys_is_asked_for_each():
    first, second = questions("multi-key", 512, 6, seed=0)
    assert (len(first), len(second)) == (4, 2)
    assert len({question.within(FILLER * 20).rpartition("\n\n")[0] for question in first}) == 1
    assert len({question.answers[0] for question in first + second}) == 6


def test_the_error_is_that_of_the_paired_difference():
    cell = retrieval(
        [ScorePair(None, 1, 1), ScorePair(None, 0, 0), ScorePair(None, 0, 1)] * 3, "t", 1
    )
    assert (cell.samples, round(cell.score), round(cell.baseline_score)) == (9, 33, 67)
    assert cell.standard_error == pytest.approx(100 * 0.5 / 3)


def test_lists_as_people_type_them():
    assert token_counts(" 4K, 512 512;1024,", "--lengths") == [512, 1024, 4096]
    for wrong in (
        "",
        "4,096",
        "1e3",
        "-512",
        "9" * 5000,
        "٥١٢",
        ",".join(map(str, range(200, 300))),
    ):
        with pytest.raises(OptionError, match="--lengths must be"):
            token_counts(wrong, "--lengths")
