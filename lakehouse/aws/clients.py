"""boto3 clients that follow the configuration, and their errors in our words."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from lakehouse.config import Config
from lakehouse.errors import LakehouseError

MAX_ATTEMPTS = 10


class AwsError(LakehouseError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


@cache
def _session(profile: str | None, region: str | None) -> Any:
    import boto3  # slow to import, and a local project never needs it

    with aws_errors("Reading the AWS profile"):
        return boto3.Session(profile_name=profile, region_name=region)


def region(config: Config) -> str:
    named = config.aws.region or os.environ.get("AWS_REGION")
    return str(named or _session(config.aws.profile, None).region_name or "us-east-1")


def endpoint(config: Config, service: str) -> str | None:
    specific = os.environ.get(f"AWS_ENDPOINT_URL_{service.upper()}")
    return config.aws.endpoint_url or specific or os.environ.get("AWS_ENDPOINT_URL")


def client(config: Config, service: str) -> Any:
    from botocore.config import Config as BotoConfig

    retries = BotoConfig(retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS})
    session = _session(config.aws.profile, region(config))
    return session.client(service, endpoint_url=endpoint(config, service), config=retries)


@contextmanager
def aws_errors(doing: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        code = error.response["Error"]["Code"]
        cure = " Check the role's permissions." if "Denied" in code or code == "403" else ""
        raise AwsError(f"{doing} failed: {error}.{cure}", code) from error
    except BotoCoreError as error:
        raise AwsError(f"{doing} failed: {error}. Check the AWS credentials, region and endpoint.") from error


def paged(call: Any, items: str, token: str = "NextToken", **request: Any) -> Iterator[Any]:
    """Every item of a listing for which botocore has no paginator."""
    while True:
        page = call(**request)
        yield from page.get(items, [])
        if not page.get(token):
            return
        request[token] = page[token]


def account_of(principal: str) -> str:
    return principal.split(":")[4] if principal.startswith("arn:") else principal
