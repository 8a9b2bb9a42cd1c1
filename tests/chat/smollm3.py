"""SmolLM3-3B's published template and tokenizer, without its weights."""

import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from magnitude.catalog.resolve import open_checkpoint
from magnitude.chat.chat_format import ChatFormat
from magnitude.chat.model_info import unloaded

REPO = "HuggingFaceTB/SmolLM3-3B"
FILES = ("chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


@cache
def _scratch():
    return TemporaryDirectory()


@cache
def smollm3_folder():
    import numpy as np
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import save_file

    folder, config = Path(_scratch().name), Path(hf_hub_download(REPO, "config.json"))
    shutil.copy(config, folder)
    for name in FILES:
        shutil.copy(hf_hub_download(REPO, name, revision=config.parent.name), folder)
    save_file({"model.norm.weight": np.ones(2048, np.float32)}, folder / "model.safetensors")
    return folder


@cache
def their_smollm3():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(smollm3_folder())


@cache
def chat_of_smollm3():
    return ChatFormat(unloaded(open_checkpoint(smollm3_folder()), None))
