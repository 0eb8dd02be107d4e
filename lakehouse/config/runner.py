"""The `runner:` section, which sends Dagster's work to a Glue or EMR Serverless job."""

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, field_validator, model_validator

from lakehouse.config.base import Location, Mistake, Section, Text
from lakehouse.config.secrets import refuse_secrets

if TYPE_CHECKING:
    from lakehouse.config.project import Config


class Runner(Section):
    type: Literal["glue", "emr_serverless"]
    bundle: Location
    """The S3 folder that holds what `lakehouse bundle` wrote, and the job's copy of lakehouse.yaml."""
    job: str | None = None
    """The name of the Glue job."""
    application: Text | None = None
    """The id of the EMR Serverless application."""
    role: str | None = None
    """The ARN of the role that EMR Serverless runs the job with."""
    arguments: dict[str, Text] = Field(default_factory=dict)
    """More arguments for the job, such as `--secret`."""

    @field_validator("bundle")
    @classmethod
    def _check_bundle(cls, bundle: str) -> str:
        if not bundle.startswith("s3://"):
            raise ValueError("a job reads its bundle from S3. Write s3://bucket/prefix.")
        return bundle

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = ("job",) if self.type == "glue" else ("application", "role")
        for name in ("job", "application", "role"):
            if name in needed and not getattr(self, name):
                raise Mistake(f"this runner needs `{name}`. Add it.", "type")
            if name not in needed and getattr(self, name):
                raise Mistake(f"the {self.type} runner does not take this. Remove it.", name)
        for name in self.arguments:
            if not name.startswith("--"):
                raise Mistake(f"an argument starts with two dashes. Write `--{name}`.", "arguments", name)
        refuse_secrets({key: value for key, value in self.arguments.items() if key != "--secret"}, "arguments")
        return self


def check_runner(config: "Config") -> None:
    """Refuse a project that a job on other machines could not reach."""
    if not config.runner:
        return
    if config.catalog.type == "sqlite":
        raise Mistake("a job cannot reach a sqlite catalog. Set `catalog: {type: glue}`, or another type.", "runner")
    places = {("warehouse",): config.warehouse} if config.catalog.type in ("glue", "jdbc", "hive", "nessie") else {}
    sources = {("tables", name, "source", "path"): table.source.path for name, table in config.tables.items()}
    databases = {("databases", name, "path"): database.path for name, database in config.databases.items()}
    for keys, place in (*places.items(), *sources.items(), *databases.items()):
        if not place.startswith("s3://"):
            raise Mistake("the runner's job cannot reach a local folder. Write s3://bucket/prefix.", *keys)
