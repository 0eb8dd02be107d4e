"""Each alert arrives at least once, from every way of running, and so does its end."""

import shutil

import dagster as dg
import pytest

from lakehouse import sync
from lakehouse.defs.alerts import NAME
from lakehouse.errors import LakehouseError
from lakehouse.model.finding import Finding
from lakehouse.operations.alerts import WITHHELD, Alerter
from lakehouse.pipeline.results import TableResult
from lakehouse_tests.support.project import FIRST, THIRD, THREE_ROWS, Project, change
from lakehouse_tests.support.stories import Daemon


def told(webhook):
    """Return the lines that have arrived since the last call."""
    lines = [line for message in webhook.messages for line in message["text"].splitlines()[1:]]
    webhook.messages.clear()
    return lines


def tick_alerts(daemon):
    definitions = daemon.definitions
    with dg.build_sensor_context(
        daemon.instance, daemon.cursor, resources=definitions.resources, definitions=definitions
    ) as context:
        daemon.cursor = definitions.resolve_sensor_def(NAME).evaluate_tick(context).cursor


@pytest.fixture
def daemon(tmp_path, webhook):
    (tmp_path / "dagster").mkdir()
    with dg.DagsterInstance.local_temp(str(tmp_path / "dagster")) as instance:
        yield Daemon(Project(tmp_path, automation={"webhook": webhook.url}), instance)


@pytest.mark.system
def test_commands_calls_and_runs_share_their_alerts(jvm, tmp_path, daemon, webhook):
    project = Project(tmp_path, automation={"webhook": webhook.url})
    webhook.status = 500
    project.sync(THREE_ROWS | {FIRST: "nonsense\n", THIRD: change("U", 1, 11) + change("U", 2, "x")}, status=3)
    webhook.status = 200
    sync(project.config)
    held, quarantined = told(webhook)
    assert held.startswith("products_raw_cdc, no_held_files") and FIRST in held and "is_empty" in quarantined
    assert project.held()[FIRST] not in held  # a reason may quote a value

    project.path(FIRST).unlink()
    project.sql("INSERT INTO products SELECT * FROM products")
    failed = daemon.run()
    assert {message["run_id"] for message in webhook.messages} == {failed.run_id}
    tick_alerts(daemon)
    cleared, repeated = told(webhook)
    assert cleared == "Cleared: products_raw_cdc, no_held_files" and "keys_unique: 3 rows repeat a key" in repeated

    project.run("verify", "--repair", "--yes")
    project.sync()
    assert told(webhook) == ["Cleared: products, keys_unique"]


def test_a_sensor_that_is_behind_misses_no_dead_run(daemon, webhook):
    @dg.op
    def nothing():
        pass

    job = dg.GraphDefinition("nightly", node_defs=[nothing]).to_job()
    run = daemon.instance.create_run_for_job(job)
    daemon.instance.report_run_failed(run, "Its process is gone.")
    job.execute_in_process(instance=daemon.instance)
    webhook.status = 503
    tick_alerts(daemon)
    webhook.status = 200
    for _ in range(2):
        tick_alerts(daemon)
    assert told(webhook) == ["The job nightly: Its process is gone.", "Cleared: The job nightly"]


def test_a_user_s_own_step_and_blocking_check_are_told_of(daemon, webhook):
    verdicts = [OSError("no room"), False, True]

    @dg.asset(check_specs=[dg.AssetCheckSpec("row_count", asset="theirs", blocking=True)])
    def theirs():
        if isinstance(verdict := verdicts.pop(0), Exception):
            raise verdict
        return dg.MaterializeResult(check_results=[dg.AssetCheckResult(passed=verdict)])

    tick_alerts(daemon)
    assert daemon.cursor == "0"  # so that it misses nothing, however long it is then away
    for name in ("first", "second", "second"):
        job = dg.Definitions([theirs], jobs=[dg.define_asset_job(name)]).resolve_job_def(name)
        job.execute_in_process(instance=daemon.instance, raise_on_error=False)
    tick_alerts(daemon)
    raised, *blocked, cleared = told(webhook)
    assert raised == "The job first: OSError: no room" and cleared == "Cleared: The job second"
    assert "theirs: row_count" in " ".join(blocked)


