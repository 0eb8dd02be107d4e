"""Find a Java that Spark runs on."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from lakehouse.errors import LakehouseError

SUPPORTED = (17, 21)
CURE = "Install Java 17 or 21 (`apt install openjdk-17-jre-headless`, `brew install openjdk@17`) and set JAVA_HOME."


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(Path(home, "bin", "java") if home else "java")
    if not java:
        raise LakehouseError(f"Spark needs Java, and there is none {f'in {home}' if home else 'on PATH'}. {CURE}")
    version = _major_version(java)
    if version not in SUPPORTED:
        raise LakehouseError(
            f"Spark does not run on {java}, which is {f'Java {version}' if version else 'broken'}. {CURE}"
        )
    return java


def _major_version(java: str) -> int | None:
    banner = subprocess.run([java, "-version"], capture_output=True, text=True).stderr
    found = re.search(r'version "(?:1\.)?(\d+)', banner)
    return int(found[1]) if found else None
