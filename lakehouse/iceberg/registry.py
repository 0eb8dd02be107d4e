"""Keep the catalog and the warehouse's folders in agreement, after a catalog is lost or a project is moved or copied.

A table that is dropped on purpose leaves its folder too. But the catalog then still has its namespace.
"""

import gzip
import io
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import fastavro
import pyarrow as pa

from lakehouse.config.table_id import RAW_LOG
from lakehouse.errors import ForeignTableError, LakehouseError
from lakehouse.iceberg import sql
from lakehouse.iceberg.arrow.file_store import plain
from lakehouse.iceberg.catalogs import ownership
from lakehouse.iceberg.catalogs.storage import Storage
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable

UNFINISHED = "_registering"
"""A file in the warehouse. While it is there, a namespace that exists may still lack some of its tables."""

DELETED, POSITION_DELETES, DELETED_PATH_ID = 2, 1, 2147483546  # from Iceberg's specification


class Registration(NamedTuple):
    """A table to register."""

    table: str
    file: str
    """Its current metadata, in this warehouse."""
    was_at: str | None
    """The folder that the metadata names, if that is another."""
    is_listed: bool


def require_registered(lake: Lake, namespace: str) -> None:
    """Refuse to make a table among those that the catalog has lost. It would start afresh, and upkeep delete them."""
    if lake.can.places_tables:
        return
    storage, root = lake.metadata.storage(), ownership.warehouse(lake.config)
    if storage.exists(f"{root}/{UNFINISHED}"):
        raise LakehouseError("`lakehouse register` has not finished, so the catalog may lack tables. Run it again.")
    # The folder first, since a racing run makes it only after the namespace.
    for folder in (f"{root}/{name}" for name in storage.folders(root) if name.removesuffix(".db") == namespace):
        if _is_lost(lake, namespace, folder):
            raise LakehouseError(
                f"{folder} holds tables that the catalog does not know, as when a catalog is lost or replaced. "
                "Run `lakehouse register` to get them back. To start again from the landed files, without earlier "
                "erases or expired files, delete that folder."
            )


def _is_lost(lake: Lake, namespace: str, folder: str) -> bool:
    """Whether the catalog has lost the folder's tables. A deployment may have made their namespace again, empty."""
    storage = lake.metadata.storage()
    if not lake.has_namespace(namespace):
        return any(_tables(storage, folder))

    def is_empty() -> bool:
        if namespace not in lake.namespaces_in_use:
            lake.namespaces_in_use.update(table.partition(".")[0] for table in lake.tables_in(namespace))
        return namespace not in lake.namespaces_in_use

    logs = (name for name in storage.folders(folder) if name.endswith(RAW_LOG))
    # Asked again, since a racing first run lists its log before it writes to it.
    return is_empty() and any(storage.files(f"{folder}/{name}/data", recursive=True) for name in logs) and is_empty()


def require_in_order(lake: Lake) -> int:
    """Raise what a sync would, of a catalog that does not fit the warehouse. Returns how many tables were loaded."""
    config = lake.config
    listed = {name for prefix in (config.namespace, *config.databases) for name in lake.tables_in(prefix)}
    own = sorted(name for name in listed if ownership.is_own_name(config, name))
    for name in own:
        lake.find(name)
    if not lake.can.places_tables:
        for namespace in _namespaces(lake).values():
            # Where only Spark can say, the sync does.
            if ownership.is_own_name(config, f"{namespace}.") and lake.metadata.has_namespace(namespace) is not None:
                require_registered(lake, namespace)
    return len(own)


def lodger(lake: Lake, stored: StoredTable) -> str | None:
    """Return what else lies in the table's folder. A file that the table does not know may then be no orphan.

    A table that is renamed keeps its folder, and the next one of its old name is given the same.
    """
    config, folder = lake.config, plain(stored.iceberg.location())
    places = {table: _folder(file) for table, file in _listed(lake, lake.config.locate(stored.name)[0]).items()}
    places.pop(".".join(lake.config.locate(stored.name)), None)
    landing = [database.path for database in config.all_databases if database.path]
    places |= {path: path for path in (config.warehouse, *landing) if path}
    return next((name for name, place in places.items() if f"{place}/".startswith(f"{folder}/")), None)


