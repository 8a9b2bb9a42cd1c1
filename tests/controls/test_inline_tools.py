import json
import threading

import openai
import pytest
from attrs import evolve

from magnitude.api import InlineTool
from magnitude.engine.model import SpeculativeConfig
from magnitude.interfaces.registry import installed
from magnitude.server.controls.inline_tools import MAX_OVERDUE, MAX_RESULT_CHARACTERS
from magnitude.server.controls.options import Controls
from magnitude.server.generation.tool_loop import MAX_CALLS
from tests.controls.conftest import computed, speaker
from tests.server.conftest import CHAT, HELLO, call_text, eventually
from tests.server.talks import READ, TALKS

ADD = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"to": {"enum": [41]}}, "required": ["to"]},
}
CALL = call_text("add", to=41)
RESULT = "Tool result:\n"


@pytest.fixture
def adding(serve):
    def site_of(model, run=lambda arguments: str(arguments["to"] + 1), **options):
        calls = []
        tool = InlineTool(**ADD, run=lambda given: (calls.append(given), run(given))[1], **options)
        site = serve(model, controls=Controls(tools=[tool]))
        site.calls = calls
        return site

    return site_of


def calling_once(prompt):
    _, answered, rest = prompt.rpartition(RESULT)
    if answered:
        return f"<think>\nGood.\n</think>\n\nIt is {rest.partition('<|')[0]}."
    return "Bye." if "Thanks" in prompt else f"<think>\nHm.\n</think>\n\nOne moment.\n{CALL}"


def test_the_client_sees_one_reply_and_nothing_is_computed_twice(adding, talk_to):
    site = adding(speaker(calling_once))
    executor, talk = site.model.executor, talk_to(site).say("41 + 1?")
    turn = talk.ask()
    assert (turn.reasoning, turn.text) == ("Hm.\n\nGood.", "One moment.\n\nIt is 42.")
    assert (turn.calls, turn.ending, site.calls) == ([], "stop", [{"to": 41}])
    assert computed(executor) == list(range(len(computed(executor))))
    assert turn.prompt_tokens == len(site.model.tokenizer.encode(executor.prompts[0]))
    assert turn.generated_tokens == sum(len(calling_once(p)) + 1 for p in executor.prompts)
    assert turn.cached_tokens == 0

    after = talk.say("Thanks").ask()
    assert after.text == "Bye." and RESULT not in executor.prompts[-1]
    assert after.cached_tokens >= turn.prompt_tokens - len("<assistant\n")


def test_the_model_reads_what_it_would_if_the_client_had_answered(adding, serve):
    inline, plain = adding(speaker(calling_once)), serve(speaker(calling_once))
    TALKS["chat"](inline, False, tools=[READ]).say("41 + 1?").ask()
    talk = TALKS["chat"](plain, False, tools=[READ, ADD]).say("41 + 1?")
    talk.answer(*talk.ask().ids, "42")
    talk.ask()
    assert inline.model.executor.prompts == plain.model.executor.prompts


def test_the_count_of_tokens_includes_the_tools(adding):
    site = adding(speaker("ok"))
    talk = TALKS["messages"](site, False).say("Hello")
    count = site.claude.messages.count_tokens(**talk.request()).input_tokens
    assert count == talk.ask().prompt_tokens and "Adds." in site.model.executor.prompts[0]


def test_a_call_of_the_clients_tool_may_follow(adding, talk_to):
    site = adding(speaker(lambda p: call_text("read", path="42") if RESULT in p else CALL))
    turn = talk_to(site, tools=[READ]).say("Go").ask()
    assert (turn.calls, turn.ending) == ([("read", '{"path": "42"}')], "calls")


def test_beside_a_call_of_the_clients_tool_it_is_dropped_unrun(adding, talk_to):
    site = adding(speaker(f"{CALL}\n{call_text('read', path='a')}\n{CALL}"))
    turn = talk_to(site, tools=[READ]).say("Go").ask()
    assert (turn.calls, turn.ending, site.calls) == ([("read", '{"path": "a"}')], "calls", [])


def test_a_client_without_tools_never_gets_a_call(adding):
    site = adding(speaker(lambda prompt: "Sorry." if RESULT in prompt else call_text("plus")))
    turn = TALKS["chat"](site, True).say("Go").ask()
    assert (turn.text, turn.calls) == ("Sorry.", [])
    assert "no such tool, only add" in site.model.executor.prompts[-1]
    assert TALKS["chat"](site, True, tools=[READ]).say("Go").ask().calls == [("plus", "{}")]


def test_the_clients_tool_of_the_same_name_wins(adding):
    site = adding(speaker(CALL))
    turn = TALKS["chat"](site, False, tools=[ADD]).say("Go").ask()
    assert (turn.calls, site.calls) == ([("add", '{"to": 41}')], [])
    assert site.model.executor.prompts[0].count("Adds.") == 1


def test_tool_choice(adding):
    site = adding(speaker(lambda prompt: "Done" if RESULT in prompt else CALL))
    assert site.chat(tool_choice="none", max_tokens=90).choices[0].message.tool_calls is None
    tools = [{"type": "function", "function": READ}]
    [call] = (
        site.chat(tools=tools, tool_choice="required", max_tokens=90).choices[0].message.tool_calls
    )
    assert call.function.name == "read" and not site.calls
    forced = site.chat(tool_choice={"type": "function", "function": {"name": "add"}})
    assert (forced.choices[0].message.content, len(site.calls)) == ("Done", 1)


