"""Keep secrets out of lakehouse.yaml."""

import re

from lakehouse.config.base import ENVIRONMENT_REFERENCE, Mistake

SECRET_KEY = re.compile(r"(?i)(password|secret|secret[.-](access-)?key|token|credential)$")


def refuse_secrets(settings: dict[str, str], *keys: str) -> None:
    for key, value in settings.items():
        secret = SECRET_KEY.search(key) or re.search(r"(?i)password=|://[^/@]+:[^/@]+@", value)
        if secret and not ENVIRONMENT_REFERENCE.search(value):
            raise Mistake("keep secrets in the environment, and write ${env:NAME} here.", *keys, key)


def refuse_plain_key(mask_key: str | None, *keys: str) -> None:
    if mask_key and not ENVIRONMENT_REFERENCE.search(mask_key):
        raise Mistake("keep secrets in the environment, and write ${env:NAME} here.", *keys, "mask_key")