def dropped(lake: Lake, namespace: str) -> Iterator[StoredTable]:
    """Yield the tables of the namespace that have left the catalog, and whose data is still in the warehouse."""
    if lake.can.places_tables or not (listed := _listed(lake, namespace)):
        return
    storage, taken = lake.metadata.storage(), [_folder(file) for file in listed.values()]
    for parent in (parent for parent, its in _namespaces(lake).items() if its == namespace):
        for name in storage.folders(parent):
            folder = f"{parent}/{name}"
            is_left = folder not in taken and not any(ownership.is_same(folder, other) for other in taken)
            if is_left and _versions(storage, folder) and storage.files(f"{folder}/data", recursive=True):
                table = lake.config.plain_name([namespace, name])
                yield StoredTable(table, lake.metadata.at(_newest(storage, folder)))


def _listed(lake: Lake, namespace: str) -> dict[str, str]:
    """Return the metadata file of each table in and near the namespace, or of all where that is one query."""
    files = lake.metadata.locations("" if lake.config.catalog.type in ("sqlite", "jdbc") else namespace) or {}
    return {table: plain(file) for table, file in files.items()}


def _namespaces(lake: Lake) -> dict[str, str]:
    """Return each folder of the warehouse that is the project's to register, with its namespace."""
    config, root = lake.config, ownership.warehouse(lake.config)
    has_catalog = config.catalog.type == "sqlite" and not root.startswith("s3://")
    found = {name: name.removesuffix(".db") for name in lake.metadata.storage().folders(root)}
    return {
        f"{root}/{name}": namespace
        for name, namespace in found.items()
        if "." not in namespace and (has_catalog or ownership.is_own_name(config, f"{namespace}."))
    }


def plan(lake: Lake) -> list[Registration]:
    """Return the tables in this warehouse that the catalog has lost, or looks for elsewhere. Nothing is changed."""
    config, storage = lake.config, lake.metadata.storage()
    if lake.can.places_tables or lake.can.shares_files:
        raise LakehouseError(f"A {config.catalog.kind} catalog keeps its own record of tables. Restore its backup.")
    parents = _namespaces(lake)
    listed = {
        table: file
        for namespace in parents.values()
        for table, file in _listed(lake, namespace).items()
        if table.partition(".")[0] == namespace
    }
    own = {table: found for table, file in listed.items() if (found := _own_copy(lake, table, file))}
    # A catalog that is behind for one table is trusted for none, or a table would get ahead of its raw log.
    is_resumed = storage.exists(f"{ownership.warehouse(config)}/{UNFINISHED}")
    is_stale = is_resumed or any(_is_behind(lake, file) for file in own.values())
    files, taken = dict(own), Counter(map(_folder, own.values()))
    for table, file in own.items() if is_stale else ():
        files[table] = _newest(storage, _folder(file), _uuid(storage, file) if taken[_folder(file)] > 1 else None)
    is_any_lost = any(_is_lost(lake, namespace, parent) for parent, namespace in parents.items())
    for parent, namespace in parents.items():
        is_emptied = is_any_lost and not any(table.startswith(f"{namespace}.") for table in listed)
        for name in _tables(storage, parent) if is_stale or is_emptied else ():
            if f"{namespace}.{name}" not in listed and f"{parent}/{name}" not in taken:
                files[f"{namespace}.{name}"] = _newest(storage, f"{parent}/{name}")
    return [
        _entry(lake, table, file, table in listed)
        for table, file in sorted(files.items())
        if not (table in listed and ownership.is_same(file, listed[table]))
    ]


def register(lake: Lake, entries: Sequence[Registration]) -> None:
    """Carry out a plan. The catalog is changed only once every table's metadata is ready."""
    config, storage = lake.config, lake.metadata.storage()
    files = [_relocated(lake, entry.file) if entry.was_at else entry.file for entry in entries]
    unfinished = f"{ownership.warehouse(config)}/{UNFINISHED}"
    for entry, file in zip(entries, files, strict=True):
        spark = lake.spark  # first, since it may fail to start
        namespace, name = lake.config.locate(entry.table)
        storage.write(unfinished, b"")
        if entry.is_listed:
            lake.metadata.unregister(namespace, name)
        spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {lake.namespace_id(namespace)}")
        table = sql.text(f"{sql.name(namespace)}.{sql.name(name)}")
        spark.sql(f"CALL {lake.namespace_id('system')}.register_table({table}, {sql.text(file)})")
    if storage.exists(unfinished):
        storage.remove(unfinished)


def _relocated(lake: Lake, file: str) -> str:
    storage, folder = lake.metadata.storage(), _folder(file)
    version = max(_versions(storage, folder).values()) + 1
    return _Relocation(storage, _read(storage, file), folder).write(version, ownership.mark(lake.config).written())


