"""The tool-use benchmark scores scripted servers, whose right replies are written out here."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import zip_longest

import pytest

from benchmarks.tool_use import main
from benchmarks.tool_use_tasks import TASKS, call


def read(path, **more):
    return call("read_file", path=path, **more)


def edit(path, old, new, **more):
    return call("edit_file", path=path, old=old, new=new, **more)


def write(path, content):
    return call("write_file", path=path, content=content)


RETRY = edit("settings.py", "RETRIES = 2", "RETRIES = 5")
# Each task has a reply for each turn: a text, or a list of calls.
RIGHT = {
    "read": [[read("src/config.py")]],
    "search": [[call("search", pattern="parse_header", output="lines")]],
    "edit": [[edit("app.py", "DEBUG = True", "DEBUG = False", replace_all=False)]],
    "quotes": [[edit("cli.py", "print('hi')", 'print("it\'s done")')]],
    "backslashes": [[call("search", pattern="\\bdef\\s+\\w+\\(")]],
    "newlines": [
        [write("sign.py", "def sign(x):\n    if x < 0:\n        return -1\n    return 1\n")]
    ],
    "unicode": [[write("hello.txt", "Grüße, 世界 🌍")]],
    "markup": [[edit("index.html", "<b>Save</b>", '<a href="/save?a=1&amp;b=2">Save</a>')]],
    "json-text": [[write("package.json", '{"name": "demo", "private": true}')]],
    "integers": [[read("server.log", limit=20, start=140)]],
    "boolean": [[edit("db.py", "conn", "session", replace_all=True)]],
    "enum": [[call("search", pattern="FIXME", output="count")]],
    "array": [[call("run", argv=["git", "log", "-n", "3"])]],
    "nested": [[call("run", argv=["npm", "test"], options={"timeout_seconds": 90, "cwd": "web"})]],
    "two-reads": [[read("b.py"), read("a.py")]],
    "two-tools": [[read("Makefile"), call("run", argv=["make", "lint"])]],
    "result": ["8443"],
    "two-results": ["\n**12**."],
    "read-then-edit": [[read("settings.py")], [RETRY], "Done."],
    "read-then-fix": [
        [read("greet.py")],
        [edit("greet.py", "name", "Welcome")],
        [edit("greet.py", "Welcom", "Welcome")],
        "Done.",
    ],
    "required": [[read("README.md")]],
    "named": [[call("search", pattern="404")]],
    "no-call": ["42"],
    "tool-name": ["`edit_file`"],
}


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, json.dumps({"data": [{"id": "scripted"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        task = next(task for task in TASKS if task.prompt == body["messages"][1]["content"])
        turn = sum(each["role"] == "assistant" for each in body["messages"][len(task.messages) :])
        reply = self.server.script[task.name][turn]
        if reply is None:
            return  # The connection closes with no response.
        if isinstance(reply, int):
            return self.send(reply, "refused")
        text, calls = (reply, []) if isinstance(reply, str) else ("", reply)
        calls = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
        finish_reason = self.server.ending.get(task.name, "tool_calls" if calls else "stop")
        self.send(
            200, (self.stream if body.get("stream") else self.whole)(text, calls, finish_reason)
        )

    def whole(self, text, calls, finish_reason):
        calls = [
            {"id": f"c{index}", "type": "function", "function": {"name": name, "arguments": value}}
            for index, (name, value) in enumerate(calls)
        ]
        message = {"content": text, "reasoning_content": "Hm.", "tool_calls": calls}
        return json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]})

    def stream(self, text, calls, finish_reason):
        """Each event holds one character, and the calls' arguments are interleaved."""
        parts = [
            {"index": index, "id": f"c{index}", "function": {"name": name}}
            for index, (name, _) in enumerate(calls)
        ]
        for letters in zip_longest(*(value for _, value in calls), fillvalue=""):
            parts += [{"index": i, "function": {"arguments": c}} for i, c in enumerate(letters)]
        deltas = [{"reasoning_content": letter} for letter in "Hm.\u2028"]
        deltas += [{"content": letter} for letter in text] + [{"tool_calls": [p]} for p in parts]
        choices = [*({"delta": d} for d in deltas), {"delta": {}, "finish_reason": finish_reason}]
        events = [json.dumps({"choices": [choice]}, ensure_ascii=False) for choice in choices]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])

    def send(self, status, text):
        self.send_response(status if self.path.startswith("/v1/") else 404)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.ending, server.requests = dict(RIGHT), {}, []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path):
    def run(*options):
        path = tmp_path / "results.json"
        main([f"http://127.0.0.1:{server.server_port}", "--json", str(path), *options])
        return json.loads(path.read_bytes())["results"]

    return run


