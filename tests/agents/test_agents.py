"""The real agents at work. `scripts/agents.py` installs them and runs this."""

import secrets
from collections import Counter
from itertools import pairwise

import pytest

from magnitude.connect.agents import AGENTS
from tests.agents import script
from tests.agents.harness import AGENTS_PATH, ONE_TASK, Server, User
from tests.agents.model import CONTEXT, write_model

pytestmark = pytest.mark.skipif(not AGENTS_PATH, reason="needs the agents: scripts/agents.py")

GENERATION_PROMPT = 8
"""Tokens after the last message, which the next turn may render differently."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny-hybrid")


@pytest.fixture(scope="module", params=["open", "keyed"])
def server(request, model, tmp_path_factory):
    key = secrets.token_hex(12) if request.param == "keyed" else None
    with Server(tmp_path_factory.mktemp("server"), key).serving(model, CONTEXT) as server:
        yield server


def show(turns):
    print(
        *(f"{turn['step']}: {turn['cached']} of {turn['tokens']} cached" for turn in turns),
        sep="\n",
    )


@pytest.mark.parametrize("how", ["launched", "saved"])
@pytest.mark.parametrize("agent", AGENTS)
def test_read_then_edit(agent, how, server, tmp_path):
    with User(agent, server, tmp_path) as user:
        notes, code = user.project / "notes.txt", secrets.token_hex(6)
        notes.write_text(script.notes(code))
        task = [*ONE_TASK[agent], script.task(notes)]
        saves = how == "saved" or (agent == "hermes" and server.variables)
        if saves:
            user.connect("--save")
        said = user.run(agent, *task) if how == "saved" else user.connect("--", *task)
        if saves:
            assert "Kept" not in user.connect("--undo")

    show(turns := server.take_turns())
    assert notes.read_text() == f"code: {code}\n{script.answer(code)}\n", said
    assert script.DONE in said
    assert user.settings.read_text().strip() == user.own_settings.strip()
    assert [turn["step"] for turn in turns] == ["read", "edit", "finish"]
    assert code not in turns[0]["prompt"]
    for earlier, later in pairwise(turns):
        assert later["cached"] >= earlier["tokens"] - GENERATION_PROMPT


@pytest.mark.parametrize("agent", ["hermes"], ids="{}-new".format)
def test_a_new_installation_does_not_ask_to_be_set_up(agent, model, tmp_path):
    """Its chat checks for a provider, which its one-task mode does not."""
    with (
        Server(tmp_path, None).serving(model, CONTEXT) as server,
        User(agent, server, tmp_path) as user,
    ):
        user.settings.write_text(user.own_settings[user.own_settings.index("model_catalog") :])
        assert "Notes" in user.connect("--", "chat", "--query", "Hello")


@pytest.mark.parametrize("agent", AGENTS, ids="{}-short".format)
def test_a_short_task_fits_the_least_context_that_is_accepted(agent, model, tmp_path):
    with (
        Server(tmp_path, None).serving(model, AGENTS[agent].min_context) as server,
        User(agent, server, tmp_path) as user,
    ):
        notes, code = user.project / "notes.txt", secrets.token_hex(6)
        notes.write_text(script.notes(code))
        user.connect("--", *ONE_TASK[agent], script.task(notes))

    show(server.take_turns())
    assert script.answer(code) in notes.read_text()


@pytest.mark.parametrize("agent", AGENTS, ids="{}-long".format)
def test_a_long_task_is_summarized_before_the_context_is_full(agent, model, tmp_path):
    context = AGENTS[agent].roomy_context
    with (
        Server(tmp_path, None).serving(model, context) as server,
        User(agent, server, tmp_path) as user,
    ):
        count = context // script.CHAPTER_TOKENS + 1
        book = user.project / f"{count}-chapters"
        book.mkdir()
        for number in range(1, count + 1):
            (book / f"{number}.txt").write_text(script.chapter(number))
        if agent == "pi":
            user.connect("--save")
        said = user.connect("--", *ONE_TASK[agent], script.long_task(book))

    show(turns := server.take_turns())
    steps = Counter(turn["step"] for turn in turns)
    assert script.DONE in said and steps["read"] >= count
    assert 1 <= steps["summarize"] <= count / 2
    assert "prompt is too long" not in server.log.read_text()
