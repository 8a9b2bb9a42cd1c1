"""Llama and the families that share its layers: Mistral, SmolLM2 and SmolLM3."""

from collections.abc import Callable

from attrs import evolve

from magnitude.api import Architecture, hookimpl

from .model import build


@hookimpl
def register_architectures(register: Callable[[Architecture], None]) -> None:
    llama = Architecture(
        name="llama",
        families=("llama", "mistral", "ministral"),
        build=build,
        stop_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>"),
        # Old checkpoints saved RoPE's frequencies.
        ignored_tensors=("*.rotary_emb.inv_freq",),
    )
    register(llama)
    # The harm is to short texts that the model knows well, which the check on first use misses.
    register(evolve(llama, name="smollm3", families=("smollm3",), sensitive_values=True))
