"""Downloading the files of one model from the Hugging Face hub."""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from magnitude.checkpoint import layout
from magnitude.checkpoint.hub_cache import cache_root, cached_entry, lacks_settings, repo_folder
from magnitude.checkpoint.hub_choice import choose
from magnitude.checkpoint.safetensors import weight_names
from magnitude.errors import CheckpointError
from magnitude.report import notice, size_text

_LISTING_SECONDS = 30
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
            notice(f"Using the cached copy of {repo}, which may lack tokenizer files: {error}")
    if quant is None and entry.suffix.lower() == ".gguf":
        notice(f"Using {entry.name}; {repo}:QUANT chooses another")
    return entry


def _download_model(repo: str, quant: str | None) -> Path:
    remote = _Repository(repo)
    names = remote.sizes
    models = layout.gguf_models(names)
    wants_gguf = models and (quant or layout.CONFIG not in names)
    entry = None if wants_gguf else layout.safetensors_entry(names, repo)
    if entry is None:
        if not models:
            raise layout.no_model(names, repo)
        entry = choose(repo, models, quant)
        remote.download_weights(layout.shard_names(entry))
        return remote.snapshot / entry
    if quant:
        raise CheckpointError(
            f"{repo} has no GGUF files for :{quant} to choose from. "
            "Leave that out; --quantize converts the weights as they load."
        )
    if layout.CONFIG not in names:
        raise CheckpointError(f"{repo} has no {layout.CONFIG}, which safetensors weights need")
    # Settings come first, so that whole weights in the cache mean a whole model.
    settings = [*layout.SETTINGS, layout.INDEX]
    if "tokenizer.json" not in names:
        settings += layout.OTHER_TOKENIZERS  # so that loading can say what is wrong
    remote.download([name for name in settings if name in names])
    remote.download_weights(weight_names(remote.snapshot / entry))
    return remote.snapshot / entry


class _Repository:
    """The newest revision of a repository."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi

        with _hub_errors(repo):
            info = HfApi().model_info(repo, files_metadata=True, timeout=_LISTING_SECONDS)
        self.repo = repo
        self.snapshot = repo_folder(repo) / "snapshots" / str(info.sha)
        self.sizes = {
            file.rfilename: file.size or 0
            for file in info.siblings or ()
            if layout.stays_inside(file.rfilename)
        }

    def download_weights(self, names: Sequence[str]) -> None:
        if absent := [name for name in names if name not in self.sizes]:
            raise CheckpointError(f"{self.repo} lacks some shards: {layout.listing(absent, 3)}")
        needed = sum(self.sizes[n] for n in names if not os.path.exists(self.snapshot / n))
        if needed:
            notice(f"Downloading {self.repo} ({size_text(needed)}) to {cache_root()}")
        self.download(names)

    def download(self, names: Sequence[str]) -> None:
        from huggingface_hub import hf_hub_download

        for name in names:
            # Asking for the branch, not the commit, is what records the branch in the cache.
            with _hub_errors(self.repo):
                path = hf_hub_download(self.repo, name, cache_dir=cache_root())
            if not os.path.exists(self.snapshot / name):
                raise CheckpointError(
                    f"{self.repo} changed during the download, which gave {path}. Try again."
                )


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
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
