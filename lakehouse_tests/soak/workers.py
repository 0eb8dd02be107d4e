"""The processes under test: the real pipeline, with faults injected around its commits."""

import logging
import os
import random
import signal
import time
from functools import partial
from pathlib import Path

import lakehouse
from lakehouse.iceberg import maintenance, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import failures, server
from lakehouse.iceberg.writers import WRITER
from lakehouse.replicate.apply import earlier_changes
from lakehouse.replicate.ingest import raw_log
from lakehouse_tests.soak.sources import Bank

TABLES = {"erp": ("products", "parts"), "bank": Bank.TABLES}
LEFT_TO_MERGE = {"erp": "parts", "bank": "cards"}
"""These are written by Iceberg's MERGE, and the others by Arrow."""
FAULT_CHANCES = {"kill before": 0.05, "kill after": 0.2, "lost answer": 0.04, "failed write": 0.02}
# A sync makes many commits. Without some lucky processes, none would reach its cut and its reports.
LUCK = (1, 1, 0.2)
REQUIRED_KILLS = [
    f"kill: {moment} a commit of {kind}"
    for kind in ("raw_log", "table, by arrow", "table, by merge", "state", "cuts", "report")
    for moment in ("before", "after")
]
"""No run ends before it has met each of these."""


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
            note(self.root, "conflict: injected" if "injected" in message else "conflict: another commit")


def kills_to_come(root: Path) -> list[str]:
    """Return those of `REQUIRED_KILLS` that have not happened."""
    events = set((root / "events").read_text().splitlines())
    return [kill for kill in REQUIRED_KILLS if kill not in events]


def inject_faults(root, chance):
    """Die at the first required kill that no process has met, and otherwise fail at random."""
    commit_with, set_properties, luck = Lake.commit_with, Lake.set_properties, chance.choice(LUCK)

    def with_faults(lake, table, write, faults):
        stored = lake.find(table)
        kind = stored.role if stored else "report"  # which its first commit creates
        if kind == "table":
            kind += f", by {stored.properties.get(WRITER, 'arrow')}"
        to_come = kills_to_come(root)
        chances = [0 if to_come and "kill" in fault else luck * FAULT_CHANCES[fault] for fault in faults]
        fault = chance.choices([*faults, None], [*chances, 1 - sum(chances)])[0]

        def kill(moment):
            event = f"kill: {moment} a commit of {kind}"
            if fault == f"kill {moment}" or event in to_come:
                note(root, event)
                os.kill(os.getpid(), signal.SIGKILL)

        if fault == "failed write" and stored:
            note(root, f"fault: {fault}")
            failing = lake.spark.range(1).selectExpr(*["raise_error('injected')"] * len(stored.columns))
            lake.read(table).union(failing).writeTo(lake.id(table)).append()
        kill("before")
        write()
        kill("after")
        if fault == "lost answer":
            note(root, f"fault: {fault}")
            raise RuntimeError("CommitStateUnknownException: injected")

    def faulty_commit(lake, table, commit, write):
        def faulty_write(summary):
            with_faults(lake, table, partial(write, summary), FAULT_CHANCES)

        return commit_with(lake, table, commit, faulty_write)

    def faulty_properties(lake, table, *arguments, **options):
        """The state store's records are properties, which make no snapshot."""
        write = partial(set_properties, lake, table, *arguments, **options)
        with_faults(lake, table, write, ["kill before", "kill after"])

    Lake.commit_with, Lake.set_properties = faulty_commit, faulty_properties


def remove_protection(name):
    if name == "position-guard":  # a batch's changes win without being compared with the log's
        earlier_changes.needed_by = lambda plan: earlier_changes.EarlierChanges()
    if name == "exactly-once":  # a batch is appended without claiming its number
        raw_log.stage = lambda *_: None
        raw_log.write_batch = _append_unclaimed


def _append_unclaimed(log, ledger, rows, summary):
    return writers.append(log.lake, log.lake.reloaded(ledger.log.name), rows, summary)


def any_table(chance) -> str:
    database = chance.choice(list(TABLES))
    name = f"{database}_public.{chance.choice(TABLES[database])}"
    bookkeeping = [f"lakehouse_{name}_raw_cdc", f"lakehouse_{name}_history", f"lakehouse_{database}.sync_state"]
    return chance.choice([name, name, *bookkeeping])


def sync(config, chance):
    result = lakehouse.sync(config, chance.choice([*TABLES, None]))
    for one in (result.tables | result.others).values():
        for error in one.errors:
            raise error
    # Only Kafka's offsets can show that a file is late, so DMS's tables must be in step only at the end.
    for name, text in out_of_step(result):
        if name.startswith("bank"):
            note(config.file.parent, f"false alarm: {text}")
    note(config.file.parent, "finished sync")


def out_of_step(result):
    found = ((name, finding) for name, table in result.tables.items() for finding in table.findings)
    return [(name, one.description) for name, one in found if one.check == "in_step" and not one.passed]


def compact(config, chance):
    with Lake(config) as lake:
        if lake.find(name := any_table(chance)):
            maintenance.rewrite_files(lake, name, maintenance.EVERY_FILE_WITH_DELETES)
    time.sleep(chance.uniform(2, 4))


def work(root: Path, role, seed: int, without: str | None):
    os.dup2(os.open(root / "workers.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    chance = random.Random(seed)
    logging.getLogger("lakehouse").addHandler(Conflicts(root))
    inject_faults(root, chance)
    remove_protection(without)
    config = lakehouse.load_config(root)
    try:
        while True:
            if server.address(config):
                role(config, chance)
            time.sleep(chance.uniform(0, 0.3))
    except Exception as error:  # the next run must cope
        note(root, f"failed run: {type(error).__name__}: {failures.brief(error)}")
