"""Downloads a model ahead of its first use, with its drafter."""

import os
from pathlib import Path

from attrs import evolve

from magnitude.catalog.lookup import Listed
from magnitude.catalog.resolve import find_remote
from magnitude.checkpoint import layout
from magnitude.checkpoint.base import Checkpoint
from magnitude.checkpoint.hub.cache import blob_of, cached_entry, lacks_settings, repo_folder
from magnitude.checkpoint.hub.download import Download, check_space
from magnitude.checkpoint.hub.record import Record
from magnitude.checkpoint.hub.transfer import is_intact
from magnitude.checkpoint.opening import HubModel, open_hub
from magnitude.checkpoint.safetensors.reader import weight_names
from magnitude.errors import CheckpointError
from magnitude.interfaces.drafter import TextDrafter
from magnitude.interfaces.registry import installed
from magnitude.utils.log import notice, progress


def pull(model: str, draft: str = "auto", skip_drafter: bool = False) -> Checkpoint:
    """`draft` is the engine option. A catalog's drafter that cannot be had is only reported, and
    `skip_drafter` leaves it out."""
    if os.path.lexists(os.path.expanduser(model)):
        raise CheckpointError(f"{model} is already on this computer; `magnitude tune` tunes it")
    found = find_remote(model)
    wanted = [_files(found)]
    if _is_remote(draft):
        wanted.append(_files(find_remote(draft)))
    downloads = {files: _prepare(files) for files in wanted}
    assigned = None
    if isinstance(found, Listed) and found.entry.drafter and draft == "auto" and not skip_drafter:
        assigned = found.entry.drafter.on_hub
    missing = skip_drafter

    def skip(files: HubModel, error: CheckpointError) -> None:
        nonlocal missing
        if files != assigned:
            raise error
        missing = True
        notice(f"Going without the drafter {files.repo}: {error}")

    if assigned:
        try:
            downloads[assigned] = _prepare(assigned)
        except CheckpointError as error:
            skip(assigned, error)
    pending = {files: download for files, download in downloads.items() if download}
    what = f"{model} and its drafter (--draft none leaves that out)" if len(pending) > 1 else model
    check_space(what, sum(download.remaining for download in pending.values()))
    for files, download in pending.items():
        try:
            _verify(files.repo, download.run(), only_foreign=True)
        except CheckpointError as error:
            skip(files, error)
    opened = found.open() if isinstance(found, Listed) else open_hub(found, model)
    return evolve(opened, open_drafter=None) if missing else opened


def _files(found: HubModel | Listed) -> HubModel:
    return found.variant().on_hub if isinstance(found, Listed) else found


def _is_remote(draft: str) -> bool:
    texts = (d.name for d in installed().drafters if isinstance(d, TextDrafter))
    return draft not in ("auto", "none", *texts) and not os.path.lexists(os.path.expanduser(draft))


def _prepare(files: HubModel) -> Download | None:
    """None if the cache holds all of it, undamaged."""
    entry = cached_entry(*files)
    if entry and _verify(files.repo, entry) and not lacks_settings(entry):
        return None
    return Download(*files)


def _verify(repo: str, entry: Path, only_foreign: bool = False) -> bool:
    """False if a damaged file was deleted. What Magnitude fetches is verified as it arrives."""
    record = Record(repo_folder(repo))
    if entry.suffix.lower() == ".gguf":
        names = layout.shard_names(entry.name)
    else:
        names = [*layout.SETTINGS, layout.INDEX, *weight_names(entry)]
    blobs = {
        path: blob
        for path in (entry.parent / name for name in names)
        if (blob := blob_of(path)) and blob.exists() and not (only_foreign and record.owns(blob))
    }
    if not blobs:
        return True
    intact = True
    with progress(f"Verifying {repo}", sum(b.stat().st_size for b in blobs.values())) as advance:
        for path, blob in blobs.items():
            if is_intact(blob, blob.name, advance):
                continue
            if not record.owns(blob):
                raise CheckpointError(
                    f"{path} does not match the hub's checksum. Another program wrote it, so it "
                    f"is left alone: delete {blob}, and pull again."
                )
            notice(f"{path.name} is damaged, and will be downloaded again.")
            record.delete(path)
            record.delete(blob)
            if path.relative_to(entry.parent).as_posix() in layout.SETTINGS:
                record.unsettle(entry.parent.name)
            intact = False
    return intact
