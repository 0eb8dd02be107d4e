"""Follow a database by its URL under concurrent transfers, and kill syncs, their connections and the server.

Every cut must have the same total, and every table must end equal.
"""

import multiprocessing
import random
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import click
import psycopg2
import pyarrow.compute as pc
import pymysql

import lakehouse
from lakehouse.iceberg import tasks
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import server
from lakehouse.operations import live
from lakehouse.replicate import cuts
from lakehouse.sources.live import capture
from lakehouse.sources.live.mysql import server as mysql
from lakehouse.sources.live.postgres import server as postgres
from lakehouse_tests.databases.recorder import LIVE_KINDS
from lakehouse_tests.soak.harness import PRELOADED
from lakehouse_tests.support.environment import isolate, until
from lakehouse_tests.support.live import Live

ACCOUNTS, SIDES, TABLES = 1500, ("checking", "savings"), ("checking", "savings", "moves")
KILLS_BETWEEN_CUTS = 8
OUTAGES = (psycopg2.Error, pymysql.Error)


def work(file, seed):
    """Sync until killed, with parts and rounds so small that a load takes many."""
    chance = random.Random(seed)
    postgres.PART_BYTES = mysql.PART_BYTES = 48 * 1024
    capture.ROUND_SECONDS = chance.choice([0, 60, 60])
    if chance.random() < 0.1:
        tasks.BYTES_IN_PLACE = 0
    while True:
        with suppress(lakehouse.LakehouseError):
            result = lakehouse.sync(file)
            with Path(file.parent, "events").open("a") as events:
                for one in (result.tables | result.others).values():
                    events.writelines(
                        f"{one.name}: {f.description}\n" for f in one.findings if f.check == "in_step" and not f.passed
                    )
                    mends = one.taken.mends if one.taken else ()
                    events.writelines(
                        f"{one.name}: {m}\n" for m in mends if m != "read again, as it is soaked: nothing differed"
                    )
        time.sleep(0.1)


