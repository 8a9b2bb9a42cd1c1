"""Scores an OpenAI-compatible server on short tool-use tasks, like a coding agent's.

    python -m benchmarks.tool_use URL [--model NAME] [--thinking on|off|both] [--json FILE]
                                      [--resume] [--task NAME]... [--parallel 4]

Sampling is greedy, half of the tasks stream, and exact checks in `tool_use_tasks.py` score the
replies. An error response fails its task, as does a reply that reaches the limit on tokens.
A server that cannot be reached, or stays silent, stops the run instead, which can be resumed.
Batching can change a greedy reply, so `--parallel 1` gives the most repeatable score.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx

from benchmarks.tool_use_tasks import TASKS, TOOLS, Failure, Json, Task

MAX_TOKENS = {"off": 256, "on": 768}
"""The limit of each reply, with thinking off and on."""
TEXT_FIELDS = ("content", "reasoning_content", "reasoning")


def whole(response: httpx.Response) -> Json:
    body = response.json()
    choice = body["choices"][0]
    message = {k: v for k, v in choice["message"].items() if k in (*TEXT_FIELDS, "tool_calls")}
    return reply_of(message, choice["finish_reason"], body.get("usage"))


def streamed(response: httpx.Response) -> Json:
    message: Json = {}
    calls: dict[int, Json] = {}
    finish_reason = usage = None
    for chunk in chunks(response):
        usage = chunk.get("usage") or usage
        for choice in chunk["choices"]:
            delta, finish_reason = choice["delta"], choice.get("finish_reason") or finish_reason
            append(message, delta, TEXT_FIELDS)
            for part in delta.get("tool_calls") or []:
                empty = {"type": "function", "function": {"name": "", "arguments": ""}}
                call = calls.setdefault(part["index"], empty)
                call["id"] = part.get("id") or call.get("id")
                append(call["function"], part.get("function") or {}, ("name", "arguments"))
    return reply_of(message | {"tool_calls": [*calls.values()]}, finish_reason, usage)


def chunks(response: httpx.Response) -> Iterator[Json]:
    # The bytes are split, since text would also be split at Unicode's line separators.
    for line in response.content.splitlines():
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            if "error" in (chunk := json.loads(data)):
                raise Failure(f"an error in the stream: {chunk['error']}")
            yield chunk


def append(fields: Json, delta: Json, names: Sequence[str]) -> None:
    for name in names:
        if delta.get(name):
            fields[name] = fields.get(name, "") + delta[name]


def reply_of(message: Json, finish_reason: str | None, usage: Json | None) -> Json:
    """The message is sent back in later turns, where servers refuse an empty list of calls."""
    message = {"role": "assistant", "content": None} | {k: v for k, v in message.items() if v}
    return {"message": message, "finish_reason": finish_reason, "usage": usage}


def attempt(client: httpx.Client, model: str, task: Task, thinking: str) -> Json:
    """The result holds the reason for a failure, and every turn's messages and reply."""
    turns: list[Json] = []
    fields = {
        "model": model,
        "tools": TOOLS,
        "tool_choice": task.tool_choice,
        "parallel_tool_calls": True,
        "temperature": 0,
        "max_tokens": MAX_TOKENS[thinking],
        "chat_template_kwargs": {"enable_thinking": thinking == "on"},
    }
    if task.stream:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}

    def ask(messages: Sequence[Json]) -> Json:
        turns.append({"messages": messages})
        response = client.post("chat/completions", json=fields | {"messages": messages})
        if not response.is_success:
            raise Failure(f"HTTP {response.status_code}: {response.text}")
        try:
            turns[-1]["reply"] = reply = (streamed if task.stream else whole)(response)
        except (LookupError, TypeError, ValueError) as error:
            raise Failure(f"not a chat completion ({error!r}): {response.text}") from None
        if reply["finish_reason"] not in ("stop", "tool_calls"):
            raise Failure(f"unfinished: finish_reason is {reply['finish_reason']}")
        return dict(reply["message"])

    result = {"task": task.name, "thinking": thinking, "stream": task.stream, "failure": None}
    try:
        task.goal.check(ask, task.messages)
    except Failure as failure:
        result["failure"] = str(failure)
    return result | {"turns": turns}


def attempts(
    client: httpx.Client, model: str, work: Sequence[tuple[Task, str]], parallel: int
) -> Iterator[Json]:
    pool = ThreadPoolExecutor(parallel)
    try:
        for future in as_completed([pool.submit(attempt, client, model, *each) for each in work]):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def save(path: Path, record: Json) -> None:
    """A run that is stopped leaves a whole file to resume from."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(json.dumps(record, indent=1), "utf-8")
    partial.replace(path)


def score(client: httpx.Client, args: argparse.Namespace) -> None:
    model = args.model or client.get("models").raise_for_status().json()["data"][0]["id"]
    settings = {"url": args.url, "model": model, "max_tokens": MAX_TOKENS, "tools": TOOLS}
    record: Json = {"settings": settings, "results": []}
    if args.resume and args.json.exists():
        record = json.loads(args.json.read_bytes())
        if changed := [key for key in settings if settings[key] != record["settings"].get(key)]:
            sys.exit(f"{args.json} cannot be resumed: its run had another {', '.join(changed)}")
    results = record["results"]
    modes = [*MAX_TOKENS] if args.thinking == "both" else [args.thinking]
    tasks = [task for task in TASKS if not args.task or task.name in args.task]
    done = {(result["task"], result["thinking"]) for result in results}
    work = [(task, mode) for mode in modes for task in tasks if (task.name, mode) not in done]
    if args.json:
        save(args.json, record)
    for result in attempts(client, model, work, args.parallel):
        results.append(result)
        if args.json:
            save(args.json, record)
        verdict = f"FAILED, {result['failure']:.200}" if result["failure"] else "passed"
        print(f"thinking {result['thinking']:3} {result['task']:14} {verdict}", flush=True)
    for mode in MAX_TOKENS:
        if failures := [each["failure"] for each in results if each["thinking"] == mode]:
            print(f"Thinking {mode}: {failures.count(None)} of {len(failures)} passed")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    option = parser.add_argument
    option("url", help="the API's base, such as http://127.0.0.1:8080/v1")
    option("--model", help="default: the first that the server lists")
    option("--thinking", choices=[*MAX_TOKENS, "both"], default="both")
    option("--json", type=Path, metavar="FILE", help="keep every request's messages and reply")
    option("--resume", action="store_true", help="keep FILE's results, and run the other tasks")
    option("--task", action="append", choices=[task.name for task in TASKS], help="repeatable")
    option("--parallel", type=int, default=4, help="tasks at once (default: %(default)s)")
    option("--timeout", type=float, default=1800, help="seconds of silence (default: %(default)s)")
    option("--key-env", metavar="VARIABLE", help="the variable that holds the server's API key")
    args = parser.parse_args(arguments)
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.parallel < 1:
        parser.error("--parallel must be at least 1")
    if args.key_env and args.key_env not in os.environ:
        parser.error(f"the variable {args.key_env} is not set")
    headers = {"Authorization": f"Bearer {os.environ[args.key_env]}"} if args.key_env else {}
    try:
        base = httpx.URL(args.url)
        base = base.join("v1") if base.path == "/" else base
        with httpx.Client(base_url=base, headers=headers, timeout=args.timeout) as client:
            score(client, args)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        sys.exit(f"{args.url}: {error}")
    except OSError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