def _own_copy(lake: Lake, table: str, file: str) -> str | None:
    """Return where the metadata file that the catalog names would be in this warehouse, if its table is here."""
    config, storage = lake.config, lake.metadata.storage()
    folder = ownership.folder_here(config, _folder(file))
    own = f"{folder}/metadata/{file.rpartition('/')[2]}"
    if not (versions := _versions(storage, folder)):
        return None
    if not ownership.is_here(config, _folder(file)) and storage.exists(file):
        if own not in versions and _uuid(storage, file) != _uuid(storage, _newest(storage, folder)):
            return None  # the folder here is that of a namesake
        if config.catalog.type != "sqlite":
            raise ForeignTableError(
                f"{table} is still in {_folder(file)}, where others may use it through this catalog, so nothing was "
                "changed. Give a copy a catalog of its own. After a move, remove the old warehouse."
            )
    return own


def _is_behind(lake: Lake, file: str) -> bool:
    config, metadata = lake.config, lake.metadata
    if not metadata.storage().exists(file):
        return True
    return config.catalog.type == "sqlite" and ownership.is_overtaken(config, metadata, metadata.at(file))


def _entry(lake: Lake, name: str, file: str, is_listed: bool) -> Registration:
    table = lake.metadata.at(file)
    if not ownership.is_here(lake.config, table.location()):
        return Registration(name, file, plain(table.location()), is_listed)
    ownership.require(lake.config, StoredTable(name, table))
    return Registration(name, file, None, is_listed)


def _folder(file: str) -> str:
    """Return the folder of the table that this is a metadata file of."""
    return file.rsplit("/", 2)[0]


def _uuid(storage: Storage, file: str) -> str:
    return str(_read(storage, file)["table-uuid"])


def _tables(storage: Storage, parent: str) -> Iterator[str]:
    return (name for name in storage.folders(parent) if "." not in name and _versions(storage, f"{parent}/{name}"))


def _versions(storage: Storage, folder: str) -> dict[str, int]:
    """Return a table's metadata files, with their numbers."""
    numbers = {name: ownership.version_of(name) for name in storage.files(f"{folder}/metadata")}
    return {f"{folder}/metadata/{name}": number for name, number in numbers.items() if number >= 0}


def _newest(storage: Storage, folder: str, table_uuid: str | None = None) -> str:
    """Return the last metadata file of a table in the folder, by default of the last that lived there.

    Of two with one number, the later one lost the race. A commit that was given up has deleted its manifest list.
    """
    candidates = []
    for file, version in _versions(storage, folder).items():
        try:
            metadata = _read(storage, file)
        except ValueError:  # its writer was killed, and so never committed it
            continue
        snapshots = sorted(metadata.get("snapshots", ()), key=lambda snapshot: snapshot.get("sequence-number", 0))
        lists = [f"{folder}/metadata/{last['manifest-list'].rpartition('/')[2]}" for last in snapshots[-1:]]
        if all(map(storage.exists, lists)):
            candidates.append((metadata["last-updated-ms"], metadata["table-uuid"], version, file))
    if not candidates:
        raise LakehouseError(f"{folder} has no metadata that is whole. Restore it from a backup, or delete it.")
    table = table_uuid or max(candidates)[1]
    return max((version, -at, file) for at, uuid, version, file in candidates if uuid == table)[2]


def _read(storage: Storage, file: str) -> dict[str, Any]:
    content = storage.read(file)
    return dict(json.loads(gzip.decompress(content) if file.endswith(".gz.metadata.json") else content))


