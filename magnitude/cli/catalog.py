"""magnitude catalog add, magnitude catalog check"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from magnitude.cli.options import AsJson
from magnitude.cli.terminal import write, write_json
from magnitude.errors import OptionError
from magnitude.utils.log import notice

if TYPE_CHECKING:
    from magnitude.checkpoint.open import HubModel

catalog = Typer(
    help="Write and check catalogs, which give models short ids.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@catalog.command()
def add(
    repo: Annotated[str, Argument(metavar="REPO", help="A hub repository: owner/name[:quant].")],
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="Default: from the repository's name.")
    ] = None,
    draft: Annotated[str | None, Option(metavar="REPO", help="A drafter to assign.")] = None,
    save: Annotated[
        bool, Option("--save", help="Put it among your own catalogs instead of printing it.")
    ] = False,
) -> None:
    """Draft an entry from the hub's metadata and file headers, without downloading weights."""
    from magnitude.catalog.entry import NAME, NAME_RULE
    from magnitude.catalog.file import catalog_text
    from magnitude.catalog.lookup import Catalog, user_folder
    from magnitude.loader.catalog_entry import as_name, describe

    model, drafter = _repository(repo), _repository(draft) if draft else None
    id = id or as_name(model.repo.partition("/")[2]).removesuffix("-gguf")
    if not NAME.fullmatch(id):
        raise OptionError(f"an id is {NAME_RULE}, not {id!r}")
    path = user_folder() / f"{id}.yaml"
    if save and (path.exists() or id in Catalog().entries):
        raise OptionError(f"a catalog already has {id}; --id chooses another")
    text = catalog_text({id: describe(model, drafter)})
    if not save:
        write(text)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    notice(f"Wrote {path}. Try it: magnitude run {id}")


@catalog.command()
def check(
    files: Annotated[
        list[Path] | None, Argument(metavar="[FILE]...", help="Default: every catalog in use.")
    ] = None,
    online: Annotated[
        bool, Option("--online", help="Also compare file names and sizes with the hub.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the line and cause of each mistake in catalog files."""
    from magnitude.catalog.file import read_catalog
    from magnitude.catalog.lookup import catalog_paths
    from magnitude.catalog.online_check import online_mistakes

    reports = []
    for file in map(read_catalog, files or catalog_paths()):
        mistakes = [*file.mistakes, *(online_mistakes(file) if online else ())]
        mistakes.sort(key=lambda mistake: mistake.line)
        valid = [id for id, entry in file.entries.items() if entry]
        found = [{"line": m.line, "keys": m.place, "cause": m.cause} for m in mistakes]
        reports.append({"file": str(file.path), "models": valid, "mistakes": found})
        if not as_json:
            count = f"{len(valid)} model{'' if len(valid) == 1 else 's'}"
            lines = [*map(file.describe, mistakes)] or [f"{file.path}: {count}, no mistakes"]
            write("".join(f"{line}\n" for line in lines))
    if as_json:
        write_json(reports)
    if any(report["mistakes"] for report in reports):
        raise Exit(1)


def _repository(text: str) -> "HubModel":
    from magnitude.checkpoint.open import hub_model

    if model := hub_model(text):
        return model
    raise OptionError(f"name a hub repository as owner/name[:quant], not {text!r}")
