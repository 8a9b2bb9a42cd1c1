"""A field that would change the answer is applied, or refused by name, on every route."""

import json
import math

import pytest
from pydantic import ValidationError

from magnitude.errors import RequestError
from magnitude.server.protocols.anthropic.request import read_message
from magnitude.server.protocols.openai.chat import read_chat
from magnitude.server.protocols.openai.completions import read_completion
from magnitude.server.protocols.responses.request import read_response
from tests.server.asking import CHATS, ROUTES, ask, read_as, refusal
from tests.server.conftest import ALLOW_COMPLETIONS, HELLO, call_text
from tests.server.talks import READ
from tests.support.fake_model import VOCABULARY

pytestmark = ALLOW_COMPLETIONS

SCHEMA = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}


def text_of(answer):
    if hasattr(answer, "choices"):
        (choice,) = answer.choices
        return choice.message.content if hasattr(choice, "message") else choice.text
    return answer.output_text if hasattr(answer, "output") else answer.content[-1].text


@pytest.mark.parametrize("route", ROUTES)
def test_spellings_of_sampling(site, route):
    for fields, expected in [
        ({"repeat_penalty": 1.25}, {"repetition_penalty": 1.25}),
        ({"rep_pen": 1.25, "repetition_penalty": 1.25}, {"repetition_penalty": 1.25}),
        ({"options": {"top_k": 3, "num_ctx": 4096}}, {"top_k": 3}),
        ({"extra_params": {"min_p": 0.5}}, {"min_p": 0.5}),
        ({"seed": -1}, {}),
        ({"seed": -1, "sampler_seed": 4}, {"seed": 4}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"repeat_last_n": 64, "rep_pen_range": 0}, {"repeat_last_n": 64}),
        ({"repeat_last_n": -1}, {}),
        ({"logit_bias": [[7, 1], [8, False], [7, 2]]}, {"logit_bias": {7: 3, 8: -math.inf}}),
        ({"logit_bias": {"8": False}}, {"logit_bias": {8: -math.inf}}),
    ]:
        sampling = read_as(site, route, **fields).params.sampling
        assert {name: value for name, value in sampling.items() if value is not None} == expected


@pytest.mark.parametrize("route", ROUTES)
def test_limits_and_stops_all_hold(site, route):
    site.puppet.reply = whole = "one, two; and then a good deal more"
    for fields, expected in [
        ({"n_predict": 3}, "one"),
        ({"max_new_tokens": 3, "max_completion_tokens": 9}, "one"),
        ({"options": {"num_predict": 3}, "max_tokens": -1}, "one"),
        ({"max_tokens": -1}, whole),
        ({"max_tokens": 99, "num_predict": -2}, whole),
        ({"stop": ","}, "one"),
        ({"stop_sequences": [";"]}, "one, two"),
        ({"stop": [";"], "stop_sequences": [","]}, "one"),
        (dict.fromkeys(["stop", "stopping_strings"], (";", *map(str, range(30)))), "one, two"),
    ]:
        assert text_of(ask(site, route, **fields)) == expected, fields


def test_a_banned_token_is_never_chosen(babbling):
    others = [[token, False] for token in range(VOCABULARY) if token != ord("!")]
    assert text_of(ask(babbling, "chat", logit_bias=others, max_tokens=3)) == "!!!"
    everything = [*others, [ord("!"), False]]
    assert "logit_bias bans every token" in refusal(babbling, "chat", logit_bias=everything)


def test_llama_cpps_choices_and_probabilities(babbling):
    answer = ask(babbling, "chat", n_cmpl=2, n_probs=3, max_tokens=1)
    assert [len(choice.logprobs.content[0].top_logprobs) for choice in answer.choices] == [3, 3]


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_value_is_named_as_it_was_spelled(site, route):
    for fields, said in [
        ({"repeat_penalty": 0}, "repeat_penalty must be a number from 0.01"),
        ({"options": {"top_p": "1"}}, "options.top_p must be a number"),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty disagrees with rep"),
        ({"stop_sequences": [1]}, "stop_sequences must be"),
        ({"n_predict": -3}, "the output limit must be"),
        ({"logit_bias": [["7", 1]]}, "logit_bias must be keyed by token ids"),
        ({"logit_bias": [[7, True]]}, "logit_bias must be made of numbers"),
        ({"logit_bias": [7, 1]}, "logit_bias must be an object, or a list"),
    ]:
        assert refusal(site, route, **fields).startswith(said)


NOT_NEUTRAL = {
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "grammar": 'root ::= "a"',
    "guided_choice": ["yes", "no"],
    "bad_words": ["no"],
    "allowed_token_ids": [1],
    "stop_token_ids": [1],
    "min_tokens": 5,
    "typical_p": 0.9,
    "tfs_z": 0.9,
    "mirostat": 2,
    "dry_multiplier": 0.8,
    "top_a": 0.2,
    "top_n_sigma": 1,
    "xtc_probability": 0.5,
    "dynatemp_range": 0.5,
    "adaptive_target": 0,
    "samplers": ["min_p", "top_k", "top_p", "temperature"],
    "use_beam_search": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "truncate_prompt_tokens": 10,
    "chat_template": "{{ messages }}",
    "documents": [{"text": "a"}],
    "lora": [{"id": 0, "scale": 1}],
    "prompt_logprobs": 0,
    "web_search_options": {},
    "mcp_servers": [{"name": "a"}],
}


