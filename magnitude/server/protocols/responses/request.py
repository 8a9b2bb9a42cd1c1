"""Reads the body of POST /v1/responses."""

from collections.abc import Sequence

from magnitude.chat.conversation import Conversation, Message
from magnitude.server.generation.reply import Reply
from magnitude.server.models.served import ChatRequest
from magnitude.server.params.fields import Fields
from magnitude.server.params.options import continues_reply, with_options
from magnitude.server.params.sampling import read_decoding
from magnitude.server.params.unsupported import empty, refuse
from magnitude.server.protocols.responses.items import NOTHING_STORED, read_history
from magnitude.server.protocols.responses.reply import ResponseReply
from magnitude.server.protocols.responses.tools import Toolbox

_ELSEWHERE = dict.fromkeys(["background", "top_logprobs", "n_probs", "messages", "system"], empty)


def read_response(body: Fields) -> tuple[ChatRequest, Reply]:
    for name in ("previous_response_id", "conversation", "prompt"):
        if body.get(name):
            raise body.error(name, NOTHING_STORED)
    refuse(body, _ELSEWHERE, "in Responses")
    if isinstance(body.get("input"), str):
        items = [Fields({"role": "user", "content": body.get("input")})]
    else:
        items = body.objects("input")
    toolbox, continues = Toolbox(), continues_reply(body)
    toolbox.add(body.objects("tools"))
    # Codex probes with no input at all.
    history = read_history(items, toolbox, continues) or [Message("user")]
    instructions = body.text("instructions")
    conversation = Conversation(
        messages=[Message("system", instructions), *history] if instructions else history,
        tools=toolbox.tools,
        continues_reply=continues,
    )
    conversation = with_options(conversation, _updated(body, items), toolbox.flat_name)
    request = ChatRequest(conversation, read_decoding(body, most_choices=1))
    return request, ResponseReply(body, toolbox)


def _updated(body: Fields, items: Sequence[Fields]) -> Fields:
    """The body, with the settings that its `configuration_update` items change."""
    settings = {"text": {**body.object("text").values}}
    for item in items:
        if item.get("type") == "configuration_update":
            refuse(item, {"tools": empty}, "in a configuration_update: send additional_tools")
            settings["text"].update(item.object("text").values)
            if reasoning := item.object("reasoning").values:
                settings.setdefault("reasoning", {**body.object("reasoning").values})
                settings["reasoning"].update(reasoning)
    return Fields({**body.values, **settings})
