"""Errors whose message is all a user needs: the command line prints them without a traceback."""

from collections.abc import Iterable

# The exit statuses of commands and of the job.
DONE, FAILED, BAD_USAGE, INPUT_SET_ASIDE = range(4)


class LakehouseError(Exception):
    """The base of every error that this package raises on purpose."""


class ConfigError(LakehouseError):
    """The configuration or the command's arguments are wrong."""


class ForeignTableError(LakehouseError):
    """The catalog names files that are not this project's to change, as after a copy or a move."""


class OutdatedError(LakehouseError):
    """A table is in an older storage format, which only a sync upgrades."""


class ConflictError(LakehouseError):
    """Another writer got there first. Nothing was committed, so the work can be planned again."""


class RetriesExhaustedError(LakehouseError):
    """Every attempt met a conflict. The work is still pending."""


class SourceUnavailableError(LakehouseError):
    """A live source did not answer, or the connection dropped. Trying again may help."""


class UnreadableFileError(LakehouseError):
    """A landed file cannot be taken as it is, so it is held whole."""


class FileMovedError(LakehouseError):
    """A landed file went or changed after it was listed. The next sync sees it as it is then."""


class AuditError(LakehouseError):
    """A batch broke a rule and was not published."""


def failure_status(errors: Iterable[Exception]) -> int:
    """Return the exit status of work that has failed, with these errors or by a check."""
    return BAD_USAGE if any(isinstance(error, ConfigError) for error in errors) else FAILED
