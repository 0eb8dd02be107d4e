"""What a scheduled job remembers from run to run. Losing it repeats one day's upkeep, and no more."""

import hashlib
import logging
from collections.abc import Sequence
from datetime import date

import msgspec

from lakehouse.aws.errors import AwsError
from lakehouse.aws.folder import Folder
from lakehouse.config import Config

logger = logging.getLogger(__name__)


class Memory(msgspec.Struct):
    running: str | None = None
    """The run that has begun and not ended."""
    compacted_through: date | None = None
    audited_on: date | None = None


class MemoryFile:
    """A file under `.lakehouse` beside the configuration, one for each choice of tables."""

    def __init__(self, config: Config, names: Sequence[str]) -> None:
        chosen = hashlib.sha256(repr([config.file.name, config.namespace, sorted(names)]).encode()).hexdigest()[:16]
        self._folder = Folder(config, f"{config.location.rpartition('/')[0]}/{config.state_folder.name}")
        self._name = f"job-{chosen}.json"

    def read(self) -> Memory:
        try:
            return msgspec.json.decode(self._folder.read(self._name) or b"{}", type=Memory)
        except (OSError, AwsError, msgspec.DecodeError) as error:
            logger.warning("Cannot read %s, so the daily work is done again: %s", self._name, error)
            return Memory()

    def write(self, memory: Memory) -> None:
        """Store the memory. Raises AwsError or OSError."""
        self._folder.write(self._name, msgspec.json.encode(memory))
