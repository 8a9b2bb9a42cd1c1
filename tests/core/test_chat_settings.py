"""What loading decides for the chat layer: the templates, the BOS and the stop tokens."""

import codecs
import os
from contextlib import closing

import pytest
from attrs import evolve

import magnitude
from magnitude import OptionError
from magnitude.catalog.resolve import open_checkpoint
from magnitude.loader.chat_template import MAX_TEMPLATE_BYTES, read_template
from magnitude.loader.load import load_model
from magnitude.loader.memory_estimate import MemoryEstimator
from magnitude.loader.options import EngineOptions
from tests.core.tiny import write_tiny

TEMPLATE = "{% for m in messages %}\n<|é|>{{ m.content }}\n{% endfor %}\n"
QUICK = {"backend": "reference", "kv": "f32", "draft": "none", "context": 256}


def loaded(model, **options):
    return closing(load_model(model, EngineOptions(**QUICK, **options), tune=False))


@pytest.fixture
def template(tmp_path):
    (path := tmp_path / "own.jinja").write_text(TEMPLATE, "utf-8")
    return path


def test_the_option_replaces_both_templates(tiny, template):
    checkpoint = evolve(open_checkpoint(tiny), tool_template="tools")
    with loaded(checkpoint) as own, loaded(checkpoint, chat_template=template) as replaced:
        assert (own.chat_template, own.tool_template) == (checkpoint.chat_template, "tools")
        assert (replaced.chat_template, replaced.tool_template) == (TEMPLATE, None)


def test_a_gguf_with_no_template_and_unmarked_tags_chats_with_the_users(tmp_path, template):
    def spoil(writer):
        del writer.kv_data[0]["tokenizer.chat_template"]
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[0] = "<|é|>"

    model = write_tiny(tmp_path / "bare.gguf", adjust=spoil)
    with magnitude.load(model, chat_template=template, **QUICK) as engine:
        reply = engine.chat([{"role": "user", "content": "xyz"}], max_tokens=1)
    assert reply.prompt_tokens == len(["<|é|>", "x", "y", "z", "\n"])


def test_a_server_gives_it_to_its_first_model_even_once_the_file_is_gone(tiny, template, notices):
    estimator, checkpoint = (
        MemoryEstimator(EngineOptions(chat_template=template, **QUICK)),
        open_checkpoint(tiny),
    )
    template.unlink()
    with closing(estimator.estimate(checkpoint, first=True).load()) as first:
        assert first.chat_template == TEMPLATE
    with closing(estimator.estimate(checkpoint).load()) as other:
        assert other.chat_template == checkpoint.chat_template
    assert sum("keeps its own" in notice for notice in notices) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows(template, encoding):
    template.write_bytes(TEMPLATE.replace("\n", "\r\n").encode(encoding))
    assert read_template(str(template)) == TEMPLATE


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("absent", None, "cannot read .*absent"),
        (".", None, "not a regular file"),
        ("a.jinja", b"", "is empty$"),
        ("a.jinja", codecs.BOM_UTF8 + b"Hello", "never writes the `content`"),
        ("a.jinja", b"{% for m in messages %}user: {{ m.text }}{% endfor %}", "never writes"),
        ("a.jinja", b'"{{ messages[0].content }}\\n"', "is a JSON string"),
        ("a.jinja", b"{{ messages }}".ljust(MAX_TEMPLATE_BYTES + 1), "larger than 1 MiB"),
        ("a.jinja", b"{{ messages }} caf\xe9", "save it as UTF-8"),
        ("a.jinja", b"{% for m in messages %}", "a.jinja.*endfor"),
        ("a.jinja", b"<!DOCTYPE html>{{ messages }}", "a web page"),
        ("tokenizer_config.json", b'{"chat_template": "{{ messages }}"}', "is JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(name, data, cause, tmp_path):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(OptionError, match=cause):
        magnitude.load(tmp_path / "no-model.gguf", chat_template=tmp_path / name, **QUICK)


@pytest.mark.parametrize("value", ["", TEMPLATE, "a\0", 3, os.fsencode("a")])
def test_what_is_not_a_path(value):
    with pytest.raises(OptionError, match="must be the path of a file"):
        EngineOptions(chat_template=value)


@pytest.mark.parametrize("adds", [False, True])
def test_a_chat_starts_with_the_bos_that_a_gguf_adds(adds, tmp_path):
    def with_bos(writer):
        writer.add_bos_token_id(0)
        writer.add_add_bos_token(adds)

    with loaded(write_tiny(tmp_path / "a.gguf", adjust=with_bos)) as model:
        assert model.chat_bos == adds
