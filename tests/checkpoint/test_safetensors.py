import json
import struct

import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from magnitude.catalog.resolve import open_checkpoint
from tests.checkpoint.samples import (
    ARRAYS,
    contents,
    holds_the_arrays,
    raw_safetensors,
    refusal,
    write_folder,
    write_json,
    write_stale_index,
)
from tests.support.resources import hub_folder

INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "tiny")


@pytest.fixture
def sharded(tmp_path):
    return write_folder(tmp_path / "tiny", sharded=True)


@pytest.mark.parametrize("in_shards", [False, True])
def test_the_folder_or_any_file_of_the_model_opens_it(tmp_path, in_shards):
    folder = write_folder(tmp_path / "tiny", in_shards, hidden_size=32)
    for model in [folder, *folder.iterdir()]:
        checkpoint = open_checkpoint(model)
        assert (checkpoint.name, checkpoint.container) == ("tiny", "safetensors")
        assert (checkpoint.family, checkpoint.config["hidden_size"]) == ("llama", 32)
        assert holds_the_arrays(checkpoint)
        assert checkpoint.chat_template is checkpoint.load_tokenizer() is None


def test_a_real_model_reads_as_in_the_safetensors_package():
    checkpoint = open_checkpoint(hub_folder())
    expected = dict(deserialize((hub_folder() / "model.safetensors").read_bytes()))
    assert contents(checkpoint) == {name: tensor["data"] for name, tensor in expected.items()}
    assert {tensor.type for tensor in checkpoint.tensors.values()} == {"BF16"}
    assert checkpoint.stop_tokens == {2}
    assert "<|im_start|>" in checkpoint.chat_template


def test_scalars_and_empty_tensors(folder):
    arrays = {"scalar": np.array(2, np.float32), "empty": np.zeros((0, 4), np.int32)}
    save_file(arrays, folder / "model.safetensors")
    assert contents(open_checkpoint(folder)) == {"scalar": struct.pack("<f", 2), "empty": b""}


def test_shards_need_no_index_and_duplicates_are_ignored(sharded):
    (sharded / INDEX).unlink()
    save_file({"other": ARRAYS["gain"]}, sharded / "consolidated.safetensors")
    assert holds_the_arrays(open_checkpoint(sharded))


def test_a_named_file_is_not_swapped_for_its_neighbours(sharded):
    save_file({"other": ARRAYS["gain"]}, sharded / "tuned.safetensors")
    assert list(open_checkpoint(sharded / "tuned.safetensors").tensors) == ["other"]


def test_a_missing_shard_is_named(sharded):
    (sharded / "model-00002-of-00003.safetensors").unlink()
    assert "missing" in refusal(sharded)
    assert "model-00002-of-00003" in refusal(sharded)


def test_an_index_of_shards_that_are_gone_yields_to_a_whole_set(sharded):
    write_stale_index(sharded)
    for model in [sharded, *sharded.iterdir()]:
        assert holds_the_arrays(open_checkpoint(model))


def test_leftovers_of_the_indexed_shards_do_not_hide_a_whole_set(sharded):
    write_stale_index(sharded)
    save_file({"other": ARRAYS["gain"]}, sharded / "model-00001-of-00005.safetensors")
    assert holds_the_arrays(open_checkpoint(sharded))


def test_an_index_yields_to_nothing_else(sharded):
    write_stale_index(sharded)
    (sharded / "model-00002-of-00003.safetensors").rename(sharded / "vision.safetensors")
    assert "missing" in refusal(sharded)


def test_a_sound_index_chooses_among_sets(sharded):
    save_file({"other": ARRAYS["gain"]}, sharded / "model-00001-of-00001.safetensors")
    assert holds_the_arrays(open_checkpoint(sharded))


@pytest.mark.parametrize(
    ("name", "problem"), [("other", "lists tensor 'gain'"), ("matrix", "two tensors named")]
)
def test_a_shard_of_another_model_is_refused(sharded, name, problem):
    save_file({name: ARRAYS["gain"]}, sharded / "model-00003-of-00003.safetensors")
    assert problem in refusal(sharded)


@pytest.mark.parametrize(
    "shard",
    [
        "../outside/model.safetensors",
        "{root}/outside/model.safetensors",
        "..\\outside\\model.safetensors",
        "C:model.safetensors",
        "a\0.safetensors",
        "config.json",
        ["model.safetensors"],
    ],
)
def test_an_index_cannot_name_files_elsewhere(sharded, tmp_path, shard):
    write_folder(tmp_path / "outside")
    shard = shard.format(root=tmp_path) if isinstance(shard, str) else shard
    write_json(sharded / INDEX, {"weight_map": {"gain": shard}})
    assert "not a safetensors file in its folder" in refusal(sharded)


