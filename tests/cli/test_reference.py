"""docs/cli.md says what the commands say."""

import runpy

from typer.main import get_command

from magnitude.cli.app import app
from tests.support.resources import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts" / "cli_reference.py"))
PAGE = (ROOT / "docs" / "cli.md").read_text("utf-8")


def test_the_page_is_up_to_date():
    assert SCRIPT["updated"](PAGE) == PAGE, "run scripts/cli_reference.py"


def test_the_page_names_every_option():
    commands = dict(SCRIPT["commands"](get_command(app)))
    flags = {flag for each in commands.values() for option in each.params for flag in option.opts}
    assert {"serve", "catalog add"} <= commands.keys()
    assert [flag for flag in flags if flag.startswith("--") and flag not in PAGE] == []
