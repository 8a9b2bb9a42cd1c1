"""A folder of safetensors weights and JSON settings as a checkpoint."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from magnitude.checkpoint.base import Checkpoint, StoredTensor
from magnitude.checkpoint.defaults import sampling_defaults, token_ids
from magnitude.checkpoint.files import (
    DataFile,
    add_tensors,
    fingerprint,
    quoted,
    read_json,
    read_optional_json,
    read_text,
)
from magnitude.checkpoint.layout import CONFIG, shard_names, stays_inside
from magnitude.checkpoint.safetensors_header import read_extents
from magnitude.errors import CheckpointError

if TYPE_CHECKING:
    from magnitude.checkpoint.tokenizer import Tokenizer


def open_safetensors(entry: Path, name: str, remote: Mapping[Path, DataFile]) -> Checkpoint:
    """`entry` is the index, or one file of the weights. `remote` stands in for absent ones."""
    folder = entry.absolute().parent
    if not os.path.lexists(folder / CONFIG):
        raise CheckpointError(f"{folder} has no {CONFIG}, which safetensors weights need")
    config = read_json(folder / CONFIG)
    family = config.get("model_type", config.get("speculators_model_type"))
    if not isinstance(family, str) or not family.isprintable():
        raise CheckpointError(f"{folder / CONFIG}: model_type is missing or is not a name")

    paths = [folder / shard for shard in weight_names(entry)]
    files = [remote.get(path) or _weight_file(path) for path in paths]
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        add_tensors(tensors, file, read_extents(file))
    for tensor, shard in _read_index(entry).items():
        if tensor not in tensors:
            raise CheckpointError(
                f"{entry} lists tensor {quoted(tensor)}, which {shard} does not hold: "
                "the files come from different models or revisions"
            )

    generation_path = folder / "generation_config.json"
    generation = read_optional_json(generation_path)
    stops = token_ids(generation, "eos_token_id", generation_path)
    for settings in (config, config.get("text_config")):
        if isinstance(settings, dict):
            stops += token_ids(settings, "eos_token_id", folder / CONFIG)
    tokenizer_config = read_optional_json(folder / "tokenizer_config.json")
    return Checkpoint(
        name=name,
        container="safetensors",
        family=family,
        config=config,
        tensors=tensors,
        files=tuple(file.path for file in files),
        fingerprint=fingerprint(files),
        load_tokenizer=lambda: _load_tokenizer(folder),
        chat_template=_chat_template(folder, tokenizer_config),
        stop_tokens=frozenset(stops + _declared_eos(tokenizer_config)),
        sampling=sampling_defaults(generation, generation_path),
        suppressed_tokens=frozenset(token_ids(generation, "suppress_tokens", generation_path)),
    )


def weight_names(entry: Path) -> list[str]:
    """The files that hold the weights, relative to the folder of `entry`."""
    return sorted(set(_read_index(entry).values())) or shard_names(entry.name)


def _read_index(entry: Path) -> dict[str, str]:
    if entry.suffix != ".json":
        return {}
    shards = read_json(entry).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{entry} is damaged: it has no weight_map")
    for shard in {s if isinstance(s, str) else quoted(s) for s in shards.values()}:
        if not stays_inside(shard) or not shard.endswith(".safetensors"):
            raise CheckpointError(
                f"{entry} names {quoted(shard)}, which is not a safetensors file in its folder"
            )
    return shards


def _weight_file(path: Path) -> DataFile:
    if not os.path.exists(path):
        raise CheckpointError(f"a file of the model's weights is missing: {path}")
    return DataFile.at(path)


def _chat_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    if os.path.lexists(source := folder / "chat_template.jinja"):
        return read_text(source).replace("\r\n", "\n")
    source = folder / "chat_template.json"
    template = read_optional_json(source).get("chat_template")
    if template is None:
        source, template = folder / "tokenizer_config.json", tokenizer_config.get("chat_template")
    if isinstance(template, list) and all(isinstance(item, dict) for item in template):
        template = {str(item.get("name")): item.get("template") for item in template}
    if isinstance(template, dict) and template:
        if "default" not in template and len(template) > 1:
            raise CheckpointError(
                f"{source} has the chat templates {quoted(list(template))}, but none named default"
            )
        template = template.get("default", next(iter(template.values())))
    if template and not isinstance(template, str):
        raise CheckpointError(f"{source}: chat_template must be text, not {quoted(template)}")
    return template or None


def _declared_eos(tokenizer_config: dict[str, Any]) -> list[int]:
    """Chat models often name their end of turn here and nowhere else."""
    eos, added = tokenizer_config.get("eos_token"), tokenizer_config.get("added_tokens_decoder")
    spelling = eos.get("content") if isinstance(eos, dict) else eos
    if not spelling or not isinstance(added, dict):
        return []
    return [
        int(token)
        for token, entry in added.items()
        if token.isdecimal() and len(token) < 10
        if isinstance(entry, dict) and entry.get("content") == spelling
    ]


def _load_tokenizer(folder: Path) -> "Tokenizer | None":
    from magnitude.checkpoint.json_tokenizer import read_tokenizer

    return read_tokenizer(folder)