class Soak:
    def __init__(self, root, kind, port, seed):
        self.port, self.database, self.chance = port, LIVE_KINDS[kind](port), random.Random(seed)
        self.database.reset()
        self.project = Live(root, self.database, connections=1)
        self.counts, self.last_cut, self.stopping = Counter(), 0, threading.Event()
        memos = {n: self.chance.randbytes(3000 if n % 100 == 0 else 40).hex() for n in range(ACCOUNTS)}
        rows = ", ".join(f"({n}, {n}, 100, '{memo}')" for n, memo in memos.items())
        for side in SIDES:
            self.project.source(
                f"CREATE TABLE {side} (id int PRIMARY KEY, owner int, balance int, memo text)",
                f"INSERT INTO {side} VALUES {rows}",
                f"CREATE INDEX {side}_owner ON {side} (owner)",
            )
        self.project.source(
            "CREATE TABLE moves (amount int)", *["ALTER TABLE moves REPLICA IDENTITY FULL"] * (kind == "postgres")
        )

    def run(self, kills):
        context, syncs = multiprocessing.get_context("forkserver"), [None, None]
        context.set_forkserver_preload(PRELOADED)
        writers = [threading.Thread(target=self.transfer, args=[self.chance.random()], daemon=True) for _ in range(2)]
        with server.kept_warm(self.project.config):
            until(lambda: server.address(self.project.config))
            try:
                for writer in writers:
                    writer.start()
                for number in range(kills):
                    for slot, process in enumerate(syncs):
                        if not (process and process.is_alive()):
                            syncs[slot] = context.Process(target=work, args=(self.project.file, self.chance.random()))
                            syncs[slot].start()
                    if number % KILLS_BETWEEN_CUTS == 0:  # which shows that the syncs recover
                        until(self.check_cuts, 600)
                    time.sleep(self.chance.uniform(0.1, 3 if self.database.schema == "public" else 20))
                    self.kill(syncs)
                    self.check_cuts()
                    print(f"{number + 1} kills, cut {self.last_cut}", flush=True)
            finally:
                self.stopping.set()
                for process in filter(None, syncs):
                    process.kill()
            for writer in writers:
                writer.join()
            result = lakehouse.sync(self.project.config)
            assert result.succeeded and not result.needs_attention, result
            self.check_cuts()
            self.project.assert_equal(*TABLES)
        assert not (alarms := self.project.root / "events").exists() or not alarms.read_text(), alarms.read_text()
        return self.counts

    def transfer(self, seed):
        """Move money between the sides, and note how much. Now and then an account gets another key."""
        chance = random.Random(seed)
        while not self.stopping.wait(0.2):
            with suppress(*OUTAGES), closing(self.database.connect()) as session:
                while not self.stopping.wait(0.03):
                    with session.transaction():
                        amount = chance.randint(1, 3)
                        for side, sign in zip(SIDES, "-+", strict=True):
                            key = "-id - 1" if chance.random() < 0.0005 else "id"
                            owner = chance.randrange(0, ACCOUNTS, chance.choice([1, 100]))
                            session.run(
                                f"UPDATE {side} SET balance = balance {sign} {amount}, id = {key} WHERE owner = {owner}"
                            )
                        session.run(f"INSERT INTO moves VALUES ({amount})")

    def kill(self, syncs):
        lake = Lake(self.project.config)
        is_loading = any(one.is_due for one in self.project.state.followed.values())
        victim = self.chance.choice(["a sync", "a sync", "connections", "the server"])
        self.counts.update([f"kills of {victim}", *["kills during a load"] * is_loading])
        if victim == "a sync":
            self.chance.choice(syncs).kill()
        elif victim == "connections":
            self.database.drop_connections()
        else:
            self.port.restart()
        if not is_loading and self.last_cut > self.counts["cut of the last load"] + 3:  # so that loads go on being hit
            self.counts["cut of the last load"] = self.last_cut
            name = self.project.name(self.chance.choice(TABLES))
            live.make_due(lake, "shop", [name], "it is soaked", replaces=self.chance.random() < 0.7)

    def check_cuts(self):
        """Returns whether there were new ones."""
        before = self.last_cut
        lake, names = Lake(self.project.config), list(map(self.project.name, TABLES))
        latest = cuts.latest(lake, "shop")
        for number in range(self.last_cut + 1, latest.number + 1 if latest else 0):
            snapshots, self.last_cut = cuts.resolve(lake, "shop", number).snapshots, number
            if snapshots.keys() != set(names):  # the first load
                assert not self.counts["whole cuts"], snapshots
                continue
            checking, savings, moves = (
                lake.table(name).iceberg.scan(snapshot_id=snapshots[name]).to_arrow() if snapshots[name] else None
                for name in names
            )
            moved = (moves and pc.sum(moves["amount"]).as_py()) or 0
            for side, sign in ((checking, -1), (savings, 1)):
                assert (len(side), side["memo"].null_count) == (ACCOUNTS, 0), number
                assert pc.sum(side["balance"]).as_py() == 100 * ACCOUNTS + sign * moved, number
            self.counts["whole cuts"] += 1
        return self.last_cut > before


def soak(root, kind, kills, seed):
    with LIVE_KINDS[kind].server() as port:
        return Soak(root, kind, port, seed).run(kills)


@click.command(help=__doc__)
@click.option("--kind", type=click.Choice(list(LIVE_KINDS)), default="postgres")
@click.option("--kills", default=200)
@click.option("--seed", default=1)
def main(kind, kills, seed):
    isolate()
    root = Path(tempfile.mkdtemp(prefix="soak-"))
    print(f"Soaking in {root}", flush=True)
    print(
        *(f"{count} {what}" for what, count in sorted(soak(root, kind, kills, seed).items()) if "last" not in what),
        sep="\n",
    )


if __name__ == "__main__":
    main()
