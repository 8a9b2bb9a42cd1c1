"""SmolLM3-3B's real weights carry each official client through reading a file and editing it."""

import json

import pytest

from magnitude.loader.options import EngineOptions
from magnitude.server.models.library import ModelLibrary
from tests.server.conftest import Site
from tests.server.talks import TALKS

pytestmark = pytest.mark.full


def tool(name, description, *keys):
    properties = {key: {"type": "string"} for key in keys}
    parameters = {"type": "object", "properties": properties, "required": [*keys]}
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [
    tool("read_file", "Read a file.", "path"),
    tool("edit_file", "Replace the exact text `old` with `new` in a file.", "path", "old", "new"),
]
NO_THINKING = {
    "chat": {"reasoning_effort": "none"},
    "responses": {"reasoning": {"effort": "none"}},
    "messages": {"thinking": {"type": "disabled"}},
}


def read_and_edit(talk, **options):
    """The file, once the model has read it and then been asked for a change."""
    text = 'NAME = "demo"\nDEBUG = True\n'
    turn = talk.say("Read config.py").ask(**options)
    assert (turn.calls, turn.ending) == ([("read_file", '{"path": "config.py"}')], "calls")
    talk.answer(*turn.ids, text)
    turn = talk.say("Now turn debugging off in that file.").ask(**options)
    [(name, arguments)] = turn.calls
    edit = json.loads(arguments)
    assert (name, edit["path"], turn.ending) == ("edit_file", "config.py", "calls")
    return text.replace(edit["old"], edit["new"])


@pytest.fixture(scope="module")
def smollm3():
    with Site(ModelLibrary.open(["smollm3-3b"], EngineOptions(context=4096)), wait=False) as site:
        site.client.timeout = site.claude.timeout = 600
        site.chat(max_tokens=1)
        yield site


@pytest.mark.parametrize("protocol", TALKS)
def test_a_file_is_read_and_edited(smollm3, protocol):
    talk = TALKS[protocol](smollm3, True, tools=TOOLS, system="You are a coding agent.")
    assert read_and_edit(talk, **NO_THINKING[protocol]) == 'NAME = "demo"\nDEBUG = False\n'
