"""Downloading the files of one model from the Hugging Face hub."""

import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from magnitude.checkpoint import layout
from magnitude.checkpoint.files import DataFile
from magnitude.checkpoint.hub_cache import cache_root, cached_entry, lacks_settings, repo_folder
from magnitude.checkpoint.hub_choice import choose
from magnitude.checkpoint.hub_file import HubFile, fetch_range
from magnitude.checkpoint.safetensors import weight_names
from magnitude.errors import CheckpointError
from magnitude.report import notice, size_text

_LISTING_SECONDS = 30
_CONNECTIONS = 8
_DISK_ERRORS = (errno.ENOSPC, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def fetch(repo: str, quant: str | None) -> Path:
    """The local file to open for a repository, downloading whatever the cache lacks."""
    entry = cached_entry(repo, quant)
    if entry is None:
        entry = _download_model(repo, quant)
    elif lacks_settings(entry):
        try:
            entry = _download_model(repo, quant)
        except CheckpointError as error:
            _notice_incomplete(repo, error)
    if quant is None and entry.suffix.lower() == ".gguf":
        notice(f"Using {entry.name}; {repo}:QUANT chooses another")
    return entry


def peek(repo: str, quant: str | None) -> tuple[Path, Mapping[Path, DataFile]]:
    """Like `fetch`, but weights that the cache lacks stay on the hub, and come back as files."""
    cached = cached_entry(repo, quant)
    if cached and not lacks_settings(cached):
        return cached, {}
    try:
        remote = _Repository(repo, pinned=True)
        entry, weights = _download_settings(remote, quant)
    except CheckpointError as error:
        if cached is None:
            raise
        _notice_incomplete(repo, error)
        return cached, {}
    absent = [name for name in weights if not os.path.exists(remote.snapshot / name)]
    with ThreadPoolExecutor(_CONNECTIONS) as pool:  # a model may have hundreds of shards
        return entry, {file.path: file for file in pool.map(remote.file, absent)}


def _notice_incomplete(repo: str, error: CheckpointError) -> None:
    notice(f"Using the cached copy of {repo}, which may lack tokenizer files: {error}")


def _download_model(repo: str, quant: str | None) -> Path:
    remote = _Repository(repo)
    entry, weights = _download_settings(remote, quant)
    remote.download_weights(weights)
    return entry


def _download_settings(remote: "_Repository", quant: str | None) -> tuple[Path, list[str]]:
    """The file to open, and the names of the weights."""
    repo, names = remote.repo, remote.sizes
    models = layout.gguf_models(names)
    wants_gguf = models and (quant or layout.CONFIG not in names)
    entry = None if wants_gguf else layout.safetensors_entry(names, repo)
    if entry is None:
        if not models:
            raise layout.no_model(names, repo)
        entry = choose(repo, models, quant)
        return remote.snapshot / entry, remote.checked(layout.shard_names(entry))
    if quant:
        raise CheckpointError(
            f"{repo} has no GGUF files for :{quant} to choose from. "
            "Leave that out; --quantize converts the weights as they load."
        )
    if layout.CONFIG not in names:
        raise CheckpointError(f"{repo} has no {layout.CONFIG}, which safetensors weights need")
    # Settings come first, so that whole weights in the cache mean a whole model.
    settings = [*layout.SETTINGS, layout.INDEX, *layout.UNREAD_WEIGHTS]
    if "tokenizer.json" not in names:
        settings += layout.OTHER_TOKENIZERS  # so that loading can say what is wrong
    remote.download([name for name in settings if name in names])
    return remote.snapshot / entry, remote.checked(weight_names(remote.snapshot / entry))


class _Repository:
    """The newest revision of a repository."""

    def __init__(self, repo: str, pinned: bool = False) -> None:
        """With `pinned`, downloads leave the cache's record of the newest revision as it is."""
        from huggingface_hub import HfApi

        with _hub_errors(repo):
            info = HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_SECONDS)
        self.repo = repo
        self._revision = info.sha if pinned else None
        self.snapshot = repo_folder(repo) / "snapshots" / str(info.sha)
        self.sizes = {
            file.rfilename: file.size or 0
            for file in info.siblings or ()
            if layout.stays_inside(file.rfilename)
        }

    def checked(self, shards: list[str]) -> list[str]:
        if absent := [name for name in shards if name not in self.sizes]:
            raise CheckpointError(f"{self.repo} lacks some shards: {layout.listing(absent, 3)}")
        return shards

    def file(self, name: str) -> DataFile:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.repo, name, revision=self._revision)

        def fetch(start: int, stop: int) -> bytes:
            with _hub_errors(self.repo):
                return fetch_range(url, start, stop)

        with _hub_errors(self.repo):  # some mirrors list no sizes
            size = self.sizes[name] or get_hf_file_metadata(url).size or 0
        file = HubFile(self.snapshot / name, size, 0, 0, fetch)
        file.refuse_impostor()  # which fetches the start of its header
        return file

    def download_weights(self, names: Sequence[str]) -> None:
        needed = sum(self.sizes[n] for n in names if not os.path.exists(self.snapshot / n))
        if needed:
            notice(f"Downloading {self.repo} ({size_text(needed)}) to {cache_root()}")
        self.download(names)

    def download(self, names: Sequence[str]) -> None:
        from huggingface_hub import hf_hub_download

        for name in names:
            # Asking for the branch, not the commit, is what records the branch in the cache.
            with _hub_errors(self.repo):
                path = hf_hub_download(
                    self.repo, name, revision=self._revision, cache_dir=cache_root()
                )
            if not os.path.exists(self.snapshot / name):
                raise CheckpointError(
                    f"{self.repo} changed during the download, which gave {path}. Try again."
                )


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except CheckpointError:
        raise
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{repo} is neither a local path nor a repository on the hub. Check the spelling; "
            "for a private repository, run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise CheckpointError(
            f"{repo} is not a local path or wholly in the cache, and HF_HUB_OFFLINE is set"
        ) from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = "Check its name and HF_TOKEN." if status in (401, 403, 404) else "Try again later."
        raise CheckpointError(f"the hub answered HTTP {status} for {repo}. {advice}") from error
    except Exception as error:  # the client's transports share no base class
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise CheckpointError(
                f"cannot store {repo} in {cache_root()}: {error.strerror}. "
                "HF_HOME chooses another folder."
            ) from error
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{repo} is not a local path or wholly in the cache, and downloading it failed: "
            f"{reason}. Check the connection and try again."
        ) from error
