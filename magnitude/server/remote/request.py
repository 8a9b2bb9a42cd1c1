"""Words a request for a remote model.

Providers refuse fields that they do not know, so it holds only what the client asked for.
"""

from typing import Any

from magnitude.chat.conversation import Conversation, Message, Tool
from magnitude.engine.request import MAX_BIAS
from magnitude.errors import RequestError
from magnitude.server.controls.remotes import Remote
from magnitude.server.models.served import ChatRequest


def request_body(remote: Remote, request: ChatRequest) -> dict[str, Any]:
    conversation, params = request.conversation, request.params
    if params.logprobs is not None:
        raise RequestError("log-probabilities of a remote model are not supported", "logprobs")
    biases = params.sampling.get("logit_bias") or {}  # JSON has no infinity to ban with.
    body = {
        "model": remote.model,
        "messages": [_message(message) for message in conversation.messages],
        "stream": True,
        "stream_options": {"include_usage": True},
        **params.sampling,
        "logit_bias": {token: max(bias, -MAX_BIAS) for token, bias in biases.items()} or None,
        "n": None if params.choices == 1 else params.choices,
        "max_completion_tokens": params.max_tokens,
        "stop": params.stop or None,
        "ignore_eos": params.ignore_eos or None,
        "reasoning_effort": conversation.effort,
        **_budget_fields(conversation, params.max_tokens),
        "chat_template_kwargs": conversation.template_options or None,
        "response_format": _response_format(conversation),
        **_tool_fields(conversation),
    }
    if conversation.continues_reply:
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    return _given(body)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _budget_fields(conversation: Conversation, max_tokens: int | None) -> dict[str, Any]:
    """The reasoning budget as llama.cpp, vLLM and OpenRouter spell it, since OpenAI has none."""
    budget = conversation.reasoning_budget
    # Claude Code always sends one less than its output limit, which asks for nothing.
    if budget is None or (budget and max_tokens and budget >= max_tokens - 1):
        return {}
    return {
        "thinking_budget_tokens": budget,
        "thinking_token_budget": budget,
        # OpenRouter refuses it beside an effort.
        "reasoning": {"max_tokens": budget} if budget > 0 and not conversation.effort else None,
    }


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    return _given(
        {
            "role": message.role,
            "content": message.content,
            "reasoning_content": message.reasoning,
            "tool_calls": calls or None,
            "tool_call_id": message.call_id,
            "name": message.name,
        }
    )


def _tool_fields(conversation: Conversation) -> dict[str, Any]:
    choice: Any = conversation.tool_choice
    tools, names = conversation.tools, conversation.callable_tools
    if names is not None:  # Few servers know `allowed_tools`.
        if set(names) - {tool.name for tool in tools}:
            raise RequestError("tool_choice names an unknown tool", "tool_choice")
        if choice == "required" and len(names) == 1:
            choice = {"type": "function", "function": {"name": names[0]}}
        else:
            tools = [tool for tool in tools if tool.name in names]
    if not tools and choice == "required":
        raise RequestError("tool_choice requires a call, but there is no tool", "tool_choice")
    if not tools:
        return {}
    return {
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "tool_choice": None if choice == "auto" else choice,
        "parallel_tool_calls": None if conversation.parallel_calls else False,
    }


def _function(tool: Tool) -> dict[str, Any]:
    return _given(
        {
            "name": tool.name,
            "description": tool.description or None,
            "parameters": tool.parameters or None,
            "strict": tool.strict or None,
        }
    )


def _response_format(conversation: Conversation) -> dict[str, Any] | None:
    schema = conversation.answer_schema
    if schema is None:
        return None
    if schema == {"type": "object"}:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
