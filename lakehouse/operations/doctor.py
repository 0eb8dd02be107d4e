"""Check what a sync needs of this machine and its access. It starts no Spark, and changes no table."""

import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from lakehouse.aws.folder import Folder
from lakehouse.config import Config, Database, Source
from lakehouse.config.base import with_environment
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import registry
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import failures, jars, java, session, settings
from lakehouse.model import FORMAT
from lakehouse.operations import live
from lakehouse.operations.alerts import Outbox
from lakehouse.replicate import upgrade
from lakehouse.sources.database_schema import read_database_schema
from lakehouse.sources.files.discovery.risks import risks
from lakehouse.sources.files.listing import Landing
from lakehouse.sources.lookup import Sources
from lakehouse.wording import counted, some_of

GIB = 2**30
BESIDE_THE_JVM_BYTES = 2 * GIB
MAX_CLOCK_SKEW_SECONDS = 60
CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Diagnosis(NamedTuple):
    subject: str
    is_fine: bool
    text: str
    """For a fault, this gives the cure."""
    is_risk: bool = False
    """A default of the connector that can lose data. It fails nothing, since not all can be seen to be cured."""


def examine(config: Config) -> Iterator[Diagnosis]:
    """Yield the result of each probe, and then the connectors' risky defaults."""
    lake = Lake(config).opening_older_formats()
    probes: dict[str, Callable[[], str]] = {}
    if remote := session.remote_address(config):
        probes["Spark"] = partial(_remote_spark, remote)
    elif not config.runner:
        probes |= {"Java": java.find_java, "Jars": partial(_jars, config), "Memory": partial(_memory, config)}
    probes |= {"Catalog": partial(_catalog, lake), "Warehouse": partial(_warehouse, config)}
    probes["Clock"] = partial(_clock, config)
    if config.automation.webhook:
        probes["Alerts"] = partial(_alerts, config)
    for database in config.all_databases:
        name, declared = database.name, database.declared_table and config.tables[database.name]
        for path in filter(None, [database.path, declared.source.transactions_path if declared else None]):
            probes[f"{name}, {path}"] = partial(_landing, config, path)
        if database.is_live:
            probes[f"{name}, its server"] = partial(_server, lake, database)
        elif database.schema_place:
            probes[f"{name}, its schema"] = partial(_schema, config, database)
        if not declared:
            probes[f"{name}, its tables"] = partial(_tables, lake, database)
    for subject, probe in probes.items():
        try:
            yield Diagnosis(subject, True, probe())
        except LakehouseError as error:
            yield Diagnosis(subject, False, str(error))
        except OSError as error:
            yield Diagnosis(subject, False, f"{error}. Correct the path, or give this user access.")
    for name, database in config.databases.items():
        with suppress(LakehouseError, OSError):  # a line above has said so
            if database.is_live:
                found = live.unfollowed(lake, database)
            else:
                found = risks(
                    Landing.of_database(config, database), database, read_database_schema(config, database).tables
                )
            yield from (Diagnosis(name, True, risk, is_risk=True) for risk in found)


def _remote_spark(remote: str) -> str:
    session.require_answer(remote)
    return "the Spark Connect server answers"


def _jars(config: Config) -> str:
    wanted = jars.coordinates(config)
    for coordinate, jar in zip(wanted, jars.resolve(wanted), strict=True):
        if not jars.is_pinned_one(coordinate, jar):
            raise LakehouseError(f"{jar} does not have its pinned checksum. Delete it, and it is downloaded again.")
    return f"{counted(len(wanted), 'jar')} with the right checksums"


def _memory(config: Config) -> str:
    setting = with_environment(config.spark.get("spark.driver.memory", settings.DRIVER_MEMORY))
    if not (size := re.fullmatch(r"(?i)(\d+)([kmgt]?)b?", setting)):
        raise LakehouseError(f"`spark.driver.memory` is `{setting}`. Write it as `4g` or `1500m`.")
    heap, machine = int(size[1]) * 1024 ** ("kmgt".index(size[2].lower() or "m") + 1), psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        machine = min(machine, int(CONTAINER_LIMIT.read_text()))
    if heap + BESIDE_THE_JVM_BYTES > machine:
        raise LakehouseError(
            f"Spark takes {heap / GIB:.1f} GB, Python about {BESIDE_THE_JVM_BYTES // GIB} GB more, and this machine "
            f"has {machine / GIB:.1f} GB. Lower `spark.driver.memory`, or give the machine more."
        )
    return f"{heap / GIB:.1f} GB for Spark, of {machine / GIB:.1f} GB"


