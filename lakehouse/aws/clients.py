"""boto3 clients that follow the configuration."""

import os
from collections.abc import Iterator
from typing import Any

from cachetools.func import ttl_cache

from lakehouse.aws.sdk import CLIENT_SECONDS, IDENTITY_VARIABLES, Address, AwsError, aws_errors, session
from lakehouse.config import Config


def region(config: Config) -> str:
    named = config.aws.region or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return str(named or _profiles_region(config.aws.profile, *map(os.environ.get, IDENTITY_VARIABLES)) or "us-east-1")


@ttl_cache(ttl=CLIENT_SECONDS)
def _profiles_region(profile: str | None, *_environment: str | None) -> Any:
    return session(profile, None).region_name


def endpoint(config: Config, service: str) -> str | None:
    specific = os.environ.get(f"AWS_ENDPOINT_URL_{service.upper()}")
    return config.aws.endpoint_url or specific or os.environ.get("AWS_ENDPOINT_URL")


def credentials(boto_session: Any) -> dict[str, str]:
    """Return a session's present credentials, as Iceberg's `s3.` properties."""
    with aws_errors("Getting AWS credentials"):
        found = boto_session.get_credentials()
        if found is None:
            raise AwsError(f"The AWS profile {boto_session.profile_name} has no credentials.")
        key, secret, token = found.get_frozen_credentials()[:3]
    properties = {"s3.access-key-id": key, "s3.secret-access-key": secret, "s3.session-token": token}
    return {name: value for name, value in properties.items() if value}


def address(config: Config, service: str) -> Address:
    return Address(service, region(config), endpoint(config, service), config.aws.profile)


def client(config: Config, service: str) -> Any:
    return address(config, service).client()


def paged(call: Any, items: str, token: str = "NextToken", **request: Any) -> Iterator[Any]:
    """Yield every item of a listing for which botocore has no paginator."""
    while True:
        page = call(**request)
        yield from page.get(items, [])
        if not page.get(token):
            return
        request[token] = page[token]


def account_of(principal: str) -> str:
    return principal.split(":")[4] if principal.startswith("arn:") else principal
