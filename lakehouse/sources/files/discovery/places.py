"""Tell from a file's path which table of a database it belongs to."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lakehouse.formats.file_names import FULL_LOAD, TRANSACTIONS, sink_name
from lakehouse.formats.landed_files import LandedFile

DATE_FOLDER = re.compile(r"[\d_-]+|\w+=.*")
PARTITION_FOLDER = re.compile(r"(?i)(sys_)?(sub)?p\d+|(sub)?(part|partition|segment)(_?\d+|_[a-z])")
CONTROL_TABLE = re.compile(r"(?i)awsdms_.*")
DMS_CHANGES = re.compile(r"(^|/)\d{8}-\d+\.[^/]+$")
FIREHOSE_FILE = re.compile(r".+-\d+-\d{4}(-\d\d){5}-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(\.\w+)*")
EVENT_FILE = re.compile(r"(?i).*\.(json|jsonl|ndjson|avro)(\.gz)?")
# Heartbeats, and the history that a connector keeps for itself.
INTERNAL_TOPIC = re.compile(r"(?i)__.*|(schema-?changes|schema-?history|dbhistory)\..*")
# Debezium writes these directly under a connector's prefix.
PREFIX_TOPICS = ("transaction", "message")
PARTITIONS_PREFIX = "_partitions/"


class Place(NamedTuple):
    """Where one table's files land."""

    source_name: str
    """`schema.table`, or `table` where the path shows no schema."""
    folder: str
    """The table's folder, relative to the database's. A topic that has none is given one by its name."""
    format: str
    """`dms` or `debezium`."""

    def own_files(self, files: Iterable[LandedFile]) -> list[LandedFile]:
        """Return files of the database's folder under the paths that the table's ledger knows them by."""
        return [file._replace(path=self._own_path(file.path)) for file in dict.fromkeys(files)]

    def beside(self, source_name: str) -> "Place":
        """Return where the files of another table of its schema would land."""
        (schema, _, own), other = self.source_name.rpartition("."), source_name.rpartition(".")[2]
        return Place(source_name if schema else other, self.folder.removesuffix(own) + other, self.format)

    def _own_path(self, path: str) -> str:
        if path.startswith(f"{self.folder}/"):
            return path.removeprefix(f"{self.folder}/")
        is_own = path.startswith("_transactions/") or not self.folder or topic_folder(path) == self.folder
        return path if is_own else PARTITIONS_PREFIX + path


def locate(path: str, is_known: Callable[[str], bool]) -> Place | None:
    """Return the table that a file belongs to, or None if it is no one table's.

    `path` is relative to the database's folder, and `is_known` says whether the source has a table of some name.
    Without its help, `a/b/c/LOAD…` is taken for the table `b.c` unless `c` is named like a partition. `locate_all`
    does better, because it sees the other files.
    """
    *folders, name = path.split("/")
    if TRANSACTIONS.search(path) or any(map(CONTROL_TABLE.fullmatch, folders)):
        return None
    if topic := topic_folder(path):
        return _topic_place(topic, is_known)
    return _folder_place(folders, name, is_known)


def locate_all(paths: Iterable[str], is_known: Callable[[str], bool]) -> dict[str, Place]:
    """Return the table of each file that has one. What one path leaves unclear is decided by its neighbours."""
    places = {path: place for path in paths if (place := locate(path, is_known))}
    tables = {place.folder for path, place in places.items() if DMS_CHANGES.search(path) or FULL_LOAD.search(path)}
    schemas = {_parent(folder) for folder in tables}
    with_changes = {place.folder for path, place in places.items() if not FULL_LOAD.search(path)}
    topics = {_topic(place) for place in places.values() if place.format == "debezium"}
    prefixes = {topic.rsplit(".", count)[0] for topic in topics for count in (2, 3) if topic.count(".") >= count}

    corrected: dict[Place, Place | None] = {}
    for place in set(places.values()):
        above = _parent(place.folder)
        if is_known(place.source_name):
            continue
        if place.format == "debezium" and _is_beside_tables(_topic(place), prefixes):
            corrected[place] = None
        elif above and place.folder not in with_changes and _parent(above) in schemas:
            # It has only a load, and lies one level below the tables.
            corrected[place] = _place_at(above.split("/"), place.format)
    return {path: final for path, place in places.items() if (final := corrected.get(place, place))}


def by_place(files: Sequence[LandedFile], is_known: Callable[[str], bool]) -> dict[Place, list[LandedFile]]:
    """Return the files of each table, and of each `unnamed` place, as far as their paths tell."""
    located, found = locate_all((file.path for file in files), is_known), dict[Place, list[LandedFile]]()
    for file in files:
        if place := located.get(file.path) or unnamed(file.path):
            found.setdefault(place, []).append(file)
    return found


