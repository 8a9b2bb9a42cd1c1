"""Random prediction heads for the tiny Qwens and latent DeepSeeks, from transformers' MtpModel."""

import re
from copy import copy, deepcopy
from unittest import mock

import torch
from transformers.modeling_layers import MtpModel

from tests.drafters.expectations import chained
from tests.support.parity import randomize

OWN_PARTS = ("enorm", "hnorm", "eh_proj", "post_norm")


def random_head(tiny, layer, own_names, **settings):
    """The head's tensors and its expected drafts. `own_names` are for `OWN_PARTS`."""
    target = copy(tiny.model)
    target.config = deepcopy(target.config)
    target.config.get_text_config().update({"num_mtp_layers": 1, **settings})
    decoder = tiny.model.get_decoder()
    attending = torch.nn.ModuleList(each for each in decoder.layers if hasattr(each, "self_attn"))
    with mock.patch.object(decoder, "layers", attending):  # it copies the last layer's kind of norm
        head = MtpModel(target, 1)
    head.config._attn_implementation = "eager"
    torch.manual_seed(1)
    randomize(head.float().eval().layers)
    # Logits of a tied table reach 50, where rounding inputs to 16 bits moves a confidence by 0.02.
    gain, offset = head.layers[0].post_norm.weight.data, float("qwen" in target.config.model_type)
    gain.copy_((gain + offset) / 8 - offset)
    with torch.no_grad():
        hidden = decoder(input_ids=torch.tensor([tiny.tokens]), use_cache=False)[0]

    def predict(tokens, states):
        positions = torch.arange(1, 1 + tokens.shape[1])[None]
        states = head.forward_layer(0, states, positions, None, input_ids=tokens)
        return states, head.shared_head(states)[0, -1]

    names = dict(zip(OWN_PARTS, own_names, strict=True))
    tensors = {}
    for name, tensor in head.layers[0].state_dict().items():
        part, rest = name.split(".", 1)
        tensors[f"{names.get(part, layer)}.{rest}"] = tensor
    return _numbered_experts(tensors), chained(predict, hidden, tiny.tokens)


def _numbered_experts(tensors):
    result = {}
    for name, tensor in tensors.items():
        if not (found := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            result[name] = tensor
            continue
        parts = found[2].split("_")
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                result[f"{found[1]}.{index}.{part}_proj.weight"] = matrix
    return result
