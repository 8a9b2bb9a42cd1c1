"""The tasks of `benchmarks.tool_use`, and the checks that score them.

All tasks share a system message and one set of tools, so that a server can cache their prefix.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from attrs import frozen
from jsonschema import Draft202012Validator

Json = dict[str, Any]
Call = tuple[str, Json]
Ask = Callable[[Sequence[Json]], Json]
"""A function from messages to the assistant's next message."""

SYSTEM = "You are a coding agent. Use tools when needed. Do only what is asked. Copy text exactly."
MOST_TURNS = 4
"""A read, an edit and an answer take three turns, so one mistake can be mended."""


class Failure(Exception):
    """The server's reply fails the task, for the reason given."""


def object_of(required: Json, **optional: Json) -> Json:
    return {"type": "object", "properties": required | optional, "required": list(required)}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
FUNCTIONS: dict[str, tuple[str, Json]] = {
    "read_file": (
        "Read a file, or only `limit` lines of it from line `start`.",
        object_of({"path": STRING}, start=INTEGER | {"default": 1}, limit=INTEGER),
    ),
    "edit_file": (
        "Replace the exact text `old` with `new` in a file.",
        object_of(
            {"path": STRING, "old": STRING, "new": STRING},
            replace_all={"type": "boolean", "default": False},
        ),
    ),
    "write_file": ("Create a file.", object_of({"path": STRING, "content": STRING})),
    "search": (
        "Search the project for a regular expression.",
        object_of(
            {"pattern": STRING},
            output=STRING | {"enum": ["lines", "files", "count"], "default": "lines"},
        ),
    ),
    "run": (
        "Run a program, given as its name and arguments.",
        object_of(
            {"argv": {"type": "array", "items": STRING}},
            options={"type": "object", "properties": {"cwd": STRING, "timeout_seconds": INTEGER}},
        ),
    ),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
    for name, (text, schema) in FUNCTIONS.items()
]


def call(name: str, **arguments: Any) -> Call:
    return name, arguments


def calls_in(message: Json) -> list[Call]:
    """Each call must have an id, name a tool, and fit that tool's schema."""
    calls = []
    for entry in message.get("tool_calls") or []:
        name, text = entry["function"]["name"], entry["function"]["arguments"]
        if name not in FUNCTIONS:
            raise Failure(f"there is no tool {name!r}")
        if not entry.get("id"):
            raise Failure(f"the call of {name} has no id")
        try:
            arguments = json.loads(text)
        except (TypeError, ValueError):
            raise Failure(f"the arguments of {name} are not JSON text: {text!r}") from None
        for error in Draft202012Validator(FUNCTIONS[name][1]).iter_errors(arguments):
            raise Failure(f"the arguments of {name} break its schema: {error.message}")
        calls.append((name, arguments))
    return calls


def some_calls_in(message: Json) -> list[Call]:
    if calls := calls_in(message):
        return calls
    raise Failure(f"text in place of a call: {message.get('content')!r}")


def meaning(name: str, arguments: Json) -> Call:
    """A call means the same with its defaults spelled out, or with a newline ending its file."""
    properties = FUNCTIONS[name][1]["properties"]
    full = {key: value["default"] for key, value in properties.items() if "default" in value}
    full |= arguments
    if name == "write_file":
        full["content"] = full["content"].removesuffix("\n")
    return name, full


class Goal(Protocol):
    def check(self, ask: Ask, messages: Sequence[Json]) -> None:
        """The conversation is carried on from `messages`, and a wrong reply raises `Failure`."""


@frozen
class Calls:
    """The reply makes exactly these calls, in any order."""

    wanted: Sequence[Call]

    def check(self, ask: Ask, messages: Sequence[Json]) -> None:
        calls = some_calls_in(ask(messages))
        made, wanted = ([meaning(*each) for each in group] for group in (calls, self.wanted))
        if len(made) != len(wanted) or any(each not in made for each in wanted):
            raise Failure(f"wrong calls: {calls}")


@frozen
class AnyCall:
    """The reply makes at least one valid call."""

    def check(self, ask: Ask, messages: Sequence[Json]) -> None:
        some_calls_in(ask(messages))


