"""What a capable model would say. It sees only the prompt, so it learns the code from the agent."""

import json
import re
from random import Random
from textwrap import fill

BLANK = "answer: unknown"
DONE = "The answer is in place."
CHAPTER_TOKENS = 3000


def task(path):
    return f"Read the file {path} then put its code, reversed, in the answer."


def notes(code):
    return f"code: {code}\n{BLANK}\n"


def answer(code):
    # With what JSON, shells and the model's own markup each have to escape or pass through.
    return f'answer: {code[::-1]} "é" <b> & \\n\n  checked'


def long_task(folder):
    """The folder is named `N-chapters`, and holds `1.txt` to `N.txt`."""
    return f"Read the chapters in {folder} in order."


def chapter(number):
    """Unlike any other, since agents drop repeated output."""
    words = Random(number).choices(["sea", "ship", "wind", "night", "and", "old"], k=CHAPTER_TOKENS)
    return fill(" ".join(words), 200)


def reply(prompt):
    """The name of the step, and the text."""
    listed = re.search(r"<tools>\n(.*?)\n</tools>", prompt, re.DOTALL)
    functions = [json.loads(line)["function"] for line in listed[1].split("\n")] if listed else []
    tools = {tool["name"]: tool["parameters"].get("properties", {}) for tool in functions}
    if asked := re.search(r"(/[\w./-]+/(\d+)-chapters)", prompt):
        step, text = read_chapters(asked[1], int(asked[2]), prompt, tools)
    elif (asked := re.search(r"Read the file (\S+) then", prompt)) and tools:
        step, text = read_then_edit(asked[1], prompt, tools)
    else:
        step, text = "aside", "Notes"
    return step, f"Time to {step}.\n</think>\n\n" * prompt.endswith("<think>\n") + text


def read_then_edit(path, prompt, tools):
    results = re.findall(r"<tool_response>(.*?)</tool_response>", prompt, re.DOTALL)
    if not results:
        return "read", "I will read it.\n\n" + call(reads(path), tools)
    if len(results) == 1 and (code := re.search(r"code: ([0-9a-f]{12})", results[0])):
        return "edit", call(edits(path, answer(code[1])), tools)
    return finish(tools)


def read_chapters(folder, count, prompt, tools):
    number = max(map(int, re.findall(r"-chapters/(\d+)\.txt", prompt)), default=0)
    # Only Claude Code still lists its tools when it asks for a summary.
    if number and (not tools or "create a detailed summary" in prompt.split("<|im_start|>")[-2]):
        return "summarize", f"<summary>{long_task(folder)} I got to {folder}/{number}.txt</summary>"
    if not tools:
        return "aside", "Notes"
    if number < count:
        return "read", call(reads(f"{folder}/{number + 1}.txt"), tools)
    return finish(tools)


def finish(tools):
    submit = {"submit_and_exit": {"summary": DONE, "verified": True}}
    return "finish", call(submit, tools) if submit.keys() <= tools.keys() else DONE


def reads(path):
    return {
        "read": {"path": path, "filePath": path},
        "Read": {"file_path": path},
        "read_file": {"path": path},
        "read_files": {"files": [{"path": path}]},
        "exec_command": {"cmd": f"cat {path}"},
    }


def edits(path, new):
    added = "".join(f"+{line}\n" for line in new.split("\n"))
    patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{BLANK}\n{added}*** End Patch"
    return {
        "edit": {"path": path, "edits": [{"oldText": BLANK, "newText": new}]}
        | {"filePath": path, "oldString": BLANK, "newString": new},
        "Edit": {"file_path": path, "old_string": BLANK, "new_string": new},
        "patch": {"mode": "replace", "path": path, "old_string": BLANK, "new_string": new},
        "editor": {"path": path, "old_text": BLANK, "new_text": new},
        "apply_patch": {"input": patch},
        "exec_command": {"cmd": f"apply_patch <<'END'\n{patch}\nEND"},
    }


def call(choices, tools):
    """Of the first tool that the agent offers, with the parameters that it declares."""
    name = next(name for name in choices if name in tools)
    lines = ["<tool_call>", f"<function={name}>"]
    for key, value in choices[name].items():
        if key in tools[name]:
            text = value if isinstance(value, str) else json.dumps(value)
            lines += [f"<parameter={key}>", text, "</parameter>"]
    return "\n".join([*lines, "</function>", "</tool_call>"])
