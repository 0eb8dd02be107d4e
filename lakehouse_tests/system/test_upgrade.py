"""Today's code carries on from warehouses that the released code wrote, in storage formats 1 and 2."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from lakehouse import build_definitions, changes, load_config, sql, sync
from lakehouse.defs import naming
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.lake import Lake
from lakehouse.model import FORMAT
from lakehouse.pipeline import news
from lakehouse.replicate import cuts, upgrade
from lakehouse.sources.lookup import Sources
from lakehouse_tests.pipeline import test_kafka
from lakehouse_tests.support.bank import event
from lakehouse_tests.support.commands import run
from lakehouse_tests.support.files import land
from lakehouse_tests.support.project import FIRST, SECOND, Project, change

RELEASES = {1: "2a96335", 2: "5b18b4b"}
HERE = Path(__file__).parent
NOTES_TOPIC = "topics/shop.public.notes/partition=0/shop.public.notes+0+000000000{}.json"
MASK_KEY = {"BANK_MASK_KEY": "not-a-secret-at-all"}
AT_THE_TAG = {1: 12, 2: 20, 3: 31, 4: 41}


class Release:
    def __init__(self, folder, written_in):
        self.format = written_in
        self.code, self.projects, self.originals = folder / "code", folder / "projects", folder / "originals"
        archive = folder / "release.tar"
        subprocess.run(["git", "archive", "--output", archive, RELEASES[written_in]], cwd=HERE.parents[1], check=True)
        shutil.unpack_archive(archive, self.code, filter="data")
        written = self.python(HERE / "released_projects.py", self.projects, str(written_in))
        assert written.returncode == 0, written.stderr[-5000:]
        shutil.copytree(self.projects, self.originals)

    def python(self, *arguments):
        environment = os.environ | MASK_KEY | {"PYTHONPATH": str(self.code)}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=self.code, env=environment, capture_output=True, text=True)

    def restored(self, name):
        """Return the folder as the release left it. It goes back to the same place: Iceberg's paths are absolute."""
        root, original = self.projects / name, self.originals / name
        shutil.rmtree(root / "warehouse")
        shutil.copytree(original / "warehouse", root / "warehouse")
        for landed in list((root / "landing").rglob("*.*")):  # a copy would count as touched, so the first ones stay
            if not (original / landed.relative_to(root)).exists():
                landed.unlink()
        shutil.copy(original / "lakehouse.yaml", root)
        return root

    def project(self, name):
        root = self.restored(name)
        document = yaml.safe_load((root / "lakehouse.yaml").read_text())
        return Project(root, document.pop("tables")["products"], **document)

    def refuses(self, config):
        before = commits(config)
        refused = self.python("-m", "lakehouse", "--config", config, "sync")
        says_why = "written by a newer Lakehouse" in refused.stdout + refused.stderr
        return refused.returncode and says_why and commits(config) == before


class Killed(BaseException):
    pass


@pytest.fixture(scope="module", params=RELEASES)
def release(tmp_path_factory, request):
    written = Release(tmp_path_factory.mktemp("release"), request.param)
    request.getfixturevalue("jvm")  # only now, so that there is one JVM at a time
    return written


@pytest.fixture
def bank(release, monkeypatch):
    if release.format == 1:
        pytest.skip("format 1 had no databases")
    monkeypatch.setenv(*next(iter(MASK_KEY.items())))
    return release.restored("bank") / "lakehouse.yaml"


def commits(config):
    """Changes whenever anything at all is committed, created or dropped."""
    return Metadata(load_config(config)).locations("")


def formats(config):
    lake = Lake(load_config(config)).opening_older_formats()
    return {lake.table(name).state.format for name in commits(config)}


def kills_during_upgrade(config):
    """Upgrade again and again, dying at the first look at a table after each commit. Yields after every kill."""
    load = Metadata.load
    for _ in range(100):
        before = commits(config)

        def dying(metadata, *name, before=before):
            if metadata.locations("") != before:
                raise Killed
            return load(metadata, *name)

        try:
            with Lake(load_config(config)) as lake, mock.patch.object(Metadata, "load", dying):
                upgrade.upgrade(lake)
            return
        except Killed:
            yield
    pytest.fail("the upgrade commits the same thing again and again")


