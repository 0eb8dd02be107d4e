"""The processes under test: the real pipeline, with faults injected around its commits."""

import logging
import os
import random
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from lakehouse import load_config
from lakehouse.iceberg import failures, maintenance, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import server
from lakehouse.pipeline import sync as steps
from lakehouse.pipeline.intake import raw_log
from lakehouse.pipeline.merging import rivals
from lakehouse.pipeline.roster import Roster

FAULT_CHANCES = {"kill before": 0.05, "kill after": 0.2, "lost answer": 0.04, "failed write": 0.02}
# Long enough for a statement in flight, short enough that snapshots expire all the time.
KEPT_SNAPSHOT_SECONDS = 15


def note(root: Path, event: str):
    with (root / "events").open("a") as events:
        events.write(event.replace("\n", " ")[:300] + "\n")


class Conflicts(logging.Handler):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def emit(self, record):
        message = record.getMessage()
        if "conflict, retrying" in message:
            kind = "main moved" if "TABLE_MOVED" in message else "injected" if "injected" in message else "iceberg"
            note(self.root, f"conflict: {kind}")


def inject_faults(root, chance):
    commit = Lake.commit_with

    def faulty_commit(lake, table, summary, write):
        fault = chance.choices([*FAULT_CHANCES, None], [*FAULT_CHANCES.values(), 1 - sum(FAULT_CHANCES.values())])[0]

        def faulty_write(properties):
            if fault == "failed write":
                note(root, f"fault: {fault}")
                lake.read(table).union(
                    lake.spark.range(1).selectExpr(*["raise_error('injected')"] * len(lake.table(table).columns))
                ).writeTo(lake.id(table)).append()
            if fault != "kill before":
                write(properties)
            if fault == "lost answer":
                note(root, f"fault: {fault}")
                raise RuntimeError("CommitStateUnknownException: injected")
            if fault:
                note(root, f"kill: {fault.split()[1]} the commit of {summary.action}")
                os.kill(os.getpid(), signal.SIGKILL)

        return commit(lake, table, summary, faulty_write)

    Lake.commit_with = faulty_commit


def remove_protection(name):
    if name == "position-guard":  # a batch's changes win without being compared with the log's
        rivals.stand_alone = lambda *_: True
    if name == "exactly-once":  # a batch is appended without claiming its number
        raw_log.stage = lambda *_: None
        raw_log.write_batch = lambda log, ledger, rows, summary: writes.append(log.lake, ledger.log.name, rows, summary)


def sync(lake, chance):
    for error in steps.sync(Roster(lake)).tables["products"].errors:
        raise error
    time.sleep(chance.uniform(0, 0.3))


def maintain(lake, chance):
    """As another engine would: it saves none of our state before it expires snapshots."""
    name = chance.choice(["products", "products", "products_raw_cdc", "products_files", "inventory_report"])
    if lake.find(name):
        maintenance.rewrite_files(lake, name, maintenance.EVERY_FILE_WITH_DELETES)
        if chance.random() < 0.3:
            note(lake.config.file.parent, "expiry")
            maintenance.expire_snapshots(lake, name, datetime.now(UTC) - timedelta(seconds=KEPT_SNAPSHOT_SECONDS))
    time.sleep(chance.uniform(1, 3))


def work(root: Path, role, seed: int, without: str | None):
    os.dup2(os.open(root / "workers.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    chance = random.Random(seed)
    logging.getLogger("lakehouse").addHandler(Conflicts(root))
    inject_faults(root, chance)
    remove_protection(without)
    config = load_config(root)
    while not server.address(config):
        time.sleep(0.5)
    lake = Lake(config)
    try:
        while True:
            role(lake, chance)
    except Exception as error:  # a failed run; the next one must cope
        note(root, f"failed run: {type(error).__name__}: {failures.brief(error)}")
