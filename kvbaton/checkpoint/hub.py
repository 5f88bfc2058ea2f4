"""Downloads from the Hugging Face hub into its cache, and says why when that fails. These functions block."""

import errno
import os
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path

from grpc import StatusCode

from kvbaton.errors import StartupError

_DISK_FULL = errno.ENOSPC, errno.EDQUOT


class HubError(StartupError):
    """A download has failed."""

    def __init__(self, message: str, code: StatusCode = StatusCode.UNAVAILABLE) -> None:
        super().__init__(message)
        self.code = code  # for an admin call


def download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder of the commit, with those of its files that match. The folder's name is the commit."""
    from huggingface_hub import is_offline_mode, snapshot_download

    # Given a commit, the client asks the hub for its list of files even in offline mode, unless told not to.
    offline = is_offline_mode()
    try:
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=offline)
        )
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        problem, code = _not_cached(error) if offline else _diagnose(error, revision)
        raise HubError(f"{name!r} {problem}", code) from None


def published_files(name: str, commit: str) -> list[str] | None:
    """The names of all files of a commit. None in offline mode."""
    from huggingface_hub import HfApi, is_offline_mode

    try:
        return None if is_offline_mode() else HfApi().list_repo_files(name, revision=commit)
    except Exception as error:
        problem, code = _diagnose(error, commit)
        raise HubError(f"{name!r} {problem}", code) from None


def is_snapshot(folder: Path) -> bool:
    """Whether a folder is a commit in the hub's cache, and so holds what its publisher uploaded."""
    return folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")


def _not_cached(error: Exception) -> tuple[str, StatusCode]:
    from huggingface_hub.constants import HF_HUB_CACHE

    problem = f"is not in {HF_HUB_CACHE}, or not all of it, and HF_HUB_OFFLINE is set"
    # Only the error for a partial snapshot has more to tell: which files are missing.
    missing = f": {_first_line(error).partition(' Outgoing')[0]}" if hasattr(error, "snapshot_path") else ""
    return problem + missing, StatusCode.NOT_FOUND


def _diagnose(error: Exception, revision: str | None) -> tuple[str, StatusCode]:
    from huggingface_hub import errors
    from huggingface_hub.constants import HF_HUB_CACHE

    causes = list(_causes(error))
    for cause in causes:
        # The Xet client reports a system error by its text alone.
        if any(os.strerror(number) in str(cause) for number in _DISK_FULL):
            problem = f"does not fit on the disk of {HF_HUB_CACHE}; free some space, or set HF_HOME"
            return problem, StatusCode.RESOURCE_EXHAUSTED
        if isinstance(cause, errors.RevisionNotFoundError):
            return f"has no revision {revision!r}", StatusCode.NOT_FOUND
        if isinstance(cause, errors.GatedRepoError):
            return "is gated: accept its terms on the hub and set HF_TOKEN", StatusCode.PERMISSION_DENIED
        if isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError):
            return "was not found on the hub; a private model needs HF_TOKEN", StatusCode.NOT_FOUND
        if isinstance(cause, errors.HfHubHTTPError):
            return _refusal(cause.response.status_code)
        if isinstance(cause, OSError) and cause.filename:
            problem = f"cannot be written to the cache: {cause.strerror}: {cause.filename}"
            return problem, StatusCode.FAILED_PRECONDITION
    return f"cannot be downloaded from the hub: {_first_line(causes[-1])}", StatusCode.UNAVAILABLE


def _refusal(status: int) -> tuple[str, StatusCode]:
    problem = f"cannot be downloaded: the hub answered {status}"
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        return (
            f"{problem}, its rate limit; try later, or set HF_TOKEN for a higher one",
            StatusCode.UNAVAILABLE,
        )
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return f"{problem}; check HF_TOKEN", StatusCode.PERMISSION_DENIED
    return problem, StatusCode.NOT_FOUND if status == HTTPStatus.NOT_FOUND else StatusCode.UNAVAILABLE


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The client wraps most failures in an error that only says that a file is not in the cache."""
    while error:
        yield error
        error = error.__cause__


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
