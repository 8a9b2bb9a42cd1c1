"""`--chat-template`: a user's own template, in place of a checkpoint's."""

import json
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from attrs import evolve

from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.chat_templates import read_source
from magnitude.checkpoint.files import DataFile
from magnitude.checkpoint.gguf import reader
from magnitude.errors import CheckpointError, OptionError, RequestError

MAX_TEMPLATE_BYTES = 2**20


def read_template(name: str | None) -> str | None:
    """The text of the file that the option names, once it is known to be a chat template."""
    if name is None:
        return None
    path = Path(os.path.expanduser(name))
    try:
        if not (size := DataFile.at(path).size):
            raise CheckpointError(f"{path} is empty")
        if size > MAX_TEMPLATE_BYTES:
            raise CheckpointError(f"{path} is larger than {MAX_TEMPLATE_BYTES >> 20} MiB")
        template = read_source(path)
        if path.suffix.lower() == ".json":
            raise CheckpointError(f"{path} is JSON: save its chat_template as a file of its own")
        _check_syntax(template, path)
        _check_use(template, path)
    except CheckpointError as error:
        raise OptionError(f"--chat-template takes a Jinja file, but {error}") from error
    return template


def with_template(checkpoint: Checkpoint, template: str | None) -> Checkpoint:
    """The checkpoint with `template` for every request, with tools or without."""
    if template is None:
        return checkpoint
    load_tokenizer = checkpoint.load_tokenizer
    if checkpoint.container == "gguf":  # The template may write tags that the file left unmarked.
        written = f"{checkpoint.chat_template or ''}{checkpoint.tool_template or ''}{template}"
        load_tokenizer = partial(
            reader.load_tokenizer, checkpoint.config, checkpoint.files[0], written
        )
    return evolve(
        checkpoint, chat_template=template, tool_template=None, load_tokenizer=load_tokenizer
    )


def _check_use(template: str, path: Path) -> None:
    from magnitude.chat.template.dialect import ASK, USER, Dialect
    from magnitude.chat.template.sandbox import ChatTemplate

    with suppress(ValueError):
        if isinstance(json.loads(template), str):
            raise CheckpointError(
                f"{path} is a JSON string: save it without its quotes and escapes"
            )
    named = {"bos_token": "", "eos_token": ""}
    text = Dialect(ChatTemplate(template), named).attempt([ASK])
    if text and USER not in text:
        raise CheckpointError(f"{path} never writes the `content` of `messages`")


def _check_syntax(template: str, path: Path) -> None:
    from magnitude.chat.template.sandbox import ChatTemplate

    # The refusal at the start lets the whole template be compiled, and none of it be run.
    try:
        with suppress(RequestError):
            ChatTemplate("{{ raise_exception('') }}" + template).render()
    except CheckpointError as error:
        raise CheckpointError(f"with {path} {error}") from error
