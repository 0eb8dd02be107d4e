import os
import time
from unittest import mock

import pytest

from lakehouse.defs import sensors
from lakehouse.iceberg import lake
from lakehouse_tests.support.project import FIRST, PRODUCTS, SECOND, THREE_ROWS, change
from lakehouse_tests.support.stories import Daemon, inventory_story


@pytest.mark.system
def test_files_on_s3_reach_the_report(make_project, aws):
    inventory_story(make_project(PRODUCTS | {"source": aws.source}, **aws.settings), aws.land)


def test_an_older_file_with_an_earlier_name_and_an_outside_write_are_noticed_without_spark(project):
    daemon = Daemon(project)
    project.land(THREE_ROWS | {SECOND: change("U", 1, 12, 2)})
    daemon.follow()
    project.land({FIRST: change("U", 2, 21, 1)})
    os.utime(project.path(FIRST), (1, 1))
    daemon.follow()
    project.sql("DELETE FROM products WHERE category = 'Food'")
    project.sql("UPDATE products SET quantity_available = 0 WHERE product_id = 1")
    with mock.patch.object(lake, "open_session", side_effect=AssertionError("the sensor started Spark")):
        assert len(daemon.tick()) == 1
    assert {check.passed for check in daemon.run().get_asset_check_evaluations()} == {True}
    assert project.rows("inventory_report") == [("Toys", 2, 21)]


def test_runs_do_not_pile_up_and_a_failed_one_is_asked_for_again_with_back_off(project):
    daemon = Daemon(project)
    project.land(THREE_ROWS)
    (first,) = daemon.tick()
    run = daemon.instance.create_run_for_job(daemon.definitions.resolve_job_def("products_sync"))
    project.land({FIRST: change("U", 1, 11, 1)})
    assert not daemon.tick() and "under way" in daemon.skipped
    daemon.instance.report_run_failed(run)
    keys, now = {first.run_key, daemon.tick()[0].run_key}, time.time()
    for waited, requests in [(20, 0), (35, 1), (80, 0), (100, 1)]:
        with mock.patch.object(sensors, "time", mock.Mock(time=lambda: now + waited)):  # noqa: B023
            asked = daemon.tick()
        assert len(asked) == requests
        keys.update(request.run_key for request in asked)
    assert len(keys) == 4


@pytest.mark.parametrize(("table", "requests"), [("products", 0), ("another", 1)])
def test_the_sensor_waits_for_an_operator_s_job_on_its_own_tables(project, table, requests):
    daemon = Daemon(project)
    project.land(THREE_ROWS)
    settings = {"ops": {"lakehouse_approve_op": {"config": {"table": table}}}}
    job = daemon.definitions.resolve_job_def("lakehouse_approve")
    run = daemon.instance.create_run_for_job(job, run_config=settings, tags=job.run_tags, status=sensors.Status.STARTED)
    assert len(daemon.tick()) == requests
    daemon.instance.report_run_failed(run)
    assert len(daemon.tick()) == 1 - requests


def test_a_listing_is_paged_and_a_failed_one_is_never_no_files(make_project, aws):
    project = make_project(PRODUCTS | {"source": aws.source}, **aws.settings)
    aws.land({f"{number}.csv": "" for number in range(5)})
    landing = project.landing
    in_pages = "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    landing.s3.meta.events.register(*in_pages)
    assert len(landing.files) == 5
    landing.s3.meta.events.unregister(*in_pages)  # the client is shared
    project.edit(source={"path": "s3://no-such-bucket/dms"})
    with pytest.raises(Exception, match="NoSuchBucket"):
        Daemon(project).tick()