class _Relocation:
    """Makes a table's metadata name the folder that it now lies in. Every snapshot, tag and id is kept.

    Iceberg's `rewrite_table_path` needs the original, which a move does not leave. Only new files are written here, so
    it can be repeated. Those that they replace become orphans.
    """

    def __init__(self, storage: Storage, metadata: Mapping[str, Any], folder: str) -> None:
        self._storage, self._metadata = storage, metadata
        self._old, self._new = plain(metadata["location"]), folder
        self._present = {f"{folder}/{name}" for name in storage.files(folder, recursive=True)}
        self._rewritten: dict[str, tuple[str, int]] = {}

    def write(self, version: int, properties: Mapping[str, str]) -> str:
        """Write the table's next metadata file, with these properties added, and return its location."""
        metadata = {**self._metadata, "location": self._new, "metadata-log": []}
        metadata["properties"] = {**metadata.get("properties", {}), **properties}
        for key in ("write.data.path", "write.metadata.path"):
            if key in metadata["properties"]:
                metadata["properties"][key] = self._moved(metadata["properties"][key])
        metadata["snapshots"] = [
            snapshot | {"manifest-list": self._rewrite(snapshot["manifest-list"], self._manifest_list)[0]}
            for snapshot in metadata.get("snapshots", ())
        ]
        for key in ("statistics", "partition-statistics"):
            metadata[key] = [
                file | {"statistics-path": self._moved(file["statistics-path"])} for file in metadata.get(key, ())
            ]
        location = f"{self._new}/metadata/{version:05}-{uuid.uuid4()}.metadata.json"
        self._storage.write(location, json.dumps(metadata).encode())
        return location

    def _moved(self, location: str) -> str:
        if not f"{plain(location)}/".startswith(f"{self._old}/"):
            raise LakehouseError(
                f"{self._new} cannot stand alone, since the table has files outside {self._old}. "
                "Copy its rows into a new table."
            )
        return self._new + plain(location).removeprefix(self._old)

    def _found(self, location: str) -> str:
        if (moved := self._moved(location)) not in self._present:
            raise LakehouseError(f"{self._new} lacks some of its files. Copy it again, while nothing writes to it.")
        return moved

    def _rewrite(self, location: str, convert: Callable[[bytes], bytes]) -> tuple[str, int]:
        """Return the location and size of the file's successor."""
        if location not in self._rewritten:
            found = self._found(location)
            content = convert(self._storage.read(found))
            successor = f"{found.rpartition('/')[0]}/{uuid.uuid4()}.{found.rpartition('.')[2]}"
            self._storage.write(successor, content)
            self._rewritten[location] = successor, len(content)
        return self._rewritten[location]

    def _manifest_list(self, content: bytes) -> bytes:
        def edit(listed: dict[str, Any]) -> None:
            listed["manifest_path"], listed["manifest_length"] = self._rewrite(listed["manifest_path"], self._manifest)

        return _edited(content, edit)

    def _manifest(self, content: bytes) -> bytes:
        return _edited(content, self._edit_entry)

    def _edit_entry(self, entry: dict[str, Any]) -> None:
        file = entry["data_file"]
        if entry["status"] == DELETED and self._moved(file["file_path"]) not in self._present:
            file["file_path"] = self._moved(file["file_path"])
        elif file.get("content") != POSITION_DELETES:
            file["file_path"] = self._found(file["file_path"])
        elif file["file_format"].upper() != "PARQUET":
            raise LakehouseError(f"{self._new} has deletes that are not in Parquet. Compact the original first.")
        else:
            file["file_path"], file["file_size_in_bytes"] = self._rewrite(file["file_path"], self._deletes)
            file["split_offsets"] = file["column_sizes"] = None
            if file.get("referenced_data_file"):
                file["referenced_data_file"] = self._moved(file["referenced_data_file"])
            self._edit_bounds(file)

    def _edit_bounds(self, file: dict[str, Any]) -> None:
        """Readers match deletes to data files by these. Equal bounds are one whole path, and others may be cut."""
        sides = ("lower_bounds", "upper_bounds")
        paths = [bound for side in sides for bound in file[side] or () if bound["key"] == DELETED_PATH_ID]
        is_one = len(paths) == 2 and paths[0] == paths[1]
        for side in sides:
            file[side] = [bound for bound in file[side] or () if bound["key"] != DELETED_PATH_ID]
            if is_one:
                file[side].append({"key": DELETED_PATH_ID, "value": self._moved(paths[0]["value"].decode()).encode()})

    def _deletes(self, content: bytes) -> bytes:
        from pyarrow import parquet

        rows, output = parquet.ParquetFile(pa.BufferReader(content)).read(), io.BytesIO()
        index = rows.schema.get_field_index("file_path")
        paths = rows.column(index).combine_chunks().dictionary_encode()
        moved = pa.array(map(self._moved, paths.dictionary.to_pylist()), pa.string()).take(paths.indices)
        parquet.write_table(rows.set_column(index, rows.field(index), moved), output, compression="zstd")
        return output.getvalue()


def _edited(content: bytes, edit: Callable[[dict[str, Any]], None]) -> bytes:
    """Return an Avro file with the same schema and header, and with each record edited."""
    reader, output = fastavro.reader(io.BytesIO(content)), io.BytesIO()
    records: list[Any] = list(reader)
    for record in records:
        edit(record)
    header = {key: value for key, value in reader.metadata.items() if not key.startswith("avro.")}
    fastavro.writer(output, json.loads(reader.metadata["avro.schema"]), records, "deflate", metadata=header)
    return output.getvalue()