def described(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


@pytest.mark.parametrize(
    ("problem", "data"),
    [
        ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\n"),
        ("not a safetensors file", b"GGUF" + bytes(50)),
        ("truncated", b"\1\0"),
        ("truncated", struct.pack("<Q", 5000) + b"{}"),
        ("truncated", raw_safetensors({"t": described(shape=[100], offsets=[0, 400])})),
        ("bytes long", struct.pack("<Q", 2**60) + b"{}"),
        ("not valid JSON", raw_safetensors(b'{"t": ')),
        ("not valid JSON", raw_safetensors(b'{"\xff": 1}')),
        ("not valid JSON", raw_safetensors(b'{"t":' + b"[" * 100_000)),
        ("'t' appears twice", raw_safetensors(b'{"t": 1, "t": 2}')),
        ("described as", raw_safetensors({"t": 5})),
        ("described as", raw_safetensors({"t": described(shape=[-2])})),
        ("described as", raw_safetensors({"t": described(shape=[2.0])})),
        ("described as", raw_safetensors({"t": described(offsets=[-8, 0])})),
        ("impossible shape", raw_safetensors({"t": described(shape=[2**60, 0], offsets=[0, 0])})),
        ("unknown type 'F5'", raw_safetensors({"t": described("F5")})),
        ("cannot take 12 bytes", raw_safetensors({"t": described(offsets=[0, 12])})),
        ("cannot take -8 bytes", raw_safetensors({"t": described(offsets=[8, 0])})),
        ("overlap", raw_safetensors({"t": described(), "u": described(offsets=[4, 12])})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_weights_are_refused_with_the_cause(folder, problem, data):
    (folder / "model.safetensors").write_bytes(data)
    assert problem in refusal(folder)


@pytest.mark.parametrize(
    ("name", "data", "problem"),
    [
        ("config.json", b'{"model_type": "llama",\n}', "line 2"),
        ("config.json", b"[]", "must hold a JSON object"),
        ("config.json", b"{}", "model_type is missing"),
        ("config.json", b'{"a": "caf\xe9"}', "save it as UTF-8"),
        ("generation_config.json", b"", "is empty"),
        ("generation_config.json", b'{"eos_token_id": [2, "x"]}', "must hold token ids"),
        ("tokenizer_config.json", b'{"chat_template": 5}', "must be text"),
        ("chat_template.json", b'{"chat_template": {"tool_use": 5}}', "must be text"),
        ("generation_config.json", b'{"bad_words_ids": [["x"]]}', "must hold token ids"),
    ],
)
def test_damaged_settings_name_their_file(folder, name, data, problem):
    (folder / name).write_bytes(data)
    assert problem in refusal(folder)
    assert name in refusal(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_settings_saved_by_windows_editors(folder, encoding):
    config = {"model_type": "llama", "note": "café"}
    (folder / "config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    (folder / "chat_template.jinja").write_bytes("{{ é }}\r\n".encode(encoding))
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.config, checkpoint.chat_template) == (config, "{{ é }}\n")


def test_chat_templates_in_order_of_precedence(folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "named"}]
    for name, template, expected in [
        ("tokenizer_config.json", "plain", "plain"),
        ("tokenizer_config.json", named, "named"),
        ("chat_template.json", "json", "json"),
    ]:
        write_json(folder / name, {"chat_template": template})
        assert open_checkpoint(folder).chat_template == expected
    (folder / "chat_template.jinja").write_text("jinja")
    assert open_checkpoint(folder).chat_template == "jinja"


def test_stop_tokens_come_from_every_file(tmp_path):
    folder = write_folder(tmp_path, eos_token_id=1, text_config={"eos_token_id": [2]})
    write_json(folder / "generation_config.json", {"eos_token_id": [3, 4]})
    added = {"5": {"content": "<end>"}, "6": {"content": "<other>"}}
    settings = {"eos_token": {"content": "<end>"}, "added_tokens_decoder": added}
    write_json(folder / "tokenizer_config.json", settings)
    assert open_checkpoint(folder).stop_tokens == {1, 2, 3, 4, 5}


def test_a_token_id_may_be_written_with_a_point(tmp_path):
    assert open_checkpoint(write_folder(tmp_path, eos_token_id=2.0)).stop_tokens == {2}


def test_unusable_sampling_defaults_are_reported_and_left_out(folder, caplog):
    advice = {"temperature": 0.6, "top_k": 20, "top_p": 7, "min_p": None, "repetition_penalty": "1"}
    write_json(folder / "generation_config.json", advice)
    assert open_checkpoint(folder).sampling == {"temperature": 0.6, "top_k": 20}
    assert "top_p of 7" in caplog.text
    assert "repetition_penalty of '1'" in caplog.text


@pytest.mark.parametrize(("do_sample", "temperature"), [(False, 0), (True, 0.6), (None, 0.6)])
def test_a_publisher_may_turn_sampling_off(folder, do_sample, temperature):
    write_json(folder / "generation_config.json", {"do_sample": do_sample, "temperature": 0.6})
    assert open_checkpoint(folder).sampling == {"temperature": temperature}


def test_penalties_and_banned_tokens_are_applied(folder, caplog):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": -0.5}
    bans = {"eos_token_id": 2, "bad_words_ids": [[2], [7], [8, 9]], "suppress_tokens": [5]}
    write_json(folder / "generation_config.json", penalties | bans)
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.sampling, checkpoint.suppressed_tokens) == (penalties, {5, 7})
    assert "several tokens, [[8, 9]]" in caplog.text


def test_unsupported_defaults_are_named_unless_they_change_nothing(folder, caplog):
    neutral = {"num_beams": 1, "typical_p": 1.0, "min_length": 0, "stop_strings": None}
    write_json(folder / "generation_config.json", neutral)
    open_checkpoint(folder)
    assert not caplog.text
    changing = {"num_beams": 4, "typical_p": 0.9, "min_length": 9, "stop_strings": ["x"]}
    write_json(folder / "generation_config.json", changing)
    open_checkpoint(folder)
    assert all(f"unsupported default {name}" in caplog.text for name in changing)
