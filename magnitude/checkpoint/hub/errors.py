"""What went wrong with the hub, and what to do about it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from magnitude.checkpoint.hub.cache import cache_root
from magnitude.errors import CheckpointError

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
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
