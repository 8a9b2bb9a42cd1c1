"""A conversation between a local model and a second Magnitude server on loopback."""

import json
import time
from types import SimpleNamespace

import openai
import pytest

from magnitude.api import InlineTool, OptionError
from magnitude.server.controls.options import Controls
from magnitude.server.controls.remotes import Remote, read_remotes
from magnitude.server.models import pool
from magnitude.server.models.library import ModelLibrary
from tests.controls.conftest import computed, speaker
from tests.dashboard.conftest import status_of
from tests.server.conftest import (
    COMPLETIONS,
    THINKING_TEMPLATE,
    Puppet,
    Site,
    call_text,
    estimate_of,
    eventually,
)
from tests.server.talks import READ, TALKS

KEY = "sk-Zq81xv0PLm3nB7tyWc52"
FAR = "remote:big"
THOUGHT = "<think>\nWhich file? 🌍\n</think>\n\n"
SYSTEM = "Be brief, and be kind. " * 8


@pytest.fixture(scope="module")
def far_site():
    puppet = Puppet()
    # The switch for thinking is not passed on, so this template does not show it.
    template = THINKING_TEMPLATE.partition("{% endif %}")[2]
    model = speaker(puppet, name="big", context=2048, chat_template=template)
    with Site(model, api_key=KEY) as site:
        site.puppet = puppet
        yield site


@pytest.fixture
def far(far_site):
    far_site.puppet.reply = "From afar."
    far_site.puppet.prompts.clear()
    far_site.model.executor._rest_of_reply.clear()
    return far_site


@pytest.fixture
def beside(far, serve):
    def site_of(model, key=KEY, **controls):
        remote = Remote("big", f"{far.server.url}/v1", key)
        return serve(model, controls=Controls(remotes={FAR: remote}, **controls))

    return site_of


def caught_up(logged, turns=1):
    return eventually(lambda: logged.text.count("Computed a remote turn") == turns)


def test_a_remote_model_reads_and_says_what_it_would_if_asked_directly(far, beside, talk_to):
    def converse(site, model):
        far.puppet.prompts.clear()
        far.model.executor._rest_of_reply.clear()
        talk = talk_to(site, tools=[READ], system=SYSTEM, model=model).say("Open it")
        far.puppet.reply = f"{THOUGHT}Looking.\n{call_text('read', path='é')}\n{call_text('read')}"
        turns = [talk.ask()]
        for id in turns[0].ids:
            talk.answer(id, "print(1)")
        far.puppet.reply = "A long answer"
        turns.append(talk.ask(limit=6))
        far.puppet.reply = "43"
        turns.append(talk.say("In JSON").ask(schema={"enum": [42]}))
        far.puppet.reply = call_text("read", path="b")
        turns.append(talk.say("Again").ask(force="read"))
        return turns, list(far.puppet.prompts)

    direct, relayed = converse(far, "big"), converse(beside(speaker("Here.")), FAR)
    assert relayed == direct
    assert [turn.ending for turn in relayed[0]] == ["calls", "length", "stop", "calls"]
    assert relayed[0][2].text == "42"
    assert len(relayed[0][0].calls) == 2 and relayed[0][1].cached_tokens > 0


@pytest.mark.parametrize("calls", [False, True], ids=["answer", "call"])
def test_coming_back_computes_only_the_new_message(far, beside, talk_to, calls, logged):
    tool = InlineTool(name="add", description="Adds.", parameters={}, run=str)
    site = beside(speaker("Here."), tools=[tool])
    talk = talk_to(site, tools=[READ], system=SYSTEM, model="fake").say("One")
    first = talk.ask()
    far.puppet.reply = THOUGHT + "Far away. " * 20 + (f"\n{call_text('read')}" if calls else "")
    talk.model = FAR
    remote = talk.say("Two").ask()
    assert caught_up(logged) and "Adds." not in far.puppet.prompts[0]
    talk.answer(*remote.ids, "Three") if calls else talk.say("Three")
    talk.model = "fake"
    back = talk.ask()
    assert back.cached_tokens > first.prompt_tokens + 200
    assert back.prompt_tokens - back.cached_tokens == len("\nThree<\n<assistant\n")
    positions = computed(site.model.executor)
    assert positions == list(range(len(positions)))


