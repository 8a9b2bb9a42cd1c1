"""One conversation through each protocol's official client, which replays what it was given."""

import json

from attrs import field, frozen
from openai.lib.streaming.chat import ChatCompletionStreamState

READ = {
    "name": "read",
    "description": "Reads a file.",
    "parameters": {
        "type": "object",
        "properties": {"path": {"type": "string"}},
        "required": ["path"],
    },
}
# The clients then check every answer and event against their own schemas.
STRICT = {"_extra_kwargs": {"_strict_response_validation": True}}
PIXEL = "data:image/png;base64,AAAA"


@frozen
class Turn:
    reasoning: str
    text: str
    calls: list
    """Each a name and its arguments, as JSON text."""
    ending: str
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int = field(eq=False)
    ids: list = field(eq=False)


class Talk:
    def __init__(self, site, stream, tools=(), system=None, model="m"):
        self.site, self.stream, self.tools, self.system = site, stream, tools, system
        self.model = model
        self.history = []

    def say(self, content, role="user"):
        self.history.append({"role": role, "content": content})
        return self


class ChatTalk(Talk):
    IMAGE = ({"type": "image_url", "image_url": {"url": PIXEL}},)

    def answer(self, call_id, content):
        self.history.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def ask(self, limit=2000, force=None, schema=None, **more):
        if force:
            more["tool_choice"] = {"type": "function", "function": {"name": force}}
        if schema:
            named = {"name": "answer", "schema": schema}
            more["response_format"] = {"type": "json_schema", "json_schema": named}
        system = [{"role": "system", "content": self.system}] if self.system else []
        answer = self.site.client.with_options(**STRICT).chat.completions.create(
            model=self.model,
            messages=system + self.history,
            tools=[{"type": "function", "function": tool} for tool in self.tools],
            max_completion_tokens=limit,
            temperature=0,
            stream=self.stream,
            stream_options={"include_usage": True},
            **more,
        )
        if self.stream:
            state = ChatCompletionStreamState()
            for chunk in answer:
                state.handle_chunk(chunk)
            answer = state.current_completion_snapshot
        (choice,), usage = answer.choices, answer.usage
        message, calls = choice.message, choice.message.tool_calls or []
        self.history.append(message.to_dict())
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, call.function.arguments) for call in calls],
            {"stop": "stop", "length": "length", "tool_calls": "calls"}[choice.finish_reason],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
        )


class ResponsesTalk(Talk):
    IMAGE = ({"type": "input_image", "image_url": PIXEL},)

    def answer(self, call_id, content):
        self.history.append({"type": "function_call_output", "call_id": call_id, "output": content})

    def ask(self, limit=2000, force=None, schema=None, **more):
        if force:
            more["tool_choice"] = {"type": "function", "name": force}
        if schema:
            more["text"] = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
        answer = self.site.client.with_options(**STRICT).responses.create(
            model=self.model,
            instructions=self.system,
            input=self.history,
            tools=[{"type": "function", **tool} for tool in self.tools],
            max_output_tokens=limit,
            temperature=0,
            stream=self.stream,
            **more,
        )
        if self.stream:
            answer = checked_response(list(answer))
        self.history += [item.to_dict() for item in answer.output]
        calls = [item for item in answer.output if item.type == "function_call"]
        return Turn(
            "".join(item.content[0].text for item in answer.output if item.type == "reasoning"),
            answer.output_text,
            [(call.name, call.arguments) for call in calls],
            {"incomplete": "length", "completed": "calls" if calls else "stop"}[answer.status],
            answer.usage.input_tokens,
            answer.usage.output_tokens,
            answer.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
        )


def checked_response(events):
    """The last event's response, which the events before it must have built."""
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    places = [event.output_index for event in events if hasattr(event, "output_index")]
    assert places == sorted(places) and set(places) == set(range(len(response.output)))
    for index, item in enumerate(response.output):
        added, *between, done = (e for e in events if getattr(e, "output_index", None) == index)
        assert (added.type, added.item.id) == ("response.output_item.added", item.id)
        assert (done.type, done.item) == ("response.output_item.done", item)
        whole = item.to_dict()
        text = whole["content"][0]["text"] if "content" in whole else whole.get("arguments")
        assert "".join(getattr(event, "delta", "") for event in between) == whole.get("input", text)
    return response


class MessagesTalk(Talk):
    IMAGE = ({"type": "image", "source": {"type": "url", "url": PIXEL}},)

    def answer(self, call_id, content):
        self.say([{"type": "tool_result", "tool_use_id": call_id, "content": content}])

    def request(self):
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self.tools
        ]
        return {
            "model": self.model,
            "messages": self.history,
            "tools": tools,
            "system": self.system or [],
            "thinking": {"type": "adaptive"},
        }

    def ask(self, limit=2000, force=None, schema=None, **more):
        if force:
            more["tool_choice"] = {"type": "tool", "name": force}
        if schema:
            more["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        request = {**self.request(), "max_tokens": limit, "extra_body": {"temperature": 0}, **more}
        if self.stream:
            with self.site.claude.messages.stream(**request) as stream:
                answer = stream.get_final_message()
        else:
            answer = self.site.claude.with_options(**STRICT).messages.create(**request)
        self.say([block.to_dict() for block in answer.content], "assistant")
        calls, usage = [block for block in answer.content if block.type == "tool_use"], answer.usage
        return Turn(
            "".join(block.thinking for block in answer.content if block.type == "thinking"),
            "".join(block.text for block in answer.content if block.type == "text"),
            [(call.name, json.dumps(call.input)) for call in calls],
            {"end_turn": "stop", "max_tokens": "length", "tool_use": "calls"}[answer.stop_reason],
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            [call.id for call in calls],
        )


TALKS = {"chat": ChatTalk, "responses": ResponsesTalk, "messages": MessagesTalk}
