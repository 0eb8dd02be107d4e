"""The jobs with which an operator mends things. Each shows its plan, and all but the rollback stop there by default."""

import posixpath
from collections.abc import Callable
from typing import Any

import dagster as dg

from lakehouse.aws.folder import Folder
from lakehouse.config import Config
from lakehouse.defs import assets, forgetting, naming
from lakehouse.defs.events import AssetEvents, Events
from lakehouse.defs.failed_runs import Failures
from lakehouse.defs.resources import sources_of, spark_of
from lakehouse.errors import ConfigError
from lakehouse.job import tasks
from lakehouse.operations.privacy import targets
from lakehouse.sources.lookup import Sources

TABLE = "A table, such as products or shop_public.orders."
APPLY = "Do it. Without this, the run only shows its plan."
COMMON = {"table": dg.Field(str, description=TABLE), "apply": dg.Field(bool, False, description=APPLY)}
ROLLBACK = {
    "table": dg.Field(str, description=f"{TABLE} Or a database."),
    "to": dg.Field(str, description="A snapshot id (in quotes), a tag, a database's cut, or a time in UTC."),
    "apply": dg.Field(bool, True, description=APPLY),
}
REPLAY = {"undone": dg.Field(bool, False, description="Also bring back what was rolled back or discarded.")}
RELOAD = {
    "latest": dg.Field(bool, False, description="Keep only the latest full load or snapshot, and what follows it."),
    "force": dg.Field(bool, False, description="Go ahead even if the files that the table began with have gone."),
}
ERASE = {
    "keys_from": dg.Field(
        str, description="A CSV file of keys, from the project's folder or on S3. Dagster would keep keys typed here."
    ),
    "cascade": dg.Field(bool, False, description="Also the rows that point at these, by foreign keys."),
    "blank": dg.Field([str], [], description="COLUMN or TABLE.COLUMN to null. Its table keeps its rows."),
    "keep": dg.Field([str], [], description="Tables to leave out of the cascade."),
}
VERIFY = {
    "table": dg.Field(str, description=f"{TABLE} Or a database."),
    "apply": dg.Field(bool, False, description="Mend the differences. Without this, any difference fails the run."),
}
RESYNC = {"table": VERIFY["table"]}
JOBS: dict[str, tuple[dict[str, dg.Field], Callable[..., tasks.Task], str]] = {
    "rollback": (ROLLBACK, tasks.Rollback, "Restores a table to a snapshot, a time or a tag, or a database to a cut."),
    "approve": ({}, tasks.Approve, "Publishes the batch that failed its audit."),
    "discard": ({}, tasks.Discard, "Passes over the batch that failed its audit."),
    "replay": (REPLAY, tasks.Replay, "Takes held files and quarantined rows again, after a fix."),
    "reload": (RELOAD, tasks.Reload, "Rebuilds a table from the files now present."),
    "verify": (VERIFY, tasks.Verify, "Proves tables against their live source, or else against their raw logs."),
    "resync": (RESYNC, tasks.Resync, "Reads tables from their live source again, and logs only the differences."),
    "dismiss": ({}, tasks.Dismiss, "Clears a table's warnings about its input, once you know that all is well."),
    "erase": (ERASE, tasks.Erase, "Physically removes a person's values from the warehouse, for good."),
}


def operator_jobs(config: Config) -> list[dg.JobDefinition]:
    return [_job(config, verb, *declared) for verb, declared in JOBS.items()]


def _job(
    config: Config, verb: str, settings: dict[str, dg.Field], task: Callable[..., tasks.Task], about: str
) -> dg.JobDefinition:
    fields = COMMON | settings

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        given: dict[str, Any] = dict(context.op_config)
        if blank := [name for name, value in given.items() if value == ""]:
            raise ConfigError(f"Fill in `{blank[0]}` in the Launchpad. {fields[blank[0]].description}")
        sources, said = sources_of(context, config), list[str]()
        if verb == "erase":
            given["key"] = _keys(sources, given["table"], given.pop("keys_from"))
        for result in spark_of(context, config).perform(sources, task(**given)):
            if result.kind != "checks":  # a batch that still waits for its audit is no failure of a rollback
                failures.add_result(result)
            if verb == "erase" and result.kind != "notes":
                yield from forgetting.forget(context.instance, sources.lake, events)
            said += result.notes
            for line in result.notes:
                context.log.info(line)
            for event in events.of_result(result, is_operation=True):
                if verb == "rollback" and isinstance(event, dg.AssetMaterialization):
                    metadata = {**event.metadata, "rolled_back_to": given["to"]}
                    event = dg.AssetMaterialization(event.asset_key, metadata=metadata, tags=event.tags)
                yield event
        yield from events.of_reports_still_current()
        yield dg.Output(None, metadata={"applied": given["apply"], "summary": dg.MetadataValue.text("\n".join(said))})

    op = "lakehouse_roll_back" if verb == "rollback" else f"lakehouse_{verb}_op"
    # The Launchpad opens with this. By itself it would leave out the settings that have no default.
    form = {name: field.default_value if field.default_provided else "" for name, field in fields.items()}
    tags = {} if verb == "verify" else naming.operator_tags(config)  # the syncs go on beside a long proof
    options = {"tags": tags, "config": {"ops": {naming.named(config, op): {"config": form}}}}
    return assets.plain_job(config, f"lakehouse_{verb}", op, about, body, fields, **options)


def _keys(sources: Sources, table: str, location: str) -> list[str]:
    config = sources.lake.config
    if not location.startswith("s3://"):
        location = posixpath.join(posixpath.dirname(config.location), location)
    folder, name = posixpath.split(location)
    if (content := Folder(config, folder).read(name)) is None:
        raise ConfigError(f"`keys_from` names {location}, which does not exist. Put the keys there, one to a line.")
    return [value for key in targets.parse_keys(sources.table(table), content, location) for value in key]