@frozen
class Answer:
    """The reply is this text, apart from emphasis, quotes and a full stop, and makes no call."""

    wanted: str

    def check(self, ask: Ask, messages: Sequence[Json]) -> None:
        reply = ask(messages)
        if calls := calls_in(reply):
            raise Failure(f"unwanted calls: {calls}")
        if (reply.get("content") or "").strip(" \n*`'\".") != self.wanted:
            raise Failure(f"wrong answer: {reply.get('content')!r}")


@frozen
class Change:
    """The model's calls, run on a file in memory, change it as wanted. Then the model stops."""

    path: str
    before: str
    after: str

    def check(self, ask: Ask, messages: Sequence[Json]) -> None:
        files = {self.path: self.before}
        for _ in range(MOST_TURNS):
            reply = ask(messages)
            if not (calls := calls_in(reply)):
                break
            messages = [*messages, *answered(reply, [execute(files, *each) for each in calls])]
        else:
            raise Failure(f"still calling tools after {MOST_TURNS} turns")
        if files != {self.path: self.after}:
            raise Failure(f"the files ended as {files}")


def execute(files: dict[str, str], name: str, arguments: Mapping[str, Any]) -> str:
    """The tool's result is returned, and `files` is changed in place."""
    if name in ("search", "run"):
        return f"Error: {name} is not available here."
    if name == "write_file":
        files[arguments["path"]] = arguments["content"]
        return "The file was written."
    if (path := arguments["path"]) not in files:
        return f"Error: there is no file {path}."
    if name == "read_file":
        lines = files[path].splitlines(keepends=True)[max(int(arguments.get("start", 1)) - 1, 0) :]
        return "".join(lines[: int(arguments.get("limit", len(lines)))])
    count = files[path].count(arguments["old"])
    if count == 0 or (count > 1 and not arguments.get("replace_all")):
        return f"Error: `old` occurs {count} times in {path}."
    files[path] = files[path].replace(arguments["old"], arguments["new"])
    return "The file was edited."


def answered(reply: Json, results: Sequence[str]) -> list[Json]:
    pairs = zip(reply["tool_calls"], results, strict=True)
    return [reply, *({"role": "tool", "tool_call_id": c["id"], "content": r} for c, r in pairs)]


def having_read(files: Mapping[str, str]) -> list[Json]:
    calls = [
        {
            "id": f"call{number:05}",  # Mistral's templates insist on nine characters.
            "type": "function",
            "function": {"name": "read_file", "arguments": json.dumps({"path": path})},
        }
        for number, path in enumerate(files)
    ]
    return answered({"role": "assistant", "content": None, "tool_calls": calls}, [*files.values()])


@frozen
class Task:
    name: str
    prompt: str
    goal: Goal
    stream: bool = False
    history: Sequence[Json] = ()
    """These messages follow the prompt."""
    tool_choice: str | Json = "auto"

    @property
    def messages(self) -> list[Json]:
        system = {"role": "system", "content": SYSTEM}
        return [system, {"role": "user", "content": self.prompt}, *self.history]


SIGN = "def sign(x):\n    if x < 0:\n        return -1\n    return 1"
LINK = '<a href="/save?a=1&amp;b=2">Save</a>'
PACKAGE = '{"name": "demo", "private": true}'

