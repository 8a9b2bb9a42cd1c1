"""magnitude run"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from magnitude.cli.options import Model, server_key, server_url
from magnitude.cli.prompt import check, piped, with_piped
from magnitude.errors import OptionError
from magnitude.loader.options import FLAGS, EngineOptions

if TYPE_CHECKING:
    from magnitude.cli.dialogue import Answerer, Asked
    from magnitude.engine.images import EncodedImage


def run(
    model: Model,
    options: EngineOptions,
    prompt: Annotated[
        str | None,
        Argument(metavar="PROMPT", help="It follows any piped text. With neither: a chat."),
    ] = None,
    image: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="An image to show with the first prompt."),
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", min=1, help="The longest answer, in tokens.")
    ] = None,
    temperature: Annotated[
        float | None, Option(metavar="T", help="0 is greedy. Default: the publisher's.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    thinking: Annotated[
        bool | None,
        Option(
            "--thinking/--no-thinking",
            help="Reason first. Default: as the model's template has it.",
        ),
    ] = None,
) -> None:
    """Answer one prompt, or chat.

    A running server answers if it has this very model, unless an engine option is given. Otherwise
    the model is loaded here.

    Piped text goes before PROMPT, or is the whole prompt: up to 8 MiB of UTF-8, or of UTF-16 with a
    byte order mark, with Windows line ends read as plain ones. Beside a PROMPT, a pipe that stays
    silent for 5 s is skipped with a notice, though on Linux a shell's pipeline is always waited
    for; </dev/null skips the wait.

    In a chat, /help lists the commands, /clear forgets the conversation, and /bye or Ctrl-D leaves.
    Ctrl-C stops an answer and forgets that turn. A paste is one message, as is text between triple
    quotes.

    The answer streams to standard output, and reasoning to standard error. Control characters are
    shown as escapes, carriage returns are dropped, and what the output's encoding lacks becomes ?.
    Sampling defaults to the publisher's. A model with no chat template continues the prompt as raw
    text, with a notice.
    """
    from magnitude.cli.chat import chat
    from magnitude.cli.dialogue import Asked, Dialogue
    from magnitude.engine.request import SamplingParams

    # Find what is wrong with the command before spending time on the model.
    SamplingParams(temperature=temperature or 0.0, seed=seed)
    if not (sys.stdin and sys.stdin.isatty()):
        prompt = piped() if prompt is None else with_piped(prompt)
    if prompt is not None and not prompt.strip():
        raise OptionError("the prompt is empty")
    check(prompt or "")
    check(system or "", "--system")
    images = [(str(path), _read_image(path)) for path in image or ()]

    with _answerer(model, options, Asked(max_tokens, temperature, seed, thinking)) as answerer:
        dialogue = Dialogue(answerer, system)
        if prompt is None:
            chat(dialogue, images)
        else:
            dialogue.answer(prompt, images)


@contextmanager
def _answerer(model: str, options: EngineOptions, asked: "Asked") -> Iterator["Answerer"]:
    from magnitude.cli.served_answers import served_answers
    from magnitude.connect.background.on_demand import holding
    from magnitude.connect.local_server import LocalServer, as_served
    from magnitude.loader.settings import read_settings

    settings = read_settings()
    if options.typed.isdisjoint(FLAGS):
        server = LocalServer(server_url(None), server_key(None))
        name = model if settings.find(model) else as_served(model)
        with holding(server.url):
            if served := served_answers(server, name, asked):
                yield served
                return

    from magnitude.cli.loaded_answers import LoadedAnswers
    from magnitude.engine.core import EngineCore
    from magnitude.loader.load import load_model

    checkpoint, options, reasoning_budget = settings.resolve(model, options)
    with EngineCore(load_model(checkpoint, options)) as core:
        yield LoadedAnswers(core, asked, reasoning_budget)


def _read_image(path: Path) -> "EncodedImage":
    from magnitude.engine.images import MAX_FILE_BYTES, EncodedImage, UnreadableImage

    try:
        with path.open("rb") as file:
            (image := EncodedImage(file.read(MAX_FILE_BYTES + 1))).size()
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    except UnreadableImage as error:
        raise OptionError(f"{path} {error}") from None
    return image
