"""What a scheduled job remembers from run to run. Losing it repeats one day's upkeep and an alert, and no more."""

import hashlib
import logging
from collections.abc import Sequence
from datetime import date
from pathlib import Path

import msgspec

from lakehouse.aws import clients
from lakehouse.aws.errors import AwsError, aws_errors
from lakehouse.config import Config

logger = logging.getLogger(__name__)


class Memory(msgspec.Struct):
    running: str | None = None
    """The run that has begun and not ended."""
    compacted_through: date | None = None
    audited_on: date | None = None
    alerted: list[str] = []
    """Digests of the last run's problems, which the webhook has been told."""


class MemoryFile:
    """A file under `.lakehouse` beside the configuration, one for each choice of tables."""

    def __init__(self, config: Config, names: Sequence[str]) -> None:
        self._config = config
        chosen = digest(repr([config.file.name, config.namespace, sorted(names)]))
        self._location = f"{config.location.rpartition('/')[0]}/{config.state_folder.name}/job-{chosen}.json"
        self._bucket, _, self._key = self._location.removeprefix("s3://").partition("/")

    def read(self) -> Memory:
        try:
            return msgspec.json.decode(self._content(), type=Memory)
        except (OSError, AwsError, msgspec.DecodeError) as error:
            if not (isinstance(error, FileNotFoundError) or getattr(error, "code", "") == "NoSuchKey"):
                logger.warning("Cannot read %s, so the daily work is done again: %s", self._location, error)
            return Memory()

    def write(self, memory: Memory) -> None:
        """Store the memory. Raises AwsError or OSError."""
        content = msgspec.json.encode(memory)
        if self._location.startswith("s3://"):
            with aws_errors(f"Writing {self._location}"):
                clients.client(self._config, "s3").put_object(Bucket=self._bucket, Key=self._key, Body=content)
        else:
            Path(self._location).parent.mkdir(exist_ok=True)
            Path(self._location).write_bytes(content)

    def _content(self) -> bytes:
        if not self._location.startswith("s3://"):
            return Path(self._location).read_bytes()
        with aws_errors(f"Reading {self._location}"):
            found = clients.client(self._config, "s3").get_object(Bucket=self._bucket, Key=self._key)
            return bytes(found["Body"].read())


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