def rows(config, query, cut=None):
    return sorted((tuple(row) for row in sql(query, cut, config).collect()), key=repr)


def wakes_a_sync(config, database):
    sources = Sources(Lake(load_config(config)))
    found = news.look(sources, sources.lake.config.database_named(database), {})
    return bool(found.work)


def assert_holds(project, quantities):
    assert project.quantities() == quantities
    assert project.rows("inventory_report") == [("Toys", len(quantities), sum(quantities.values()))]
    current = project.sql("SELECT product_id, quantity_available FROM products_history WHERE _cdc_is_current")
    assert sorted(current) == sorted(quantities.items())


def assert_status_is_as_released(project):
    status = project.json("status")[0]
    assert (list(status["held_files"]), status["quarantined_rows"], status["pending_files"]) == (["held.csv"], 2, 0)
    assert status["audit_waiting"]


def test_looking_changes_nothing_and_gives_the_rows_or_the_cure(release):
    project = release.project("products")
    before = commits(project.file)
    assert dict(rows(project.file, "SELECT product_id, quantity_available FROM products")) == AT_THE_TAG
    assert f"storage format {FORMAT}" in project.run("doctor").output
    for command in (["status"], ["verify"], ["history", "products"], ["audit", "show", "products"]):
        assert "Run `lakehouse sync`, which upgrades it" in project.run(*command, status=1).output
    assert wakes_a_sync(project.file, "products")
    assert (commits(project.file), formats(project.file)) == (before, {release.format})


def test_every_command_carries_on_and_the_release_then_refuses(release):
    project = release.project("products")
    project.sync(status=1)  # the batch that waits fails its audit again
    assert formats(project.file) == {FORMAT}
    assert_status_is_as_released(project)
    assert "no differences" in project.run("verify").output
    versions = [
        (row["quantity_available"], row["_cdc_state"]) for row in project.json("history", "products", "--key", 1)
    ]
    assert versions == [(10, "superseded"), (11, "superseded"), (12, "current"), (999, "undone")]
    assert "not_negative" in project.run("audit", "show", "products").output

    project.run("audit", "approve", "products", "--yes", status=3)
    assert_holds(project, AT_THE_TAG | {3: -3})

    # The second of these files has gone, so its row comes from quarantine's text.
    assert [row[:2] for row in project.quarantine()] == [(FIRST, 2), (SECOND, 2)]
    project.edit(source={"date_order": "dmy"})
    project.land({"20240612-090000000.csv": change("U", 5, 55, 9) + change("U", 4, 42, 9)})  # key 5 was erased
    project.run("replay")
    assert_holds(project, {1: 12, 2: 21, 3: -3, 4: 42, 6: 60, 7: 70})
    assert (project.quarantine(), project.held()) == ([], {})
    assert project.sql("SELECT DISTINCT quantity_available FROM products_raw_cdc WHERE product_id = 5") == [(None,)]

    project.run("rollback", "products", "--to", "good", "--yes")
    assert_holds(project, AT_THE_TAG)
    assert "no differences" in project.run("verify").output

    assert release.refuses(project.file)


def test_an_upgrade_that_is_killed_after_each_commit_is_finished_by_the_next(release):
    project = release.project("products")
    half_marked = 0
    for _ in kills_during_upgrade(project.file):
        if project.lake.opening_older_formats().table("products_raw_cdc").is_outdated:
            assert "which upgrades it" in project.run("status", status=1).output
        else:
            assert_status_is_as_released(project)
        if project.lake.opening_older_formats().table("products").state.format == FORMAT:
            assert half_marked or release.refuses(project.file)
            half_marked += 1
    assert half_marked >= 4 and formats(project.file) == {FORMAT}
    assert project.quantities() == AT_THE_TAG
    project.run("audit", "discard", "products", "--yes", status=3)
    assert_holds(project, AT_THE_TAG)