def _catalog(lake: Lake) -> str:
    kind = lake.config.catalog.type
    try:
        if not lake.metadata.is_readable:
            return f"not checked, since only Spark can read this {kind} catalog"
        found = f"{kind}, with {counted(registry.require_in_order(lake), 'table')} of ours"
        if old := upgrade.outdated(lake):
            return f"{found}. The next sync upgrades {some_of(old)} to storage format {FORMAT}"
        return found
    except LakehouseError:
        raise
    except Exception as error:  # each catalog's library has its own
        raise LakehouseError(f"Cannot list the {kind} catalog: {failures.brief(error)}. Check `catalog`.") from error


def _warehouse(config: Config) -> str:
    _time_in_the_warehouse(config)
    return f"{config.warehouse} can be written"


def _clock(config: Config) -> str:
    """Snapshots are dated by this clock, and files by the storage's."""
    try:
        skew = time.time() - _time_in_the_warehouse(config)
    except (OSError, LakehouseError) as error:
        if getattr(error, "code", "") != "RequestTimeTooSkewed":
            return "not checked, since the warehouse cannot be written"
        skew = 15 * 60  # S3 refuses a request beyond that
    if abs(skew) > MAX_CLOCK_SKEW_SECONDS:
        raise LakehouseError(
            f"This machine's clock is at least {abs(skew):.0f} s from the storage's, so time travel and lag would be "
            "wrong. Turn on time synchronization, as with `timedatectl set-ntp true`."
        )
    return "it agrees with the storage's"


def _alerts(config: Config) -> str:
    """This sends nothing, since a message may wake someone."""
    if urlsplit(with_environment(config.automation.webhook or "")).scheme not in ("http", "https"):
        raise LakehouseError("`automation.webhook` must start with https:// or http://. Correct it.")
    if waiting := Outbox(config).waiting():
        raise LakehouseError(
            f"{counted(len(waiting), 'alert has', 'alerts have')} not been delivered. Check `automation.webhook`, and "
            "run `lakehouse sync` to try again."
        )
    return "none is waiting"


def _time_in_the_warehouse(config: Config) -> float:
    """Write a file, read it and remove it, and return the time that the storage gave it."""
    place = config.warehouse
    while not place.startswith("s3://") and not os.path.exists(place):  # the first sync creates it
        place = os.path.dirname(place)
    folder, name = Folder(config, place), f"_doctor-{uuid.uuid4().hex}"
    folder.write(name, b"")
    try:
        folder.read(name)
        return folder.modified(name)
    finally:
        folder.remove(name)


def _landing(config: Config, path: str) -> str:
    if not path.startswith("s3://") and not os.path.isdir(path):
        raise LakehouseError("There is no such folder. Create it, or correct the path.")
    landing = Landing(config, Source.model_validate({"path": path}), is_database=True)
    if not (file := next((file for file in landing.tree.files() if file.size), None)):
        return "it can be listed, and has no files yet"
    with landing.open(file) as stream:
        stream.read(1)
    return "it can be listed and read"


def _server(lake: Lake, database: Database) -> str:
    if obstacles := live.obstacles(lake, database):
        raise LakehouseError(" ".join(obstacles))
    (kept,) = Sources(lake).source_of(database).findings()
    if not kept.passed:
        raise LakehouseError(kept.description)
    return f"its settings and our rights will do. {kept.description}"


def _schema(config: Config, database: Database) -> str:
    schema = read_database_schema(config, database)
    if faults := [fault for table, fault in schema.faults.items() if database.is_wanted(table)]:
        raise LakehouseError(faults[0])
    return counted(len(schema.tables), "table")


def _tables(lake: Lake, database: Database) -> str:
    source = Sources(lake).source_of(database)
    found = [source.table(name) for name in source.names()]
    return f"{counted(len(found), 'table')} found"