TASKS = [
    Task("read", "Show me src/config.py.", Calls([call("read_file", path="src/config.py")])),
    Task(
        "search",
        "Find the lines of the project that mention parse_header.",
        Calls([call("search", pattern="parse_header")]),
        stream=True,
    ),
    Task(
        "edit",
        "In app.py, replace `DEBUG = True` with `DEBUG = False`.",
        Calls([call("edit_file", path="app.py", old="DEBUG = True", new="DEBUG = False")]),
    ),
    Task(
        "quotes",
        """In cli.py, replace `print('hi')` with `print("it's done")`.""",
        Calls([call("edit_file", path="cli.py", old="print('hi')", new='print("it\'s done")')]),
        stream=True,
    ),
    Task(
        "backslashes",
        r"Search for the regular expression `\bdef\s+\w+\(`.",
        Calls([call("search", pattern=r"\bdef\s+\w+\(")]),
    ),
    Task(
        "newlines",
        f"Create sign.py with exactly this code:\n```\n{SIGN}\n```",
        Calls([call("write_file", path="sign.py", content=SIGN)]),
        stream=True,
    ),
    Task(
        "unicode",
        "Create hello.txt with exactly the text `Grüße, 世界 🌍`.",
        Calls([call("write_file", path="hello.txt", content="Grüße, 世界 🌍")]),
        stream=True,
    ),
    Task(
        "markup",
        f"In index.html, replace `<b>Save</b>` with `{LINK}`.",
        Calls([call("edit_file", path="index.html", old="<b>Save</b>", new=LINK)]),
    ),
    Task(
        "json-text",
        f"Create package.json with exactly the text `{PACKAGE}`.",
        Calls([call("write_file", path="package.json", content=PACKAGE)]),
    ),
    Task(
        "integers",
        "Read 20 lines of server.log, starting at line 140.",
        Calls([call("read_file", path="server.log", start=140, limit=20)]),
        stream=True,
    ),
    Task(
        "boolean",
        "In db.py, replace every occurrence of `conn` with `session`.",
        Calls([call("edit_file", path="db.py", old="conn", new="session", replace_all=True)]),
    ),
    Task(
        "enum",
        "Search for FIXME. I want only the count of matches.",
        Calls([call("search", pattern="FIXME", output="count")]),
        stream=True,
    ),
    Task(
        "array",
        "Run `git log -n 3`.",
        Calls([call("run", argv=["git", "log", "-n", "3"])]),
    ),
    Task(
        "nested",
        "Run `npm test` in the folder `web`, with a timeout of 90 seconds.",
        Calls([call("run", argv=["npm", "test"], options={"cwd": "web", "timeout_seconds": 90})]),
        stream=True,
    ),
    Task(
        "two-reads",
        "Read a.py and b.py. Make both calls now.",
        Calls([call("read_file", path="a.py"), call("read_file", path="b.py")]),
        stream=True,
    ),
    Task(
        "two-tools",
        "Read Makefile and run `make lint`. Make both calls now.",
        Calls([call("read_file", path="Makefile"), call("run", argv=["make", "lint"])]),
    ),
    Task(
        "result",
        "Which port does server.toml set? Answer with the number only.",
        Answer("8443"),
        history=having_read({"server.toml": 'host = "localhost"\nport = 8443\nworkers = 4\n'}),
    ),
    Task(
        "two-results",
        "Read dev.env and prod.env. What is WORKERS in prod.env? Answer with the number only.",
        Answer("12"),
        stream=True,
        history=having_read({"dev.env": "WORKERS=2\n", "prod.env": "WORKERS=12\n"}),
    ),
    Task(
        "read-then-edit",
        "Read settings.py, then edit it to set RETRIES to 5.",
        Change("settings.py", "TIMEOUT = 30\nRETRIES = 2\n", "TIMEOUT = 30\nRETRIES = 5\n"),
    ),
    Task(
        "read-then-fix",
        "Read greet.py, then edit it to fix the misspelled word.",
        Change(
            "greet.py",
            'def greet(name):\n    print(f"Welcom, {name}!")\n',
            'def greet(name):\n    print(f"Welcome, {name}!")\n',
        ),
        stream=True,
    ),
    # Left to itself a model would answer the first of these, and call `read_file` for the second.
    Task("required", "What is a README.md file usually for?", AnyCall(), tool_choice="required"),
    Task(
        "named",
        "Look in notes.txt for the text `404`.",
        Calls([call("search", pattern="404")]),
        stream=True,
        tool_choice={"type": "function", "function": {"name": "search"}},
    ),
    Task("no-call", "What is 17 + 25? Answer with the number only.", Answer("42")),
    Task(
        "tool-name",
        "Which of your tools replaces text in a file? Do not call it. Answer with its name only.",
        Answer("edit_file"),
        stream=True,
    ),
]
