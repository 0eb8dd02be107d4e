"""AWS's errors in our words."""

from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse.errors import LakehouseError


class AwsError(LakehouseError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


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