def test_a_warehouse_that_has_moved_is_registered_and_a_report_that_was_left_out_returns(release, tmp_path):
    released = release.project("products")
    shutil.copytree(released.root, tmp_path / "moved", ignore=shutil.ignore_patterns(".lakehouse"))
    document = dict(released.document)
    project = Project(tmp_path / "moved", document.pop("tables")["products"], **document | {"reports": {}})
    project.run("register", "--yes")
    project.sync(status=1)
    project.run("audit", "discard", "products", "--yes", status=3)
    project.document["reports"] = document["reports"]
    project.edit()
    project.sync(status=3)
    assert_holds(project, AT_THE_TAG)


def test_a_wide_table_that_was_stuck_on_its_second_batch_goes_on_also_after_kills(release):
    if release.format != 1:
        pytest.skip("only format 1 got stuck")
    project = release.project("wide")
    assert len(list(kills_during_upgrade(project.file))) >= 4
    project.sync()
    assert project.sql("SELECT id, c1, c119 FROM products ORDER BY id") == [(1, 7, 7), (2, 2, 2)]
    assert project.sql("SELECT _cdc_batch, count(*) FROM products_raw_cdc GROUP BY 1 ORDER BY 1") == [(1, 2), (2, 1)]


def test_debezium_s_new_events_are_ordered_among_the_old(release):
    project = release.project("debezium")
    events = [(2, "older, and late", 150), (1, "__debezium_unavailable_value", 300), (4, "new", 310)]
    lines = [
        json.dumps({"op": "c" if key == 4 else "u", "after": {"id": key, "note": note}, "source": {"lsn": lsn}})
        for key, note, lsn in events
    ]
    project.sync({"c.json": "\n".join(lines)})
    assert project.rows() == [(1, "long"), (2, "newer"), (4, "new")]

    project.path("b.json").unlink()
    project.edit(columns={"id": "string", "note": "string"})
    project.run("replay")
    assert project.rows() == [("1", "long"), ("2", "newer"), ("4", "new"), ("three", "bad")]
    assert project.quarantine() == []


def test_kafka_s_offsets_are_still_known_and_still_order_the_records(release):
    if release.format == 1:
        pytest.skip("format 1 did not read Kafka")
    project, record = release.project("kafka"), test_kafka.event
    taken_before = [(0, 10**10 + 1, *record("u", 1, "bad")), (1, 0, *record("c", 2, 1)), (1, 1, *record("u", 2, "bad"))]
    assert test_kafka.take(project, [*taken_before, (0, 10**10 + 2, *record("u", 1, 5))]) == (1, 0)
    project.edit(columns={"id": "int", "note": "string"})
    project.run("replay")
    assert (project.rows(), project.quarantine()) == ([(1, "5"), (2, "bad")], [])


def test_a_database_carries_on_and_stays_in_step(release):
    if release.format == 1:
        pytest.skip("format 1 had no databases")
    root = release.projects / "shop"
    update = {"op": "u", "after": {"id": 2, "note": "c"}, "source": {"lsn": 30, "ts_ms": 3000}}
    land(root / "landing", {f"public/orders/{SECOND}": "U,1,3.50\nD,2,\n", NOTES_TOPIC.format(2): json.dumps(update)})
    result = sync(root / "lakehouse.yaml")
    assert result.succeeded and not result.needs_attention, result
    query = (
        "SELECT string(total) AS total, note FROM shop_public.orders FULL JOIN shop_public.notes USING (id) ORDER BY id"
    )
    found = json.loads(run("--config", root / "lakehouse.yaml", "sql", query, "--format", "json").stdout)
    assert [tuple(row.values()) for row in found] == [("3.50", "a"), (None, "c")]
    run("--config", root / "lakehouse.yaml", "verify")