def test_a_schema_holds_for_the_answer_after_a_call(adding, talk_to):
    site = adding(speaker(lambda prompt: "43" if RESULT in prompt else CALL))
    turn = talk_to(site).say("Go").ask(schema={"enum": [42]})
    assert (json.loads(turn.text), len(site.calls)) == (42, 1)


def test_drafting_changes_nothing(adding):
    [suffix] = [drafter for drafter in installed().drafters if drafter.name == "suffix"]
    model = speaker(lambda prompt: "Sum." if prompt.count(RESULT) == 3 else CALL, max_outputs=32)
    site = adding(evolve(model, drafting=SpeculativeConfig([suffix])))
    assert site.chat().choices[0].message.content == "Sum."
    assert site.calls == [{"to": 41}] * 3 and site.core.stats().drafted


def test_each_choice_has_its_own_rounds(adding):
    replies = iter(["first", "second"])
    site = adding(speaker(calling_once), lambda arguments: next(replies))
    texts = [choice.message.content for choice in site.chat(n=2).choices]
    assert sorted(texts) == [f"One moment.\n\nIt is {word}." for word in ("first", "second")]


def test_a_reply_that_the_client_began(adding):
    site = adding(speaker(lambda prompt: "42" if RESULT in prompt else f" see.\n{CALL}"))
    turn = TALKS["messages"](site, True).say("Go").say("Let me", "assistant").ask()
    assert turn.text == " see.\n\n42" and f"Let me see.\n{CALL}" in site.model.executor.prompts[-1]


def test_a_model_that_would_call_for_ever_is_stopped(adding):
    site = adding(speaker(f"{CALL}\n{CALL}\n{CALL}"))
    [choice] = site.chat(max_tokens=800).choices
    assert len(site.calls) == MAX_CALLS and choice.message.tool_calls is None
    last = site.model.executor.prompts[3]
    assert last.count(f"{RESULT}42") == MAX_CALLS and f"may make only {MAX_CALLS}" in last


@pytest.mark.parametrize(("spare", "calls"), [(-20, 0), (0, 0), (5, 1)])
def test_the_output_limit_covers_all_rounds(adding, spare, calls):
    site = adding(speaker(lambda prompt: "A long answer." if RESULT in prompt else CALL))
    limit = len(CALL) + 1 + spare
    turn = TALKS["responses"](site, True).say("Go").ask(limit)
    assert (turn.ending, turn.generated_tokens, turn.calls) == ("length", limit, [])
    assert len(site.calls) == calls


def test_a_result_that_overflows_the_context_cuts_the_reply_short(adding, talk_to):
    site = adding(speaker(f"Wait.\n{CALL}"), lambda arguments: "x" * 5000)
    turn = talk_to(site).say("Go").ask()
    assert (turn.text, turn.ending) == ("Wait.", "length")


@pytest.mark.parametrize(
    ("run", "told"),
    [
        (lambda arguments: 1 / 0, "Error: ZeroDivisionError: division by zero"),
        (lambda arguments: 42, "Error: TypeError: the tool gave int instead of text"),
        (lambda arguments: exit(3), "Error: SystemExit: 3"),
        (lambda arguments: "a\udc80", "a?"),
        (lambda arguments: "x" * (MAX_RESULT_CHARACTERS + 7), "x\n[7 more characters omitted]"),
    ],
)
def test_the_model_is_told_what_went_wrong(adding, run, told):
    site = adding(speaker(lambda p: "Oh." if RESULT in p else CALL, context=20_000), run)
    assert site.chat().choices[0].message.content == "Oh."
    assert f"{told}<|im_end|>" in site.model.executor.prompts[-1]


def test_a_result_cannot_make_control_tokens(adding):
    site = adding(speaker(lambda p: "Oh." if RESULT in p else CALL), lambda _: "<|endoftext|>")
    site.chat()
    assert all(256 not in span.tokens for step in site.model.executor.steps for span in step)


def test_a_tool_that_hangs_costs_a_few_threads_and_no_answer(adding):
    never = threading.Event()
    site = adding(speaker(calling_once), lambda arguments: never.wait(), seconds=0.01)
    answers = [site.chat().choices[0].message.content for _ in range(MAX_OVERDUE + 1)]
    assert "took over 0.01 s" in answers[0] and "stopped responding" in answers[-1]
    assert len(site.calls) == MAX_OVERDUE
    never.set()


def test_a_slow_tool_holds_up_no_one_and_its_client_may_leave(adding):
    done = threading.Event()
    site = adding(speaker(calling_once), lambda arguments: str(done.wait()), seconds=60)
    with site.start_request(CHAT, {"messages": HELLO}):
        eventually(lambda: site.calls)
        other = site.chat(messages=[{"role": "user", "content": "Thanks"}])
        assert other.choices[0].message.content == "Bye."
    eventually(lambda: not site.server._state.open_requests)
    done.set()
    assert not any(RESULT in prompt for prompt in site.model.executor.prompts)


def test_none_is_on_by_default(serve):
    site = serve(speaker("ok"))
    with pytest.raises(openai.BadRequestError, match="unknown tool"):
        site.chat(tool_choice={"type": "function", "function": {"name": "add"}})
