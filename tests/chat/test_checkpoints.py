"""Chat as a checkpoint's files set it up: SmolLM3's own, and small ones written here."""

import shutil
from functools import partial

import pytest
from attrs import evolve

from magnitude import Engine
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.template.dialect import Dialect
from magnitude.loader.inspection import inspect_model
from magnitude.testing import ConformanceError, check_chat
from tests.chat import published
from tests.chat.families import ASK, TOOLS, call, conversation, dictate, turn
from tests.chat.smollm3 import chat_of_smollm3, smollm3_folder, their_smollm3
from tests.support.fake_model import CHATML, fake_model


def their_ids(messages, tools=None, **options):
    return their_smollm3().apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False, **options
    )


def our_ids(messages, tools=None, **fields):
    return chat_of_smollm3().prepare(conversation(messages, tools, **fields)).tokens.tolist()


@pytest.mark.parametrize("thinking", [False, True])
def test_smollm3_gets_its_own_tool_text_and_past_calls_in_the_text(thinking):
    assert our_ids(ASK, TOOLS, thinking=thinking) == their_ids(ASK, TOOLS, enable_thinking=thinking)
    result = turn("tool", "DEBUG = True", tool_call_id="c1")
    asked = [*ASK, turn("assistant", None, tool_calls=[call("read", {"path": "a"})]), result]
    written = '<tool_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>'
    expected = their_ids(
        [*ASK, turn("assistant", written), result], TOOLS, enable_thinking=thinking
    )
    assert our_ids(asked, TOOLS, thinking=thinking) == expected


def test_smollm3_sees_its_past_reasoning_wherever_the_client_put_it():
    inline = [*ASK, turn("assistant", "<think>\nHm.\n</think>\n\n4"), turn("user", "Now 17*23?")]
    apart = [*ASK, turn("assistant", "4", reasoning_content="Hm."), inline[-1]]
    assert our_ids(inline) == our_ids(apart) == their_ids(inline)


def test_the_chat_check_passes_smollm3_and_catches_a_replaced_prompt(monkeypatch):
    render = partial(
        their_smollm3().apply_chat_template, tokenize=False, add_generation_prompt=True
    )
    check_chat(smollm3_folder(), render)
    with monkeypatch.context() as patch, pytest.raises(ConformanceError, match="tool text"):
        patch.setattr(Dialect, "lists_tools", False)
        check_chat(smollm3_folder(), render)
    with monkeypatch.context() as patch, pytest.raises(ConformanceError, match="reasoning"):
        patch.setattr(Dialect, "reasoning_field", "reasoning_content")
        check_chat(smollm3_folder(), render)


def test_inspect_names_the_syntax_in_use(tmp_path):
    found = inspect_model(smollm3_folder()).chat
    assert (found.calls_from, found.remark) == ("template", None) and "<think>" in found.reasoning
    path = tmp_path / "other.jinja"
    path.write_text(published.source_of("unsloth-mistral-Devstral-Small-2507"), "utf-8")
    found = inspect_model(smollm3_folder(), chat_template=str(path)).chat
    assert found.call == '[TOOL_CALLS]TOOL_NAME[ARGS]{"ARGUMENT": "VALUE"}'
    path.write_text(CHATML)
    found = inspect_model(smollm3_folder(), chat_template=str(path)).chat
    assert found.calls_from == "generic" and "generic format" in found.remark


def test_a_request_with_tools_gets_the_template_for_them():
    source = published.source_of("NousResearch-Hermes-3-Llama-3.1-8B-tool_use")
    with Engine(evolve(fake_model(), tool_template=source)) as engine:
        assert "function calling AI" in engine.apply_template(ASK, tools=TOOLS)
        assert (
            engine.apply_template(ASK)
            == "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n"
        )
        with pytest.raises(TypeError, match="temperature"):
            engine.apply_template(ASK, temperature=0)


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
def test_a_gguf_that_adds_a_bos_gets_exactly_one(written):
    model = published.model_with(written + CHATML, chat_bos=True)
    prompt = ChatFormat(model).prepare(conversation())
    bos = model.tokenizer.token_id(published.BOS)
    assert prompt.tokens[0] == bos and prompt.tokens.count(bos) == 1


def test_the_token_that_ends_a_turn_in_the_template_ends_the_reply():
    model = published.model_with(published.source_of("microsoft-Phi-3.5-mini-instruct"))
    prompt = ChatFormat(model).prepare(conversation())
    assert dictate(prompt, "Hi.<|end|>\n<|user|>More.", model.tokenizer) == ("", "Hi.", [], "stop")


def test_a_template_may_change_a_list():
    source = "{% set seen = [] %}{{ seen.append(messages[0].content) or seen }}"
    with Engine(fake_model(chat_template=source)) as engine:
        assert engine.apply_template(ASK) == engine.apply_template(ASK) == "['Go on.']"


@pytest.mark.parametrize(
    "name",
    [
        "Mistral-Small-3.2-24B-Instruct-2506",
        "meta-llama-Llama-3.3-70B-Instruct",
        "openai-gpt-oss-120b",
        "ibm-granite-granite-3.3-2B-Instruct",
        "meetkai-functionary-medium-v3.1",
        "upstage-Solar-Open-100B",
        "Qwen3.5-4B",
        "google-gemma-4-31B-it",
    ],
)
def test_the_chat_check_passes_other_families(name, tmp_path):
    for file in ("config.json", "model.safetensors"):
        shutil.copy(smollm3_folder() / file, tmp_path)
    theirs, _ = published.tokenizers_of(source := published.source_of(name))
    theirs.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(source, "utf-8")
    apply = partial(theirs.apply_chat_template, chat_template=source, tokenize=False)
    check_chat(tmp_path, partial(apply, add_generation_prompt=True))