BANK_ROWS = {
    "accounts": "SELECT id, amount FROM bank_public.accounts",
    "customers": "SELECT * FROM bank_public.customers",
    "totals": "SELECT * FROM totals",
    "history": "SELECT * FROM lakehouse_bank_public.accounts_history",
}


def test_a_consistent_database_is_read_before_the_sensor_s_run_upgrades_it(bank):
    before = commits(bank)
    assert dict(rows(bank, BANK_ROWS["accounts"], cut=1)) == {1: 40, 2: 60, 3: 50}
    since_the_first_cut = changes("bank_public.accounts", "cut:1", config=bank).select("id", "amount").collect()
    assert {(1, 20), (2, 80)} <= set(map(tuple, since_the_first_cut))
    assert "which upgrades it" in run("--config", bank, "status", status=1).output
    assert "upgrades bank" in run("--config", bank, "doctor").output
    assert wakes_a_sync(bank, "bank")
    assert commits(bank) == before

    config = load_config(bank)
    job = build_definitions(bank).resolve_job_def(naming.sync_job(config, config.databases["bank"]))
    assert job.execute_in_process().success and formats(bank) == {FORMAT}
    assert dict(rows(bank, BANK_ROWS["accounts"])) == {1: 20, 2: 80, 3: 50}


def test_a_consistent_database_carries_on_also_after_a_kill_at_each_commit(bank, release):
    as_released = {name: rows(bank, query) for name, query in BANK_ROWS.items()}
    ((_, hashed, phone),) = as_released["customers"]
    assert as_released["accounts"] == [(1, 20), (2, 80), (3, 50)] and "@" not in hashed and phone is None
    last_cut = cuts.latest(Lake(load_config(bank)), "bank").number

    assert len(list(kills_during_upgrade(bank))) >= 15
    assert formats(bank) == {FORMAT} and release.refuses(bank)

    # The transaction that has half arrived still waits, and the one that was rolled back stays undone.
    result = sync(bank)
    assert result.succeeded and not result.needs_attention, result
    assert not any(table.taken.files for table in result.tables.values())
    assert {name: rows(bank, query) for name, query in BANK_ROWS.items()} == as_released
    assert cuts.latest(Lake(load_config(bank)), "bank").number == last_cut

    def customer(key, email, order):
        return event("customers", key, 0, 5, order, 5) | {"after": {"id": key, "email": email, "phone": "555-0199"}}

    its_other_half = customer(2, "bo@example.com", 2), customer(3, "ann@example.com", 3) | {"op": "c"}
    topic = "topics/bank.public.customers/partition=0/bank.public.customers+0+0000000002.json"
    land(bank.parent / "landing", {topic: "".join(f"{json.dumps(one)}\n" for one in its_other_half)})
    with mock.patch("lakehouse.derived.reports.SMALL_INPUT_ROWS", 0):  # so that it goes by the release's totals
        result = sync(bank)
    assert result.succeeded and not result.needs_attention, result
    assert rows(bank, BANK_ROWS["accounts"], cut=last_cut + 1) == [(1, 20), (2, 80), (3, 55)]
    assert rows(bank, BANK_ROWS["customers"]) == [(1, hashed, None), (3, hashed, None)]  # 2 was erased
    assert rows(bank, "SELECT DISTINCT email FROM lakehouse_bank_public.customers_raw_cdc WHERE id = 2") == [(None,)]
    assert rows(bank, BANK_ROWS["totals"]) == [(0, 1, 80), (1, 2, 75)]
    assert result.tables["bank_public.accounts"].refreshed_how["totals"].startswith("from ")
    versions = rows(bank, "SELECT id, amount FROM lakehouse_bank_public.accounts_history WHERE id != 2")
    assert versions == [(1, 20), (1, 30), (1, 40), (1, 50), (3, 50), (3, 55)]
    run("--config", bank, "verify")

    run("--config", bank, "rollback", "bank", "--to", last_cut, "--yes")
    assert {name: rows(bank, query) for name, query in BANK_ROWS.items()} == as_released
