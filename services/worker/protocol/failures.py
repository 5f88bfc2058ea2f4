"""Describes an error that belongs to one request. Its message may quote the request, so it is left out."""

import logging
import traceback

log = logging.getLogger(__name__)


def log_failure(what: str, error: BaseException) -> str:
    """Returns a few words that any log or span may hold."""
    problem = f"{what} raised {type(error).__name__}"
    log.error("%s\n%s", problem, "".join(traceback.format_tb(error.__traceback__)).rstrip())
    return problem
