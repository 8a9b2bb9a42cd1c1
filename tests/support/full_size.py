"""The graphs of published models, built from their configs without any weights."""

import json

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.shapes import model_config
from magnitude.api import Checkpoint, Recurrent, Window
from magnitude.checkpoint.base import StoredTensor
from magnitude.checkpoint.weights import WeightLoader
from magnitude.interfaces.registry import installed
from magnitude.loader import selection


def build_graph(checkpoint, quantize="none"):
    registry = installed()
    checkpoint = selection.adapted(registry, checkpoint)
    architecture = selection.architecture(registry, checkpoint)
    weights = WeightLoader(checkpoint, registry.formats, selection.recipe(registry, quantize))
    graph = architecture.build(checkpoint, weights)
    weights.check_all_taken(architecture.ignored_tensors)
    weights.encode(threads=1)
    return graph


def meta_shapes(settings):
    """Each tensor's shape and type, under the name that transformers would save it by."""
    settings = {key: value for key, value in settings.items() if key != "quantization_config"}
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    model_class = getattr(transformers, settings["architectures"][0])
    with torch.device("meta"):
        model = model_class._from_config(config)
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    return {
        name: (tuple(tensor.shape), "BF16" if tensor.is_floating_point() else "I64")
        for name, tensor in revert_weight_conversion(model, tensors).items()
    }


def full_size_graph(name, tensors=None, config=None):
    return build_graph(full_size_checkpoint(name, tensors, config))


def full_size_checkpoint(name, tensors=None, config=None):
    """`name` is in benchmarks/shapes.py. `tensors` maps {name: (shape, type)} to its replacement,
    where real checkpoints differ from what transformers saves; `config` does so for settings."""
    settings = (config or dict)(model_config(name))

    def unreadable(start, stop):
        raise AssertionError("building a graph must not read weights")

    return Checkpoint(
        name=name,
        container="safetensors",
        family=settings["model_type"],
        config=settings,
        tensors={
            key: StoredTensor(key, shape, kind, unreadable)
            for key, (shape, kind) in (tensors or dict)(meta_shapes(settings)).items()
        },
        files=(),
        fingerprint=name,
        load_tokenizer=lambda: None,
        chat_template=None,
        stop_tokens=frozenset(),
        sampling={},
    )


def state_bytes(graph):
    """(bytes a token, bytes a sequence): 16-bit caches, full windows, 32-bit recurrences."""
    token = sequence = 0
    for retention, states in graph.state_groups.items():
        if isinstance(retention, Recurrent):
            sequence += sum(4 * state.size for state in states)
        elif isinstance(retention, Window):
            sequence += sum(2 * state.entry_values for state in states) * retention.tokens
        else:
            token += sum(2 * state.entry_values for state in states) / retention.every
    return token, sequence