def test_a_sensor_that_keeps_failing_is_reported_once(tmp_path, daemon, webhook):
    file = tmp_path / "lakehouse.yaml"
    settings = file.read_text()
    file.write_text("tables: [a bad edit")

    def tick():
        with pytest.raises(LakehouseError):
            daemon.tick()
        return [line.partition(" it keeps failing. ")[0] for line in told(webhook) if "keeps failing" in line]

    assert [tick() for _ in range(4)] == [[], [], ["The sensor products_sensor:"], []]
    file.write_text(settings)
    daemon.tick()
    assert told(webhook) == ["Cleared: The sensor products_sensor"]


def test_a_warehouse_that_cannot_be_written_still_alerts(tmp_path, webhook):
    config = Project(tmp_path, automation={"webhook": webhook.url}).config
    (tmp_path / "warehouse").write_text("a file in the folder's place")
    for _ in range(2):
        with pytest.raises(OSError), Alerter(config, "a job"):
            shutil.rmtree(tmp_path / "warehouse")
    (line,) = told(webhook)
    assert line.startswith("a job: NotADirectoryError")
    (tmp_path / "warehouse").unlink()
    for _ in range(2):
        with Alerter(config, "a job"):
            pass
    assert told(webhook) == ["Cleared: a job"]


@pytest.fixture
def observed(tmp_path, webhook):
    """A function that is one run with these results, and returns what it told."""
    config = Project(tmp_path, automation={"webhook": webhook.url}, databases={"shop": {"path": "shop"}}).config

    def run(*results):
        with Alerter(config, "a job") as alerter:
            list(alerter.watching(results))
        return told(webhook)

    return run


def failing(step, cause):
    return TableResult(step, failed={step: LakehouseError(cause)})


def test_only_the_work_that_failed_clears_its_alert(observed):
    def report(passed, is_in_full):
        finding = Finding("matches_table", passed, "It differs.", is_in_full=is_in_full)
        return TableResult("sums", checked={"sums": [finding]}, kind="report")

    assert len(observed(failing("products", "no"), failing("shop", "denied"), report(False, True))) == 3
    cut = TableResult("shop.cuts", done=["shop.cuts"], kind="cuts")
    assert not observed(
        TableResult("products", done=["products_raw_cdc"]), TableResult("products"), cut, report(True, False)
    )
    mended = [TableResult(name, done=[name]) for name in ("products", "shop_public.orders")]
    cleared = ["Cleared: products", "Cleared: shop", "Cleared: sums, matches_table in full"]
    assert observed(*mended, report(True, True)) == cleared


def test_a_problem_whose_words_keep_changing_is_told_once_an_hour(observed, monkeypatch):
    assert [observed(failing("products", f"task {n}")) for n in range(2)] == [["products: task 0"], []]
    monkeypatch.setattr("lakehouse.operations.alerts.QUIET_SECONDS", 0)
    assert [observed(failing("products", "task 2")) for _ in range(2)] == [["products: task 2"], []]


@pytest.mark.system
def test_an_erase_leaves_no_value_in_a_waiting_alert(jvm, tmp_path, webhook):
    project = Project(tmp_path, automation={"webhook": webhook.url})
    webhook.status = 500
    project.sync(THREE_ROWS | {FIRST: change("U", 1, 11) + change("U", 2, "ada@example.com")}, status=3)
    folder = tmp_path / "warehouse/_alerts"
    (next(folder.rglob("outbox")) / ".DS_Store").write_bytes(b"\0")

    def stored():
        return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())

    assert b"line 2" in stored() and b"ada@" not in stored()
    project.run("erase", "products", "--key", 2, "--yes")
    assert b"line 2" not in stored()
    webhook.status = 200
    project.sync()
    assert told(webhook) == [
        f"products_quarantine, is_empty: {WITHHELD}",
        "Cleared: products_quarantine, is_empty",
    ]
