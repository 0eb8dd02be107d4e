"""Tell Spark's errors apart. Over Spark Connect only their text is dependable, so the text decides."""

import re

CONFLICT = re.compile(
    "|".join(
        [
            # ValidationException also reports plain mistakes, so it is known by these messages and not by name.
            "Found conflicting",
            "Found new conflicting delete files",
            "Cannot commit, missing data files",
            "Cannot commit, found new",
            "Missing required files to delete",
            "Cannot determine history between",
            "is not an ancestor of",
            "Cannot commit the rewrite because of a ValidationException",
            "Deleted manifest .* could not be found",  # another commit merged the manifests that a rewrite read
            "Replaced and created manifests must have the same number",
            "CommitFailedException",  # Iceberg's own retries ran out
            r"\] LAKEHOUSE_TABLE_MOVED",  # as raised, and not as quoted from a statement that failed otherwise
            # Nothing was committed in these cases either, and planning again is the cure.
            "CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND",
            "SQLITE_BUSY|database is locked",
        ]
    )
)
OUTCOME_UNKNOWN = re.compile(
    "CommitStateUnknownException|Cannot determine whether the commit was successful|UncheckedSQLException"
)


def full_text(error: BaseException) -> str:
    """The message together with the JVM's chain of causes."""
    trace = getattr(error, "getStackTrace", lambda: None)()
    return f"{error}\n{trace or ''}"


def is_conflict(error: BaseException) -> bool:
    return bool(CONFLICT.search(full_text(error)))


def outcome_is_unknown(error: BaseException) -> bool:
    return bool(OUTCOME_UNKNOWN.search(full_text(error)))


def is_from_spark(error: BaseException) -> bool:
    return type(error).__module__.startswith(("pyspark", "py4j"))


def brief(error: BaseException) -> str:
    """The line of a Spark error that says what went wrong."""
    lines = [line.removeprefix(": ") for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("An error occurred while calling")]
    return lines[0][:600] if lines else type(error).__name__
