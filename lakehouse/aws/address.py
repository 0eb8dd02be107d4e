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
        return client(session(self.profile, self.region), self.service, self.endpoint)


def client(boto_session: Any, service: str, endpoint: str | None) -> Any:
    from botocore.config import Config

    retries = Config(retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS})
    return boto_session.client(service, endpoint_url=endpoint, config=retries)


def session(profile: str | None, region: str | None) -> Any:
    import boto3  # slow to import, and a local project never needs it

    with aws_errors("Reading the AWS profile"):
        return boto3.Session(profile_name=profile, region_name=region)


def role_session(sts: Any, request: dict[str, Any], region: str) -> Any:
    """Return a session that makes this AssumeRole request on first use, and again before its credentials expire."""
    import boto3
    from botocore.credentials import DeferredRefreshableCredentials

    def assume() -> dict[str, str]:
        with aws_errors(f"Assuming the role {request['RoleArn']}"):
            given = sts.assume_role(**request)["Credentials"]
        keys = {"access_key": given["AccessKeyId"], "secret_key": given["SecretAccessKey"]}
        return keys | {"token": given["SessionToken"], "expiry_time": given["Expiration"].isoformat()}

    core = botocore_session(DeferredRefreshableCredentials(assume, "assume-role"))
    return boto3.Session(botocore_session=core, region_name=region)


def botocore_session(credentials: Any) -> Any:
    """Return a botocore session that has these credentials, and looks for no others."""
    from botocore.credentials import CredentialProvider, CredentialResolver
    from botocore.session import Session

    provider, core = CredentialProvider(), Session()
    provider.load = lambda: credentials
    core.register_component("credential_provider", CredentialResolver([provider]))
    return core