@pytest.mark.parametrize("route", ROUTES)
def test_what_cannot_be_applied_is_refused_by_name(site, route):
    for name, value in NOT_NEUTRAL.items():
        assert refusal(site, route, **{name: value}) == f"{name} is not supported"
    for holder, name in [("options", "mirostat"), ("structured_outputs", "regex")]:
        said = refusal(site, route, **{holder: {name: NOT_NEUTRAL[name]}})
        assert said == f"{holder}.{name} is not supported"


@pytest.mark.parametrize(
    ("route", "name"), [("chat", "system"), ("responses", "messages"), ("messages", "instructions")]
)
def test_another_protocols_text_is_not_dropped(site, route, name):
    assert refusal(site, route, **{name: "Rules"}).startswith(f"{name} is not supported")


PANELS = {
    "llama.cpp": """{"reasoning_format": "auto", "temperature": 0.8, "max_tokens": -1, "seed": -1,
        "dynatemp_range": 0, "dynatemp_exponent": 1, "top_k": 40, "top_p": 0.95, "min_p": 0.05,
        "xtc_probability": 0, "xtc_threshold": 0.1, "typ_p": 1, "typical_p": 1, "top_n_sigma": -1,
        "repeat_last_n": 64, "repeat_penalty": 1, "dry_multiplier": 0, "dry_base": 1.75,
        "dry_allowed_length": 2, "dry_penalty_last_n": -1, "mirostat": 0, "min_keep": 0,
        "n_probs": 0, "n_keep": 0, "t_max_predict_ms": -1, "adaptive_target": -1, "grammar": "",
        "logit_bias": [], "lora": [], "cache_prompt": true, "timings_per_token": true,
        "return_progress": true, "reasoning_budget_tokens": -1, "reasoning_control": true,
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc",
        "temperature"]}""",
    "llama.cpp by letters": '{"samplers": "edkypmxt"}',
    "Open WebUI": """{"seed": 0, "stop": [], "reasoning_effort": "medium", "mirostat": 0,
        "mirostat_eta": 0.1, "mirostat_tau": 5, "repeat_last_n": 64, "repeat_penalty": 1.1,
        "tfs_z": 1, "num_keep": 24, "num_ctx": 2048, "num_batch": 512, "use_mmap": true,
        "format": "", "keep_alive": "5m"}""",
    "SillyTavern": """{"max_new_tokens": 350, "max_tokens": 350, "n_predict": 350,
        "num_predict": 350, "typical_p": 1, "typical": 1, "repetition_penalty": 1.2, "rep_pen": 1.2,
        "repeat_penalty": 1.2, "rep_pen_range": 0, "repetition_penalty_range": 0, "top_k": 0,
        "repeat_last_n": 0, "rep_pen_slope": 1, "skew": 0, "min_length": 0, "min_tokens": 0,
        "num_beams": 1, "length_penalty": 1, "early_stopping": false, "add_bos_token": true,
        "smoothing_factor": 0, "smoothing_curve": 1, "dry_multiplier": 0, "stop": ["\\nUser:"],
        "stopping_strings": ["\\nUser:"], "truncation_length": 8192, "ban_eos_token": false,
        "ignore_eos": false, "skip_special_tokens": true, "include_reasoning": true, "top_a": 0,
        "tfs": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "mirostat_mode": 0, "mirostat": 0,
        "custom_token_bans": "", "banned_strings": [], "sampler_order": [6, 0, 1, 3, 4, 2, 5],
        "nsigma": 0, "top_n_sigma": 0, "min_keep": 0, "adaptive_target": -0.01, "do_sample": true,
        "encoder_repetition_penalty": 1, "no_repeat_ngram_size": 0, "penalty_alpha": 0,
        "temperature_last": true, "guidance_scale": 1, "negative_prompt": "",
        "sampler_priority": ["repetition_penalty", "temperature", "top_k", "top_p", "min_p"]}""",
    "vLLM": """{"use_beam_search": false, "top_k": -1, "length_penalty": 1, "stop_token_ids": [],
        "include_stop_str_in_output": false, "min_tokens": 0, "skip_special_tokens": true,
        "spaces_between_special_tokens": true, "truncate_prompt_tokens": null, "bad_words": [],
        "echo": false, "priority": 0, "structured_outputs": {"json": null, "regex": null}}""",
    "LM Studio": '{"max_tokens": -1, "repeat_penalty": 1.1, "ttl": 300, "draft_model": "small"}',
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_whole_panel_at_its_defaults_is_served(site, route):
    for client, panel in PANELS.items():
        assert text_of(ask(site, route, **json.loads(panel))) == "ok", client


SCHEMAS = [
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    {"response_format": {"type": "json_object", "schema": SCHEMA}},
    {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    {"output_format": {"type": "json_schema", "schema": SCHEMA}},
    {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
    {"json_schema": json.dumps(SCHEMA)},
    {"guided_json": SCHEMA},
    {"structured_outputs": {"json": SCHEMA}},
    {"format": SCHEMA},
]


@pytest.mark.parametrize("route", CHATS)
def test_spellings_of_a_schema(site, route):
    site.puppet.reply = '{"a": 1}'
    for fields in SCHEMAS:
        assert read_as(site, route, **fields).conversation.answer_schema == SCHEMA
    for fields in ({"format": "json"}, {"structured_outputs": {"json_object": True}}):
        assert read_as(site, route, **fields).conversation.answer_schema == {"type": "object"}
    said = refusal(site, route, json_schema=SCHEMA, format={"type": "string"})
    assert said.startswith("format disagrees with json_schema")
    assert refusal(site, route, format="yaml").startswith("format must be a JSON schema")


def test_completions_refuse_every_spelling_of_a_schema(site):
    for fields in SCHEMAS:
        said = refusal(site, "completions", **fields)
        assert said.startswith(tuple(fields)) and "is not supported in completions" in said


@pytest.mark.parametrize("route", CHATS)
def test_a_json_schema_format_needs_its_schema(site, route):
    empty = {"type": "json_schema"}
    for fields, place in [
        (
            {"response_format": {**empty, "json_schema": {"name": "a"}}},
            "response_format.json_schema",
        ),
        ({"response_format": empty}, "response_format"),
        ({"text": {"format": {**empty, "name": "a"}}}, "text.format"),
        ({"output_config": {"format": empty}}, "output_config.format"),
        ({"output_format": {**empty, "schema": None}}, "output_format"),
    ]:
        assert refusal(site, route, **fields).startswith(f"{place}.schema is missing")


@pytest.mark.parametrize("route", CHATS)
@pytest.mark.parametrize("choice", ["any", "required", {"type": "any"}], ids=str)
def test_spellings_of_a_required_call(site, route, choice):
    site.puppet.reply = call_text("read", path="a")
    tool = {
        "chat": {"type": "function", "function": READ},
        "responses": {"type": "function", **READ},
        "messages": {"name": "read", "input_schema": READ["parameters"]},
    }[route]
    request = read_as(site, route, tools=[tool], tool_choice=choice, parallel_tool_calls=False)
    assert request.conversation.tool_choice == "required"
    assert not request.conversation.parallel_calls


@pytest.mark.parametrize("value", [True, "content"])
@pytest.mark.parametrize(("route", "name"), [("chat", "messages"), ("responses", "input")])
def test_a_reply_is_continued_on_request(site, route, name, value):
    history = [*HELLO, {"role": "assistant", "content": "Well,"}]
    ask(site, route, **{name: history}, continue_final_message=value)
    assert site.puppet.prompts[0].endswith("assistant\nWell,")


@pytest.mark.parametrize(
    ("read", "body"),
    [
        (read_chat, {"messages": HELLO}),
        (read_message, {"messages": HELLO}),
        (read_response, {"input": "Hello"}),
        (read_completion, {"prompt": "Once"}),
    ],
)
def test_a_value_of_any_type_is_read_or_refused_by_name(read, body):
    panels = [*map(json.loads, PANELS.values()), *SCHEMAS, NOT_NEUTRAL]
    others = ["think", "thinking", "reasoning", "options", "tool_choice", "continue_final_message"]
    values = [True, 10**400, "x", [[{}, []]], {"type": [], "schema": 1, "json": [], "effort": {}}]
    read(body)
    for name in {*others, *(name for panel in panels for name in panel)}:
        for value in values:
            try:
                read({**body, name: value})
            except RequestError as error:
                assert error.param.startswith(name)


@pytest.mark.parametrize(
    ("read", "name", "value"),
    [
        (read_chat, "messages", [{"role": "user", "content": [7] * 1000}] * 1000),
        (read_chat, "logit_bias", dict.fromkeys(map(str, range(1000)), 101)),
        (read_chat, "stop", [7] * 1000),
        (read_chat, "temperature", "x" * 1000),
        (read_message, "tools", [7] * 1000),
        (read_response, "input", [{"type": "x" * 1000}] * 1000),
        (read_completion, "prompt", [[1, *"x" * 1000]] * 1000),
    ],
    ids=range(7),
)
def test_many_faults_cost_no_more_than_one(read, name, value, monkeypatch):
    counts, errors = [], ValidationError.errors
    monkeypatch.setattr(
        ValidationError, "errors", lambda e: counts.append(e.error_count()) or errors(e)
    )
    with pytest.raises(RequestError, match=f"^{name}") as raised:
        read({name: value})
    assert len(str(raised.value)) < 150 and 0 < max(counts) <= 2