def topic_folder(path: str) -> str | None:
    """Return the folder of the Kafka topic that a file is from, if its path looks like a sink's."""
    *folders, name = path.split("/")
    named = sink_name(name)
    if named and named.is_padded and named.topic in folders:
        while folders[-1] != named.topic:
            folders.pop()
        return "/".join(folders)
    if FULL_LOAD.search(path) or DMS_CHANGES.search(path) or ".csv" in name.lower():
        return None
    folders = without_dates(folders)
    if named and "." in named.topic:
        return "/".join(folders if folders[-1:] == [named.topic] else [*folders, named.topic])
    is_topic = bool(folders) and ("." in folders[-1] or folders[-2:-1] == ["topics"])
    return "/".join(folders) if is_topic else None


def unnamed(path: str) -> Place | None:
    """Return a place without a name for a file that `locate` leaves out, but whose events may name a table."""
    folder = topic_folder(path)
    if folder is None:
        return Place("", "/".join(without_dates(path.split("/")[:-1])), "debezium") if is_under_a_prefix(path) else None
    topic = folder.rpartition("/")[2]
    is_internal = INTERNAL_TOPIC.fullmatch(topic) or topic.rpartition(".")[2] in PREFIX_TOPICS
    return None if is_internal else Place("", folder, "debezium")


def is_under_a_prefix(path: str) -> bool:
    """Whether Firehose wrote the file, into folders that need not be named after any table."""
    return bool(FIREHOSE_FILE.fullmatch(path.rpartition("/")[2])) and not topic_folder(path)


def stands_for(place: Place, path: str, named: str) -> bool:
    """Whether the table that an event names is the place's. A topic with quite another name was routed on purpose."""
    return not place.source_name or is_under_a_prefix(path) or as_in_a_topic(named) == place.source_name


def as_in_a_topic(name: str) -> str:
    """Return a name with `_` for each character that a Kafka topic cannot have."""
    return re.sub(r"[^a-zA-Z0-9._-]", "_", name)


def schema_topics(place: Place) -> set[str]:
    """Return the folders that the connector's schema change topic may have. It is named by the bare prefix."""
    parent, slash, topic = place.folder.rpartition("/")
    counts = (count for count in (2, 3) if place.format == "debezium" and topic.count(".") >= count)
    return {parent + slash + topic.rsplit(".", count)[0] for count in counts}


def database_of(place: Place) -> str | None:
    """Return what stands between the prefix and the schema in a topic's name: SQL Server's database."""
    parts = _topic(place).split(".")
    return parts[-3] if place.format == "debezium" and len(parts) > 3 else None


def without_dates(folders: Sequence[str]) -> list[str]:
    """Return the folders above those that split a table's files by date or by Kafka partition."""
    kept = list(folders)
    while kept and DATE_FOLDER.fullmatch(kept[-1]):
        kept.pop()
    return kept


def _topic_place(folder: str, is_known: Callable[[str], bool]) -> Place | None:
    topic = folder.rpartition("/")[2]
    if INTERNAL_TOPIC.fullmatch(topic):
        return None
    # A prefix may have dots, and SQL Server adds the database, so the name is read from the end.
    parts = topic.split(".")
    if len(parts) >= 3:
        return Place(".".join(parts[-2:]), folder, "debezium")
    # The bare prefix has the schema changes. But a table's topic may have been routed to a name as short.
    if len(parts) == 2 and parts[1] in PREFIX_TOPICS:
        return None
    name = next(filter(is_known, [topic, parts[-1]]), None)
    return Place(name, folder, "debezium") if name else None


def _folder_place(folders: Sequence[str], name: str, is_known: Callable[[str], bool]) -> Place | None:
    file_format = "debezium" if EVENT_FILE.fullmatch(name) or FIREHOSE_FILE.fullmatch(name) else "dms"
    depth = len(without_dates(folders))
    is_load = bool(FULL_LOAD.search(name))
    # Only a load can lie in a subfolder that is not a date.
    shallowest = 2 if is_load else max(depth, 2)
    for end in range(len(folders), shallowest - 1, -1):
        place = _place_at(folders[:end], file_format)
        if is_known(place.source_name):
            return place
    while is_load and depth > 1 and PARTITION_FOLDER.fullmatch(folders[depth - 1]):
        depth -= 1
    return _place_at(folders[:depth], file_format) if depth else None


def _is_beside_tables(topic: str, prefixes: set[str]) -> bool:
    """Whether the topic is a connector's prefix, or one of the topics directly under it."""
    prefix, _, last = topic.rpartition(".")
    return "." in topic and (topic in prefixes or (last in PREFIX_TOPICS and prefix in prefixes))


def _place_at(folders: Sequence[str], file_format: str) -> Place:
    return Place(".".join(folders[-2:]), "/".join(folders), file_format)


def _parent(folder: str) -> str:
    return folder.rpartition("/")[0]


def _topic(place: Place) -> str:
    return place.folder.rpartition("/")[2]
