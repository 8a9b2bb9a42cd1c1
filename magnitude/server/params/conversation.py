"""What a request asks of a reply: which tools it may call, its JSON schema, and its reasoning.

The three chat protocols take these fields alike, in every provider's spelling.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from attrs import evolve
from pydantic import AfterValidator, AliasPath, BeforeValidator, Field

from magnitude.chat.conversation import Conversation
from magnitude.errors import MagnitudeError
from magnitude.server.http.body import parse_object
from magnitude.server.params.spellings import Body, agreed, spelled, spelled_alike, spelled_limit
from magnitude.server.params.unsupported import empty, refused
from magnitude.utils import validation as v

_ToolMode = Literal["auto", "none", "required"]
_MODES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}
_Mode = Annotated[_ToolMode, v.one_of(_MODES)]


class ToolReference(v.Payload, types="function custom tool", default=True):
    namespace: str = ""
    name: v.Name


class SearchReference(ToolReference, types="tool_search"):
    """Refers to the search tool of Responses, which has no name of its own."""

    name: v.Name = "tool_search"


class _ModeChoice(v.Payload, types=" ".join(_MODES)):
    mode: _Mode = Field(alias="type")


_Reference = Annotated[ToolReference, v.inside("function"), v.inside("custom")] | SearchReference


class _AllowedTools(v.Payload, types="allowed_tools"):
    tools: v.Items[Annotated[_Reference | v.Payload, v.BY_TYPE]] = ()
    """Other types are those of hosted tools, which the model is not offered."""
    mode: _Mode


_ObjectChoice = _ModeChoice | _Reference | Annotated[_AllowedTools, v.inside("allowed_tools")]
_WORD_OR_OBJECT = v.switch(
    lambda choice: "<object>" if isinstance(choice, dict) else "<word>",
    {"<object>": Annotated[_ObjectChoice, v.BY_TYPE], "<word>": _Mode},
)

_ANY_OBJECT = {"type": "object"}


class _TextFormat(v.Payload, types="text"):
    """Free text, which no schema constrains."""


class _ObjectFormat(v.Payload, types="json_object"):
    answer_schema: v.Object = Field(_ANY_OBJECT, alias="schema")


class _SchemaFormat(v.Payload, types="json_schema"):
    answer_schema: v.Object = Field(alias="schema")


def _from_text(schema: object) -> object:
    try:
        return parse_object(schema.encode()) if isinstance(schema, str) else schema
    except MagnitudeError:
        raise ValueError("must be a JSON schema, as an object or as its text") from None


def _one_schema(given: Mapping[str, v.Object]) -> v.Object | None:
    """JSON mode gives way to a schema that another field holds."""
    exact = agreed({path: schema for path, schema in given.items() if schema != _ANY_OBJECT})
    return _ANY_OBJECT if given and exact is None else exact


_NESTED = v.inside("json_schema")
_Format = Annotated[
    _TextFormat | Annotated[_ObjectFormat, _NESTED] | Annotated[_SchemaFormat, _NESTED],
    v.BY_TYPE,
    v.replace({}, by={"type": "text"}),
    AfterValidator(lambda format: getattr(format, "answer_schema", None)),
]
"""An object with a `type`, as OpenAI and Anthropic write it."""
_Schema = Annotated[v.Object | None, v.replace({}, by=_ANY_OBJECT)]
_BareSchema = Annotated[_Schema, BeforeValidator(_from_text), v.replace("")]
"""A schema, or its JSON text. An empty one is any object, as in llama.cpp."""
_JSONMode = Annotated[bool, AfterValidator(lambda on: _ANY_OBJECT if on else None)]
SCHEMAS = {
    **spelled_alike(_Format, "response_format text.format output_config.format output_format"),
    **spelled_alike(_BareSchema, "json_schema guided_json structured_outputs.json"),
    "structured_outputs.json_object": _JSONMode,
    "format": Annotated[_BareSchema, v.replace("json", by=_ANY_OBJECT)],
}

_Thinking = tuple[bool | None, str | None]
"""Whether to reason, and with what effort."""
_WORDS: Mapping[str, _Thinking] = {
    **dict.fromkeys(["none", "off", "disabled"], (False, None)),
    **{level: (True, level) for level in ("minimal", "low", "medium", "high", "xhigh", "max")},
    "min": (True, "minimal"),
    "ultra": (True, "max"),
    **dict.fromkeys(["on", "enabled", "adaptive", "between_tools"], (True, None)),
    **dict.fromkeys(["auto", "default"], (None, None)),
}
_AS_WORD = BeforeValidator(lambda on: ("on" if on else "off") if isinstance(on, bool) else on)
_Switch = Annotated[_Thinking, v.one_of(_WORDS), _AS_WORD, v.replace("", by="auto")]
_Holder = Annotated[_Switch, BeforeValidator(lambda on: "auto" if isinstance(on, dict) else on)]
"""A switch, or an object that holds others."""
_SWITCHES = {
    **spelled_alike(_Switch, "chat_template_kwargs.enable_thinking enable_thinking thinking.type"),
    "thinking": _Holder,
    **spelled_alike(_Switch, "think reasoning.enabled"),
    "reasoning": _Holder,
    **spelled_alike(_Switch, "reasoning_effort reasoning.effort"),
    # Anthropic's effort is not a switch: it comes with thinking on or off.
    "output_config.effort": Annotated[_Switch, AfterValidator(lambda asked: (None, asked[1]))],
}
BUDGETS = """thinking.budget_tokens thinking_budget_tokens thinking_token_budget
    reasoning.max_tokens reasoning_budget reasoning_budget_tokens thinking_budget
    max_thinking_tokens chat_template_kwargs.thinking_budget
    chat_template_kwargs.reasoning_budget"""


class ConversationBody(Body):
    special_tokens: None = refused({"add_special_tokens": empty})
    add_generation_prompt: bool = True
    answer_schema: v.Object | None = spelled(SCHEMAS, _one_schema)
    tool_choice: Annotated[_Mode | _ObjectChoice, _WORD_OR_OBJECT, v.replace({}, by="auto")] = (
        "auto"
    )
    parallel_tool_calls: bool = True
    disable_parallel_tool_use: bool | None = Field(
        None, validation_alias=AliasPath("tool_choice", "disable_parallel_tool_use")
    )
    switches: dict[str, _Thinking] = spelled(_SWITCHES, dict)
    """The first that says whether to reason decides that, and likewise for the effort."""
    reasoning_budget: int | None = spelled_limit(BUDGETS, "the reasoning budget", least=0)
    budget_starts_reasoning: bool = spelled({"reasoning.max_tokens": Any}, bool)
    """At OpenRouter, this spelling of the budget turns reasoning on."""
    chat_template_kwargs: v.Object = Field(default_factory=dict)

    def apply(
        self,
        conversation: Conversation,
        name_of: Callable[[ToolReference], str] = lambda tool: tool.name,
    ) -> Conversation:
        """`name_of` gives the name by which the model knows a tool that `tool_choice` names."""
        if not (self.add_generation_prompt or conversation.continues_reply):
            raise v.invalid(
                "add_generation_prompt", "can be false only with continue_final_message"
            )
        mode, tools = self._tool_choice()
        thinking, effort = self._thinking()
        options = self.chat_template_kwargs
        return evolve(
            conversation,
            tool_choice=mode,
            callable_tools=None if tools is None else [*map(name_of, tools)],
            parallel_calls=self.parallel_tool_calls and not self.disable_parallel_tool_use,
            answer_schema=self.answer_schema,
            thinking=conversation.thinking if thinking is None else thinking,
            thinking_stated=thinking is not None,
            effort=effort,
            reasoning_budget=self.reasoning_budget,
            template_options={key: options[key] for key in options if key != "enable_thinking"},
        )

    def _tool_choice(self) -> tuple[_ToolMode, list[ToolReference] | None]:
        choice = self.tool_choice
        if isinstance(choice, ToolReference):
            return "required", [choice]
        if isinstance(choice, _AllowedTools):
            return choice.mode, [tool for tool in choice.tools if isinstance(tool, ToolReference)]
        return choice.mode if isinstance(choice, _ModeChoice) else choice, None

    def _thinking(self) -> _Thinking:
        if self.reasoning_budget == 0:
            return False, None
        asked = self.switches.values()
        on = next((on for on, _ in asked if on is not None), self.budget_starts_reasoning or None)
        return on, next((effort for _, effort in asked if effort), None)
