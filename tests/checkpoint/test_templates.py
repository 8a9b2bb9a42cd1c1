"""Templates with names, in each of the places where their own libraries save them."""

import gguf
import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from magnitude.catalog.resolve import open_checkpoint
from tests.checkpoint.samples import write_folder, write_json


def by_transformers(folder, named, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=named)
    tokenizer.save_pretrained(write_folder(folder), **options)
    return folder


def as_a_list(folder, named):
    return by_transformers(folder, named, save_jinja_files=False)


def as_an_object(folder, named):
    write_json(write_folder(folder) / "tokenizer_config.json", {"chat_template": named})
    return folder


def by_gguf(folder, named):
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_chat_template([{"name": name, "template": text} for name, text in named.items()])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "model.gguf"


def templates_of(model):
    checkpoint = open_checkpoint(model)
    return checkpoint.chat_template, checkpoint.tool_template


@pytest.mark.parametrize("save", [by_transformers, as_a_list, as_an_object, by_gguf])
@pytest.mark.parametrize(
    ("named", "expected"),
    [
        ({"rag": "R", "tool_use": "T", "default": "D"}, ("D", "T")),
        ({"default": "D", "rag": "R"}, ("D", None)),
        ({"tool_use": "T"}, ("T", None)),
        ({"rag": "R", "tool_use": "T"}, ("T", None)),
    ],
)
def test_named_templates(save, named, expected, tmp_path):
    assert templates_of(save(tmp_path, named)) == expected


@pytest.mark.parametrize("save", [as_a_list, by_gguf])
def test_no_template_is_guessed_among_other_names(save, tmp_path, caplog):
    assert templates_of(save(tmp_path, {"a": "A", "b": "B"})) == (None, None)
    assert "none named default" in caplog.text


def test_a_default_in_its_own_file_replaces_all_those_of_the_settings(tmp_path):
    as_a_list(tmp_path, {"default": "old", "tool_use": "old tools"})
    (tmp_path / "chat_template.jinja").write_text("new")
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path).chat_template == "new"
    assert templates_of(tmp_path) == ("new", None)


def test_a_tool_template_may_be_added_as_a_file(tmp_path):
    as_an_object(tmp_path, {"default": "D"})
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_bytes(b"\xef\xbb\xbfT\r\n")
    assert templates_of(tmp_path) == ("D", "T\n")
