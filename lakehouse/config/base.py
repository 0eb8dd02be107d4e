"""What every section of the configuration shares: its mistakes, its kinds of values, and keeping secrets out."""

import difflib
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationInfo, model_validator

from lakehouse.errors import ConfigError
from lakehouse.urls import bucket_and_key

ENVIRONMENT_REFERENCE = re.compile(r"\$\{env:(\w+)\}")
SECRET_KEY = re.compile(r"(?i)(password|secret|secret[.-](access-)?key|token|credential)$")


class Mistake(ValueError):
    """A wrong value, with the keys that lead to it from the section being checked."""

    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return the nearest valid value, or all of them when none is near."""
    valid = list(choices)
    if near := difflib.get_close_matches(word, valid, n=1):
        return f"Did you mean `{near[0]}`?"
    return f"Choose from: {', '.join(valid)}." if valid else "None is declared."


def misspelling_of(word: str, names: Iterable[str]) -> str | None:
    """Return a name that differs by a slip of the finger. `address1` and `address2` are two names."""
    alike = [name for name in names if abs(len(name) - len(word)) <= 1 and _digits(name) == _digits(word)]
    return next(iter(difflib.get_close_matches(word, alike, n=1, cutoff=0.8)), None)


def _digits(name: str) -> list[str]:
    return re.findall(r"\d+", name)


def require_among(word: str, choices: Iterable[str], what: str, *keys: str | int) -> None:
    """Raise a Mistake, with a suggestion, unless the word is one of the choices."""
    valid = list(choices)
    if word not in valid:
        raise Mistake(f"`{word}` is not {what}. {suggest(word, valid)}", *keys)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in given:
                require_among(key, known, "a setting here", key)
        return given


def with_environment(value: str) -> str:
    """Fill in `${env:NAME}`. This happens at the last moment, so that the model never holds a secret."""

    def lookup(reference: re.Match[str]) -> str:
        if reference[1] not in os.environ:
            raise ConfigError(f"lakehouse.yaml refers to the environment variable {reference[1]}. Set it.")
        return os.environ[reference[1]]

    return ENVIRONMENT_REFERENCE.sub(lookup, value)


def shown_place(written: str) -> str:
    """Return a path as it was written, for a message. What may be a mistyped database URL is left out."""
    is_plain = re.fullmatch(r"(s3a?://)?[^:@=;?]*", ENVIRONMENT_REFERENCE.sub("", written))
    return written if is_plain else "the given place (not shown, since it may hold a password)"


def locate(path: str, info: ValidationInfo) -> str:
    """Return a path as an absolute one or an s3:// URL. A relative one starts at the configuration's folder."""
    if scheme := re.match(r"\s*([\w+:]+)://", path):
        if scheme[1] not in ("s3", "s3a"):
            raise ValueError(f"`{scheme[0]}` is not supported. Use a local folder or s3://bucket/prefix.")
        return "s3://" + path[scheme.end() :].rstrip("/")
    if (folder := (info.context or {}).get("s3_root")) and not path.startswith(("/", "~")):
        return "s3://" + posixpath.normpath(posixpath.join(folder.removeprefix("s3://"), path))
    return str(Path((info.context or {}).get("root", "."), Path(path).expanduser()).resolve())


def read_from_s3(url: str) -> bytes:
    """Read a file of the configuration, for which only the environment can say how to reach AWS. Raises OSError."""
    import boto3  # slow to import, and a local project never needs it
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, key = bucket_and_key(url)
    try:
        return bytes(boto3.Session().client("s3").get_object(Bucket=bucket, Key=key)["Body"].read())
    except (BotoCoreError, ClientError) as error:
        raise OSError(str(error)) from None


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
        raise ValueError(f"`{name}` is not a valid name. Use lower-case letters, digits and underscores.")
    return name


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


Location = Annotated[str, AfterValidator(locate)]
Name = Annotated[str, AfterValidator(_check_name)]
Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | float | bool)]


def _check_owner(owner: str) -> str:
    if not re.fullmatch(r"team:\w+|[^@\s]+@[^@\s]+\.[^@\s]+", owner):
        raise ValueError(f"`{owner}` is not an owner. Give an email address, or `team:` and a name.")
    return owner


class Placement(Section):
    """Where assets stand in Dagster."""

    group: Name | None = None
    owners: list[Annotated[str, AfterValidator(_check_owner)]] = []


def refuse_secrets(settings: dict[str, str], *keys: str) -> None:
    """Raise a Mistake for a password or a token that is written out."""
    for key, value in settings.items():
        secret = SECRET_KEY.search(key) or re.search(r"(?i)password=|://[^/@]+:[^/@]+@", value)
        if secret and not ENVIRONMENT_REFERENCE.search(value):
            raise Mistake("keep secrets in the environment, and write ${env:NAME} here.", *keys, key)


def refuse_plain_key(mask_key: str | None, *keys: str) -> None:
    if mask_key and not ENVIRONMENT_REFERENCE.search(mask_key):
        raise Mistake("keep secrets in the environment, and write ${env:NAME} here.", *keys, "mask_key")
