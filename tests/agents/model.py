"""A tiny random Qwen hybrid with a long context and Qwen3.6's template."""

import json
from functools import cache

from tokenizers import AddedToken, Tokenizer

from tests.chat.templates import source_of
from tests.support.resources import hub_folder

CONTEXT = 131_072
VOCABULARY = 49_216
MARKUP = [f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response") for end in ("", "/")]


@cache
def tokenizer():
    """A real vocabulary, so that prompts have a realistic number of tokens, with Qwen's markup."""
    result = Tokenizer.from_file(str(hub_folder() / "tokenizer.json"))
    result.add_tokens([AddedToken(tag, normalized=False) for tag in MARKUP])
    return result


def write_model(folder):
    import transformers

    from tests.architectures.qwen_models import HYBRID, TIED
    from tests.support.parity import tiny_model

    template = source_of("Qwen3.6")
    # Few heads, since agents' prompts run to tens of thousands of tokens.
    narrow = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_value_heads": 2}
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}
    tiny_model(
        transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID | TIED | narrow | sizes), folder
    )
    tokenizer().save(str(folder / "tokenizer.json"))
    settings = {"chat_template": template, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