def test_catching_up_gives_way_and_then_goes_on(far, beside, logged):
    site = beside(speaker("Here.", max_rows=32))
    held, released = site.hold_engine(at_step=3)
    far.puppet.reply = "Far away. " * 60
    site.chat(model=FAR)
    assert held.wait(30)
    with site.chat(messages=[{"role": "user", "content": "Other"}], stream=True) as stream:
        released.set()
        list(stream)
    assert caught_up(logged)
    steps = site.model.executor.steps
    assert all(len(step) == 1 for step in steps)
    starts = [step[0].start for step in steps]
    assert starts[3] == 0 and starts.count(0) == 2


def test_a_model_that_is_catching_up_is_not_idle(far, serve, logged, monkeypatch):
    ahead, checks = [0], []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + ahead[0])
    monkeypatch.setattr(pool, "time", clock)
    monkeypatch.setattr(pool, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(pool.ModelPool, "_replace_broken", lambda _: checks.append(ahead[0]))
    controls = Controls(remotes={FAR: Remote("big", f"{far.server.url}/v1", KEY)})
    site = serve(speaker("Here.", max_rows=32), controls=controls, idle_seconds=1800)
    held, released = site.hold_engine(at_step=3)
    far.puppet.reply = "Far away. " * 60
    site.chat(model=FAR)
    assert held.wait(30) and eventually(lambda: not site.server._state.open_requests)
    assert status_of(site)["busy"]
    ahead[0] = 1801
    eventually(lambda: checks.count(1801) > 2)
    released.set()
    eventually(lambda: "Unloaded fake: it was idle" in logged.text)
    assert "Computed a remote turn" in logged.text
    assert eventually(lambda: not status_of(site)["busy"])


def test_it_catches_up_on_the_model_that_the_conversation_came_from(beside, logged):
    models = [speaker("Here.", name=name) for name in ("one", "two", "unloaded")]
    estimates = [estimate_of(m.name, lambda m=m: m, 4096, 0, 10**8) for m in models]
    site = beside(ModelLibrary(estimates, 10**9))
    talk = TALKS["chat"](site, False, system=SYSTEM, model="two").say("One")
    talk.ask()
    talk.model = FAR
    talk.say("Two").ask()
    assert caught_up(logged) and "remote turn on two" in logged.text
    assert not models[0].executor.steps and len(site.server._state.pool.loaded) == 2


def test_a_turn_too_long_for_the_local_model_is_only_noted(beside, logged):
    site = beside(speaker("Here.", context=128))
    TALKS["chat"](site, False, system=SYSTEM, model=FAR).say("One").ask()
    eventually(lambda: "not computed locally: ContextOverflowError" in logged.text)
    assert site.health == "ok"


def test_nothing_leaves_unless_a_request_names_the_remote_model(far, beside):
    admitted = far.server._state.admitted
    site = beside(speaker("Here."))
    for name in ("big", "gpt-5", "", "Remote:big", " remote:big", "remote/big", None):
        assert site.chat(model=name).model == "fake"
    for name in ("remote:", "remote:Big", "remote:big "):
        with pytest.raises(openai.NotFoundError, match="no such remote model"):
            site.chat(model=name)
    listed = [(model.id, model.context_length) for model in site.client.models.list()]
    assert listed == [("fake", 4096), (FAR, 4096)] and site.client.models.retrieve(FAR).id == FAR
    talk = TALKS["messages"](site, False, model=FAR).say("Hello")
    assert site.claude.messages.count_tokens(**talk.request()).input_tokens > 5
    assert site.http.post(COMPLETIONS, json={"model": FAR, "prompt": "a"}).status_code == 400
    with pytest.raises(openai.BadRequestError, match="log-probabilities"):
        site.chat(model=FAR, logprobs=True)
    assert far.server._state.admitted == admitted
    assert site.chat(model=FAR).model == FAR and far.server._state.admitted == admitted + 1


def test_a_server_with_no_local_model_never_falls_back_on_a_remote_one(far, beside):
    site = beside(ModelLibrary([], 10**9))
    for name in ("big", None):
        with pytest.raises(openai.NotFoundError):
            site.chat(model=name)
    assert (
        not far.puppet.prompts and site.chat(model=FAR).choices[0].message.content == "From afar."
    )


def test_sampling_choices_stops_and_a_begun_reply_are_passed_on(far, beside):
    site = beside(speaker("Here."))
    options = {"n": 2, "seed": 7, "temperature": 50, "max_tokens": 9, "logit_bias": {"97": 100}}
    direct, relayed = far.chat(**options), site.chat(model=FAR, **options)
    assert (
        relayed.choices == direct.choices and len({c.message.content for c in direct.choices}) == 2
    )
    assert site.chat(model=FAR, stop="afar").choices[0].message.content == "From "
    TALKS["messages"](site, False, model=FAR).say("Go").say("Well,", "assistant").ask()
    assert far.puppet.prompts[-1].endswith("assistant\nWell,")


def test_an_overflow_keeps_the_wording_that_agents_look_for(beside):
    with pytest.raises(openai.BadRequestError, match=r"too long: \d+ tokens > 2047") as caught:
        TALKS["chat"](beside(speaker("Here.")), True, model=FAR).say("x" * 3000).ask()
    assert caught.value.code == "context_length_exceeded"


def test_a_client_that_leaves_stops_the_remote_model(serve):
    with Site(speaker("x" * 3000)) as slow:
        remotes = {FAR: Remote("big", f"{slow.server.url}/v1")}
        site = serve(speaker("Here."), controls=Controls(remotes=remotes))
        held, released = slow.hold_engine(at_step=3)
        with site.chat(model=FAR, stream=True):
            assert held.wait(30)
        eventually(lambda: not slow.server._state.open_requests)
        released.set()


def test_the_key_is_never_logged_or_shown(beside, logged):
    site, wrong = beside(speaker("Here.")), beside(speaker("Here."), key=KEY[:-1])
    site.chat(model=FAR)
    with pytest.raises(openai.BadRequestError, match="refused the key") as caught:
        wrong.chat(model=FAR)
    pages = ["/v1/models", f"/v1/models/{FAR}", "/metrics", "/throttle", "/_dashboard/api/status"]
    shown = [site.http.get(page).raise_for_status().text for page in pages]
    everything = json.dumps([*shown, str(caught.value), repr(site.server._state.controls)])
    assert "chat/completions" in logged.text and KEY[3:12] not in everything + logged.text


@pytest.mark.parametrize(
    ("option", "model", "url"),
    [
        ("gpt-5=https://example.com/v1", "gpt-5", "https://example.com/v1"),
        (" a/b:q4=http://[::1]:8000 ", "a/b:q4", "http://[::1]:8000/v1"),
        ("remote:m=http://host/api/v1/chat/completions/", "m", "http://host/api/v1"),
    ],
)
def test_the_option(option, model, url, monkeypatch):
    monkeypatch.setenv("FAR_KEY", f"{KEY}\r\n")
    assert read_remotes([option, option]) == {f"remote:{model}": Remote(model, url)}
    [keyed] = read_remotes([f"{option.strip()},key-env=FAR_KEY"]).values()
    assert keyed == Remote(model, url, KEY)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["m=https://me:SECRET@host/v1"], "must look like"),
        (["m=https://host/v1?key=SECRET"], "must look like"),
        (["m=https://host/v1,key=SECRET"], "must look like"),
        (["m=https://host/v1,key-env=SECRET"], "is not set"),
        (["m=https://host/v1,key-env=SPACED"], "printable ASCII"),
        (["m=file:///SECRET"], "must look like"),
        (["m=http://host:SECRET/v1"], "must look like"),
        (["m=http://127.0.0.999/v1"], "must look like"),
        (["m=http://a..b/v1"], "must look like"),
        (["https://host/v1"], "must look like"),
        (["m=http://one", "m=http://two"], "two of the models"),
    ],
)
def test_a_bad_option_is_not_repeated(options, complaint, monkeypatch):
    monkeypatch.delenv("SECRET", raising=False)
    monkeypatch.setenv("SPACED", "Bearer SECRET")
    with pytest.raises(OptionError, match=complaint) as caught:
        read_remotes(options)
    assert "SECRET" not in str(caught.value)
