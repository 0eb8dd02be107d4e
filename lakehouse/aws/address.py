"""How to reach a service, in a form that can be sent to Spark's tasks."""

from typing import Any, NamedTuple

from lakehouse.aws.errors import aws_errors

MAX_ATTEMPTS = 10


class Address(NamedTuple):
    service: str
    region: str
    endpoint: str | None
    profile: str | None

    def client(self) -> Any:
        from botocore.config import Config

        retries = Config(retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS})
        return session(self.profile, self.region).client(self.service, endpoint_url=self.endpoint, config=retries)


def session(profile: str | None, region: str | None) -> Any:
    import boto3  # slow to import, and a local project never needs it

    with aws_errors("Reading the AWS profile"):
        return boto3.Session(profile_name=profile, region_name=region)
