"""Stories that are told on every kind of storage and catalog."""

import dagster as dg

from lakehouse import build_definitions
from lakehouse.examples import products
from lakehouse_tests.support.project import FIRST, SECOND, THREE_ROWS, change
from lakehouse_tests.support.races import at_once, race_merge

FINAL_INVENTORY = [("Furniture", 2, 52), ("Garden", 1, 45), ("Office", 1, 48)]


class Daemon:
    """Ticks the sensor and executes its runs, as Dagster's daemon would."""

    def __init__(self, project, instance=None, name="products"):
        self.definitions, self.instance = build_definitions(project.file), instance or dg.DagsterInstance.ephemeral()
        self.name, self.cursor = name, None

    def has_seen_all(self):
        """As if earlier syncs had been recorded here. Otherwise the sensor asks for one, to fill the pages."""
        for spec in self.definitions.resolve_all_asset_specs():
            if not spec.partitions_def:
                self.instance.report_runless_asset_event(dg.AssetMaterialization(spec.key))
        return self

    def tick(self):
        with dg.build_sensor_context(
            self.instance, self.cursor, resources=self.definitions.resources, definitions=self.definitions
        ) as context:
            tick = self.definitions.resolve_sensor_def(f"{self.name}_sensor").evaluate_tick(context)
        self.cursor, self.skipped = tick.cursor, tick.skip_message
        return tick.run_requests

    def run(self, job="products_sync", **options):
        job = self.definitions.resolve_job_def(job)
        return job.execute_in_process(instance=self.instance, raise_on_error=False, **options)

    def follow(self):
        assert len(self.tick()) == 1, self.skipped
        result = self.run()
        assert result.success, [event.step_failure_data.error for event in result.get_step_failure_events()]
        assert not self.tick()
        return result


def inventory_story(project, land):
    daemon = Daemon(project)
    assert not daemon.tick()
    land(products.FULL_LOAD)
    daemon.follow()
    assert project.rows("inventory_report") == [("Cosmetic", 1, 20), ("Electronics", 1, 10), ("Furniture", 3, 105)]
    land(products.SECOND_CHANGES)
    daemon.follow()
    land({f"it's 2022+[late]/{name}": text for name, text in products.FIRST_CHANGES.items()} | {FIRST: "D,7,,,,\n"})
    daemon.follow()
    assert project.quantities() == {100: 25, 102: 27, 104: 48, 105: 45}
    assert project.rows("inventory_report") == FINAL_INVENTORY


def racing_writers(project, land):
    land(THREE_ROWS)
    at_once(*[project.merge] * 3)
    land({FIRST: change("U", 1, 11, 1) + change("I", 4, 40, 1)})

    def rival():
        land({SECOND: change("U", 1, 12, 2) + "D,4,,,,\n"})
        project.merge()

    assert race_merge(project, rival).retries == 1
    inserts = [f"INSERT INTO products VALUES ({key}, 'Toys', 'Outside', 0, NULL)" for key in range(10, 14)]
    at_once(*(lambda insert=insert: project.sql(insert) for insert in inserts))
    assert project.quantities() == {1: 12, 2: 20, 3: 30, 10: 0, 11: 0, 12: 0, 13: 0}
    assert project.sql("SELECT count(*), count(DISTINCT _cdc_file, _cdc_line) FROM products_raw_cdc") == [(7, 7)]
