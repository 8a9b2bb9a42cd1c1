"""Each real agent's own way to set thinking reaches the model's template."""

import json
from types import SimpleNamespace

import pytest

from magnitude.connect.agents import AGENTS
from tests.agents.harness import AGENTS_PATH, ONE_TASK, User
from tests.server.conftest import THINKING_TEMPLATE, Puppet, Site, call_text
from tests.support.fake_model import fake_model

pytestmark = pytest.mark.skipif(not AGENTS_PATH, reason="needs the agents: scripts/agents.py")

TASK = "Say something short"


@pytest.fixture(scope="module")
def site():
    """Some agents decide what to send by the model's name, so it has a real one."""
    puppet = Puppet()
    sizes = {"context": 131_072, "max_rows": 4096}
    with Site(fake_model(puppet, name="qwen3.5-9b", chat_template=THINKING_TEMPLATE, **sizes)) as s:
        s.puppet = puppet
        yield s


def choose(user, level):
    """The arguments for one task at this level, as docs/agents.md gives them."""
    task = [*ONE_TASK[user.agent], TASK]
    match user.agent:
        case "pi":
            return ["--thinking", "off" if level == "none" else level, *task]
        case "opencode":
            return [*task, "--variant", level]
        case "hermes":
            user.settings.write_text(f"{user.own_settings}agent: {{reasoning_effort: {level}}}\n")
            return ["chat", "--query", TASK]
        case "codex":
            return ["-c", f"model_reasoning_effort={level}", *task]
        case "claude" if level == "none":
            user.settings.write_text(json.dumps({"alwaysThinkingEnabled": False}))
            return task
        case "claude":
            return ["--effort", level, *task]
        case "cline":
            return ["--thinking", level, *task]


@pytest.mark.parametrize(
    ("level", "how"),
    [("none", "launched"), ("none", "saved"), ("low", "saved"), ("xhigh", "launched")],
)
@pytest.mark.parametrize("agent", AGENTS)
def test_the_chosen_level_reaches_the_template(agent, level, how, site, tmp_path):
    server = SimpleNamespace(url=site.server.url, variables={}, journal=tmp_path / "journal")
    site.puppet.prompts.clear()
    submit = call_text("submit_and_exit", summary="Said something short", verified=True)
    site.puppet.reply = submit if agent == "cline" else "ok"  # Cline goes on until it is called.
    with User(agent, server, tmp_path) as user:
        arguments = choose(user, level)
        if how == "saved":
            user.connect("--save")
            user.run(agent, *arguments)
        else:
            user.connect("--", *arguments)
    # Side requests, such as for a title, come without tools and so are shorter.
    prompt = max((each for each in site.puppet.prompts if TASK in each), key=len)
    expected = "thinking=False;" if level == "none" else f"thinking=True;effort={level};"
    assert prompt[: len(expected)] == expected
