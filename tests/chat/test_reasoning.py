"""Reasoning has a budget, and no reply is an empty success."""

import numpy as np
import pytest
from attrs import evolve

from magnitude import Engine, RequestError
from magnitude.chat.conversation import DEFAULT_BUDGET, budget_of
from magnitude.engine.model import SpeculativeConfig
from tests.chat.families import ASK, TOOLS
from tests.engine.audit import assert_only_the_cache_holds_pages
from tests.engine.test_overlap import SamplingFake
from tests.engine.test_speculation import drafter
from tests.support.fake_model import ALL_RETENTIONS, CHATML, IM_END, fake_model

THINKING = CHATML + "{{ '<think>\n' if add_generation_prompt }}{# </think> #}"
CALL = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'


def thinker(thought, answer, sampled="on the host"):
    """A model that writes `thought` and ends, or `answer` once its reasoning is closed. After
    either, its second choice is an exclamation mark."""
    model = fake_model(
        chat_template=THINKING, retentions=ALL_RETENTIONS, context=4096, max_rows=256
    )

    def logits(views):
        reply = model.tokenizer.decode(views[0].tolist()).rpartition("assistant\n<think>\n")[2]
        written, closed, said = reply.partition("</think>")
        rest = (answer[len(said) :] if closed else thought[len(written) :]).encode()
        row = np.zeros(model.vocabulary, np.float32)
        row[ord("!")], row[rest[0] if rest else IM_END] = 30, 60
        return row

    model.executor._logits = logits
    if sampled != "on the host":
        model.executor.__class__ = SamplingFake
    if sampled == "with drafts":
        guesses = drafter(lambda history, limit: [*b"mmmm"][:limit])
        model = evolve(model, drafting=SpeculativeConfig([guesses]))
    return model


@pytest.fixture(params=["on the host", "on the device", "with drafts"])
def chat(request):
    def chat(thought, answer, **options):
        with Engine(thinker(thought, answer, request.param)) as engine:
            reply = engine.chat(ASK, temperature=0, **options)
            assert_only_the_cache_holds_pages(engine._core)
        return reply.reasoning, reply.text, reply.finish_reason, len(reply.tool_calls)

    return chat


@pytest.mark.parametrize("budget", [1, 50, 101])
def test_an_answer_follows_the_budget(chat, budget):
    assert chat("m" * 3000, "\n\nYes.", reasoning_budget=budget) == (
        "m" * budget,
        "Yes.",
        "stop",
        0,
    )


def test_the_default_leaves_room_for_an_answer(chat):
    assert chat("m" * 3000, "Yes.", max_tokens=200) == ("m" * 150, "Yes.", "stop", 0)
    assert chat("m" * 3000, "Yes.", max_tokens=200, reasoning_budget=-1)[1:3] == ("", "length")


def test_a_character_is_not_cut_by_the_budget():
    with Engine(fake_model("é" * 99, chat_template=THINKING)) as engine:
        assert engine.chat(ASK, reasoning_budget=5, max_tokens=15).reasoning == "ééé"


def test_a_template_without_a_switch_still_stops_reasoning(chat):
    assert chat("Hm, well", "Yes.", thinking=False) == ("H", "Yes.", "stop", 0)


def test_so_does_one_whose_model_opens_its_reasoning_itself():
    model = fake_model("<think>\nHm, well", chat_template=CHATML + "{# </think> #}")
    with Engine(model) as engine:
        assert engine.chat(ASK, thinking=False, max_tokens=18).reasoning == "H"


def test_ending_inside_the_reasoning_closes_it(chat):
    assert chat("Hmmmm.", "\n\nYes.") == ("Hmmmm.", "Yes.", "stop", 0)
    assert chat("Hm.", '{"a": 1}', schema={"type": "object"}) == ("Hm.", '{"a": 1}', "stop", 0)
    assert chat("Hm.", CALL, tools=TOOLS, tool_choice="required") == ("Hm.", "", "stop", 1)


def test_a_call_that_ends_the_reasoning_needs_no_closing(chat):
    assert chat(f"Hm.\n{CALL}", "Never.", tools=TOOLS) == ("Hm.", "", "stop", 1)


@pytest.mark.parametrize("written", [CALL.replace("read", "grep"), CALL[:-20], f"{CALL}\nWait."])
def test_reasoning_that_ends_with_no_usable_call_is_closed(chat, written):
    assert chat(f"Hm.\n{written}", "Yes.", tools=TOOLS) == (f"Hm.\n{written}", "Yes.", "stop", 0)


def test_a_reply_cannot_end_before_it_has_said_something(chat):
    assert chat("Hm.\n</think>", "\n\n") == ("Hm.", "!", "stop", 0)
    assert chat("Hm.", "") == ("Hm.", "!", "stop", 0)


def test_the_budget_computes_no_token_twice_and_leaves_the_device_only_to_close():
    model = thinker("m" * 3000, "Yes.", "on the device")
    with Engine(model) as engine:
        reply = engine.chat(ASK, temperature=0, reasoning_budget=100)
    rows = sum(len(span.tokens) for step in model.executor.steps for span in step)
    assert rows <= reply.prompt_tokens + len(reply.tokens) and model.executor.ahead >= 99


def test_stop_strings_count_only_in_the_answer(chat):
    thought = "Paris is in France.\n</think>"
    assert chat(thought, "\n\nFrance", stop=["Paris", "\n"])[:2] == (
        "Paris is in France.",
        "France",
    )
    assert chat(thought, "\n\nIn France, Paris", stop="Paris")[1:3] == ("In France, ", "stop")


@pytest.mark.parametrize(
    ("stated", "effort", "room", "tokens"),
    [
        (None, None, 100_000, DEFAULT_BUDGET),
        (None, None, 4096, 3072),
        (None, "low", 100_000, 2048),
        (None, "max", 100_000, 91_808),
        (1024, "high", 2000, 1024),
        (31_999, None, 32_000, 28_000),
        (-1, "low", 500, 500),
    ],
)
def test_where_the_budget_comes_from(stated, effort, room, tokens):
    assert budget_of(stated, effort, DEFAULT_BUDGET).within(room) == tokens


@pytest.mark.parametrize("budget", [-2, 1.5, "9", True])
def test_a_bad_budget_is_named(budget):
    with Engine(fake_model()) as engine, pytest.raises(RequestError, match="reasoning_budget"):
        engine.chat(ASK, reasoning_budget=budget)