def test_a_perfect_server_gets_full_marks(server, run, capsys):
    results = run()
    assert [result["failure"] for result in results] == [None] * 48
    assert capsys.readouterr().out.endswith("off: 24 of 24 passed\nThinking on: 24 of 24 passed\n")
    assert sum(result["stream"] for result in results) == 24
    assert {
        (body["temperature"], body["chat_template_kwargs"]["enable_thinking"], body["max_tokens"])
        for body in server.requests
    } == {(0, False, 256), (0, True, 768)}


def test_the_tools_results_go_back_and_every_turn_is_kept(server, run):
    (result,) = run("--task=read-then-edit", "--thinking=on")
    assert [turn["messages"] for turn in result["turns"]] == [
        r["messages"] for r in server.requests
    ]
    reply, contents = server.requests[1]["messages"][2:]
    assert reply == result["turns"][0]["reply"]["message"]
    assert reply["reasoning_content"] == "Hm."
    assert (contents["tool_call_id"], contents["content"]) == ("c0", "TIMEOUT = 30\nRETRIES = 2\n")


@pytest.mark.parametrize("reply", ["", '{"name": "read_file", "arguments": {}}', [read("x")], 500])
def test_a_server_with_one_reply_passes_only_where_any_call_will_do(server, run, reply):
    server.script = {name: [reply] * 4 for name in RIGHT}
    passed = [result["task"] for result in run("--thinking=off") if not result["failure"]]
    assert passed == (["required"] if isinstance(reply, list) else [])


@pytest.mark.parametrize(
    ("task", "replies", "reason"),
    [
        ("read", ["read_file('src/config.py')"], "text in place of a call"),
        ("read", [[read("config.py")]], "wrong calls"),
        ("read", [[read("src/config.py")] * 2], "wrong calls"),
        ("read", [[call("cat", path="src/config.py")]], "no tool 'cat'"),
        ("backslashes", [[call("search", pattern="\bdef\\s+\\w+\\(")]], "wrong calls"),
        ("integers", [[read("server.log", start="140", limit=20)]], "break its schema"),
        ("boolean", [[edit("db.py", "conn", "session", replace_all=1)]], "break its schema"),
        ("boolean", [[edit("db.py", "conn", "session")]], "wrong calls"),
        ("two-reads", [[read("a.py"), read("a.py")]], "wrong calls"),
        ("required", ["It describes a project."], "text in place of a call"),
        ("no-call", [[call("run", argv=["expr", "17", "+", "25"])]], "unwanted calls"),
        ("no-call", ["<think>42</think>42"], "wrong answer"),
        ("read-then-edit", [[read("settings.py")], "Done."], "the files ended as"),
        ("read-then-edit", [[write("settings.py", "RETRIES = 5\n")], ""], "the files ended as"),
        ("read-then-edit", [[RETRY]] * 4, "still calling"),
    ],
)
def test_a_wrong_reply_fails(server, run, task, replies, reason):
    server.script[task] = replies
    (result,) = run("--task", task, "--thinking=off")
    assert reason in result["failure"]


@pytest.mark.parametrize(("task", "finish_reason"), [("read", "length"), ("search", None)])
def test_an_unfinished_reply_fails(server, run, task, finish_reason):
    server.ending[task] = finish_reason
    (result,) = run("--task", task, "--thinking=off")
    assert result["failure"] == f"unfinished: finish_reason is {finish_reason}"


def test_a_lost_connection_is_not_scored_and_the_run_resumes(server, run):
    options = "--task=read", "--task=search", "--thinking=off", "--parallel=1", "--resume"
    server.script["search"] = [None]
    with pytest.raises(SystemExit, match="disconnected"):
        run(*options)
    server.script, server.requests = RIGHT, []
    assert [(r["task"], r["failure"]) for r in run(*options)] == [("read", None), ("search", None)]
    assert len(server.requests) == 1
    with pytest.raises(SystemExit, match="another model"):
        run(*options, "--model=other")
